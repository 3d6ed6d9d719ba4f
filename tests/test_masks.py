"""Masks move with their images, or the layer refuses."""

import keras
import numpy as np
import pytest
from helpers import JIT, array, assert_close

import keras_reg as kr

L, layers = kr.layers, keras.layers
WARPS = {"operations": ["rotate", "shear_x", "translate_y", "identity"], "magnitude": 0.63}
MOVERS = {
    "RandAugment": lambda **k: L.RandAugment(**WARPS, **k),
    "TrivialAugment": lambda **k: L.TrivialAugment(operations={"shift_x": 9, "shear_y": 0.7}, **k),
    "AutoAugment": lambda **k: L.AutoAugment(
        [[("rotate", 0.7, 1), ("translate_x", 0.5, 0.5)]], **k
    ),
    "RandomCrop": lambda **k: L.RandomCrop(20, 28, padding=3, **k),
    "RandomRotation": lambda **k: L.RandomRotation(0.2, "constant", "nearest", **k),
    "reflected": lambda **k: L.RandomRotation(0.2, "reflect", "nearest", **k),
    "RandomFlip": lambda **k: L.RandomFlip("horizontal_and_vertical"),
    "RandomResizedCrop": lambda **k: L.RandomResizedCrop(16, 40, interpolation="nearest"),
    "RandomChoice": lambda **k: L.RandomChoice(
        [
            L.RandomApply([L.RandomFlip("vertical"), L.RandomCrop(padding=3, **k)]),
            [],
            L.RandomFlip("horizontal"),
        ]
    ),
}
FILLING = [name for name in MOVERS if name not in ("reflected", "RandomFlip", "RandomResizedCrop")]


@pytest.fixture
def mask(rng):
    return rng.integers(1, 200, (8, 24, 32), dtype="uint8")


def assert_aligned(images, masks, fill=255):
    """Images that equalled their masks still do, where they were not filled with 0."""
    images = array(images)[..., 0].astype(int)
    assert (np.where(images == 0, fill, images) != array(masks)).mean() < 0.002


@pytest.mark.parametrize("name", MOVERS)
def test_a_mask_and_its_weights_move_with_the_image(name, mask):
    x, y, w = MOVERS[name](mask_fill_value=255)(mask[..., None], mask, mask.astype("float32"))
    assert array(y).dtype == np.uint8 and not np.array_equal(array(y), mask)
    assert (array(y) == 255).any() == (name in FILLING)
    assert_aligned(x, y)
    assert_aligned(x, w, 0)
    ((x, y),) = kr.data.augmented((mask[..., None], mask), MOVERS[name](), ignore_class=255)
    assert_aligned(x, y)


@pytest.mark.parametrize("name", FILLING)
def test_the_fill_is_never_guessed(name, mask):
    with pytest.raises(ValueError, match="mask_fill_value"):
        MOVERS[name]()(mask[..., None], mask)


@pytest.mark.parametrize("name", ["RandAugment", "RandomCrop", "RandomResizedCrop", "RandomFlip"])
def test_a_mask_may_have_another_resolution(name):
    ramps = np.tile(np.moveaxis(np.indices((24, 32), "float32"), 0, -1) + 10.5, (8, 1, 1, 1))
    coarse = ramps[:, ::2, ::2] + 0.5
    fine = np.tile(np.moveaxis(np.indices((48, 64), "float32"), 0, -1) / 2 + 10.25, (8, 1, 1, 1))
    ranged = {"value_range": (0, 255), "num_ops": 1} if name == "RandAugment" else {}
    x, (coarse, fine) = array(MOVERS[name](mask_fill_value=0, **ranged)(ramps, [coarse, fine]))
    # Each value says where it came from, which must be within two pixels of the image's.
    for images, masks in ((x[:, ::2, ::2], coarse), (x, fine[:, ::2, ::2])):
        inside = (images > 0) & (masks > 0)
        assert inside.mean() > 0.5 and np.abs(images - masks)[inside].max() <= 2.5


def test_every_layout_of_a_mask_moves_alike(mask):
    def crop(*data, **options):
        return array(L.RandomCrop(padding=3, mask_fill_value=-1, seed=0, **options)(*data))

    images, ids = mask[..., None], np.arange(8)
    _, expected = crop(images, mask)
    assert expected.dtype == np.int32 and expected.min() == -1
    assert_close(crop(mask, images.astype("float32"))[1][..., 0], expected)
    out = crop({"images": images, "labels": ids, "segmentation_masks": mask})
    np.testing.assert_equal((out["segmentation_masks"], out["labels"]), (expected, ids))
    for target in (mask, mask[:, None], images):
        out = crop(mask[:, None], target, data_format="channels_first")[1]
        np.testing.assert_array_equal(out.reshape(mask.shape), expected)
    assert_aligned(*crop(images[0], mask[0]), -1)
    flipped = array(L.RandomFlip("vertical")(images, mask > 100))
    np.testing.assert_array_equal(flipped[1], flipped[0][..., 0] > 100)


def test_masks_follow_at_inference(mask):
    for layer in (L.RandomCrop(9, 20), L.RandomResizedCrop(24, 16, interpolation="nearest")):
        assert_aligned(*layer(mask[..., None], mask, training=False))


def test_bilinear_images_keep_masks_of_whole_classes(mask):
    for layer in (L.RandomRotation(0.1), L.RandomResizedCrop()):
        assert set(array(layer(mask[..., None], mask % 2 * 10)[1]).flat) == {0, 10}


def reader():
    """A model that predicts, with certainty, that each pixel's class is its value."""
    images = keras.Input((24, 32, 1), dtype="uint8")
    return images, layers.Rescaling(50.0, name="mask")(keras.ops.one_hot(images[..., 0], 4))


@pytest.mark.parametrize(
    "loss", [kr.losses.SmoothedCrossentropy, keras.losses.SparseCategoricalCrossentropy]
)
@pytest.mark.filterwarnings("ignore:The model does not have any trainable weights")
def test_regularize_fills_with_the_ignored_class_of_the_loss(loss, mask):
    mask, (images, logits) = mask % 3 + 1, reader()
    kind = layers.Dense(1, name="kind")(layers.Flatten()(logits))
    augment = [L.RandomCrop(padding=3), L.RandomRotation(0.1, "constant", "nearest")]
    model = kr.regularize(keras.Model(images, [kind, logits]), augment=augment, mix=L.CutMix())
    options = {"smoothing": 0} if loss is kr.losses.SmoothedCrossentropy else {}
    losses = {"kind": "mse", "mask": loss(from_logits=True, ignore_class=255, **options)}
    model.compile(keras.optimizers.SGD(0.0), losses, jit_compile=JIT)
    history = model.fit(mask[..., None], [np.zeros(8, "float32"), mask], verbose=0).history
    # A pixel that is out of place, or filled and counted, costs 50.
    assert history["mask_loss"][0] < 50 * 0.001
    model.compile("sgd", ["mse", loss(from_logits=True)])
    with pytest.raises(ValueError, match="ignore_class"):
        model.fit(mask[..., None], [np.zeros(8, "float32"), mask], verbose=0)


class Mirror(keras.Layer):
    def call(self, x):
        return keras.ops.flip(x, 2)


def augment(layer, x, y):
    return array(next(iter(kr.data.augmented((x, y), layer, shuffle=False))))


@pytest.mark.parametrize(
    "make",
    [
        layers.RandomFlip,
        lambda: layers.Resizing(8, 8, crop_to_aspect_ratio=True),
        lambda: L.RandomApply(layers.RandomFlip()),
        Mirror,
    ],
)
def test_a_layer_that_cannot_move_the_mask_is_refused(make, mask):
    with pytest.raises(ValueError, match="would stay in place"):
        augment(make(), mask[..., None], mask)
    model = kr.regularize(keras.Model(*reader()), augment=make())
    model.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match="would stay in place"):
        model.train_on_batch(mask[..., None], mask)


def test_layers_that_move_nothing_leave_the_mask(mask):
    declared = Mirror()
    declared.moves_pixels = False
    still = [L.ColorJitter(0.4), L.RandomErasing(), L.AugMix(operations="invert", chain_depth=1)]
    x, y = augment([*still, declared, layers.RandomContrast(0.1), L.GaussianNoise(1)], mask, mask)
    np.testing.assert_array_equal(y, mask)
    with pytest.raises(ValueError, match="no mask fits"):
        augment(L.AugMix(operations="rotate", chain_depth=1), x.astype("uint8"), mask)


@pytest.mark.parametrize(
    "target",
    [
        np.zeros((8, 24 * 32)),
        np.zeros((8, 18, 24), "uint8"),
        np.zeros((8, 3, 4)),
        {"boxes": np.zeros((8, 4))},
    ],
    ids=["flattened", "cropped", "boxes", "named boxes"],
)
def test_a_target_that_may_be_spatial_needs_a_decision(target, mask):
    with pytest.raises(ValueError, match=r"would stay in place.*dense_targets"):
        augment(L.RandomFlip("vertical"), mask, target)
    np.testing.assert_equal(
        augment(L.RandomFlip("vertical", dense_targets=False), mask, target)[1], target
    )


def test_dense_targets_moves_a_mask_of_any_size(mask):
    x, y = augment(L.RandomFlip("vertical", dense_targets=True), mask, mask[:, :, :5])
    np.testing.assert_array_equal(y, x[:, :, :5])


def test_a_mask_is_not_moved_away_from_a_second_image(mask):
    x = {"left": mask[..., None], "right": mask[..., None]}
    with pytest.raises(ValueError, match="away from another"):
        augment({"left": L.RandomFlip("vertical")}, x, mask)


def test_a_model_of_the_crops_size_trains_and_evaluates_on_larger_masks(mask):
    model = keras.Sequential([keras.Input((20, 28, 1)), layers.Identity(), layers.Dense(1)])
    model.set_weights([np.ones((1, 1)), np.zeros(1)])
    model = kr.regularize(model, augment=L.RandomCrop(20, 28))
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=["mae"], jit_compile=JIT)
    data = (mask[..., None], mask[..., None].astype("float32"))
    logs = model.fit(*data, validation_data=data, verbose=0).history
    assert logs == {name: [0] for name in ("loss", "mae", "val_loss", "val_mae")}


@pytest.mark.parametrize("one_hot", [False, True])
def test_the_ignored_class_is_a_row_of_zeros(mask, one_hot):
    targets = np.eye(2, dtype="float32")[mask % 2] if one_hot else mask % 2
    steps = [L.RandomCrop(padding=3), L.MixUp(1.0, num_classes=2)]
    ((x, y),) = kr.data.augmented((np.ones((*mask.shape, 1)), targets), steps, ignore_class=255)
    assert array(x).min() == 0
    assert_close(array(y).sum(-1), array(x)[..., 0])


def test_a_grey_second_image_is_not_left_behind(mask):
    data, flip = ({"photo": mask[..., None], "depth": mask}, mask), L.RandomFlip("vertical")
    with pytest.raises(ValueError, match="must name its input"):
        kr.data.augmented(data, flip)
    with pytest.raises(ValueError, match="away from another"):
        kr.data.augmented(data, {"photo": flip})


def test_a_dict_of_images_and_masks_gives_pairs(mask):
    data = {"images": mask[..., None], "segmentation_masks": mask}
    assert_aligned(*next(iter(kr.data.augmented(data, L.RandomFlip("vertical")))))


def test_cutmix_cuts_boxes_from_what_an_image_layer_took_for_grey_images():
    x = np.broadcast_to(np.arange(8, dtype="float32")[:, None, None], (8, 24, 32))
    steps = [L.RandomFlip("vertical"), L.CutMix(dense_targets=True)]
    ((x, y),) = array(list(kr.data.augmented((x, x.astype("int32")), steps)))
    np.testing.assert_array_equal(x, y)
    assert np.ptp(x, axis=2).any()
