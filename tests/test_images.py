"""What every image layer does, alone, through `regularize` and through `kr.data.augmented`."""

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    JIT,
    Spy,
    array,
    assert_chance,
    assert_close,
    dtype,
    reloaded,
    steps_seen,
    tensor,
)
from scipy import stats

import keras_reg as kr

L = kr.layers
# Few operations, since each costs compile time. test_policies.py covers the whole tables.
FEW = {"operations": ["rotate", "brightness"]}
RANGED = {
    "RandAugment": lambda **k: L.RandAugment(num_ops=1, magnitude_stddev=0.1, **FEW, **k),
    "TrivialAugment": lambda **k: L.TrivialAugment(**FEW, **k),
    "AutoAugment": lambda **k: L.AutoAugment(
        [[("rotate", 0.5, 0.5)], [("brightness", 0.9, 0.5)]], **k
    ),
    "AugMix": lambda **k: L.AugMix(num_chains=2, chain_depth=1, **FEW, **k),
    "ColorJitter": lambda **k: L.ColorJitter(0.4, 0.4, 0.4, 0.1, **k),
    "RandomErasing": lambda **k: L.RandomErasing(fill_value=None, **k),
    "RandomApply": lambda seed=None, **k: L.RandomApply(L.ColorJitter(0.4, **k), seed=seed),
}
UNRANGED = {
    "RandomCrop": lambda **k: L.RandomCrop(20, 28, **k),
    "RandomFlip": lambda **k: L.RandomFlip("horizontal_and_vertical", **k),
    "RandomResizedCrop": lambda **k: L.RandomResizedCrop(10, 40, **k),
    "RandomRotation": lambda **k: L.RandomRotation(0.1, **k),
    "RandomChoice": lambda **k: L.RandomChoice(
        [L.RandomFlip("vertical"), L.RandomRotation(0.1)], **k
    ),
}
LAYERS = {**RANGED, **UNRANGED}
each_layer = pytest.mark.parametrize("name", LAYERS)


def alone(layer, images):
    return [array(layer(images)) for _ in range(2)]


def in_pipeline(layer, images):
    data = kr.data.augmented(images, [layer], batch_size=len(images))
    return [array(batch) for _ in range(2) for batch in data]


class Tap(keras.Layer):
    """Keeps the batches that reach the model, in their own dtype."""

    def __init__(self):
        super().__init__(autocast=False)
        self.seen = np.empty(2, object)

    def call(self, x, training=False):
        if training:
            self.seen[:] = [self.seen[1], None]
            self.seen[1] = array(x)
        return keras.ops.zeros((len(x), 1))


class Tapped(keras.Model):
    def __init__(self):
        super().__init__(autocast=False)
        self.tap, self.head = Tap(), keras.layers.Dense(1)

    def call(self, x):
        return self.head(self.tap(x))


def in_step(layer, images):
    model = kr.regularize(Tapped(), augment=layer)
    model.compile("sgd", "mse", run_eagerly=True)
    model(images)
    for _ in range(2):
        model.train_on_batch(images, np.zeros(len(images), "float32"))
    return list(model.model.tap.seen)


each_route = pytest.mark.parametrize("route", [in_step, in_pipeline])


@pytest.fixture
def batch(photos):
    return np.tile(photos[:, :24, :32], (4, 1, 1, 1))


def test_every_image_layer_is_listed():
    base = kr.layers.images.ImageLayer
    classes = [v for v in vars(L).values() if isinstance(v, type) and issubclass(v, base)]
    assert LAYERS.keys() == {cls.__name__ for cls in classes}


@each_layer
@each_route
def test_copies_and_steps_get_different_draws_which_follow_the_seed(name, route, batch):
    copies = np.repeat(batch[3:4], len(batch), 0)
    first, second = route(LAYERS[name](seed=1), copies)
    assert len(np.unique(first, axis=0)) >= 4 and not np.array_equal(first, second)
    np.testing.assert_array_equal(route(LAYERS[name](seed=1), copies), [first, second])
    assert not np.array_equal(route(LAYERS[name](seed=2), copies)[0], first)


def test_the_whole_family_compiles_into_the_step_and_is_saved(batch, tmp_path):
    keras.config.set_dtype_policy("mixed_bfloat16")
    chain = lambda: [make(seed=1) for name, make in LAYERS.items() if name != "RandomCrop"]  # noqa: E731
    spy, layers = Spy(len(batch)), keras.layers
    inner = keras.Sequential([keras.Input((10, 40, 3)), spy, layers.Flatten(), layers.Dense(1)])
    model = kr.regularize(inner, augment=chain())
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile="auto" if BACKEND == "jax" else JIT)
    assert model.jit_compile == JIT
    seen = steps_seen(model, spy, batch, np.zeros(len(batch)))
    expected, direct = [batch] * 3, chain()
    for layer in direct:
        expected = [array(layer(x)) for x in expected]
    assert (np.abs(np.array(seen) - expected[:2]) > 2).mean() < 0.01
    resized = L.RandomResizedCrop(10, 40)(batch, training=False)
    assert_close(model.predict(batch, verbose=0), inner.predict(resized, verbose=0), 0.02)
    for layer in reloaded(model, tmp_path).augment:
        batch = array(layer(batch))
    np.testing.assert_array_equal(batch, expected[2])


MEAN, STD = np.array([124, 116, 104], "float32"), np.array([58, 57, 59], "float32")
ENCODINGS = {
    "0-1": (lambda x: x.astype("float32") / 255, [0, 1]),
    "standardized": (lambda x: (x - MEAN) / STD, (-MEAN / STD, (255 - MEAN) / STD)),
    "uint16": (lambda x: x.astype("uint16") * 257, (0, 65535)),
    "0-255": (lambda x: x.astype("float32"), (0, 255)),
    "int32": (lambda x: x.astype("int32"), (0, 255)),
    "float16": (lambda x: x.astype("float16"), (0, 255)),
}


@each_layer
@each_route
def test_every_encoding_gives_the_same_picture_in_its_own_dtype(name, route, batch):
    expected = route(LAYERS[name](seed=0), batch)[0]
    assert expected.dtype == np.uint8
    for encode, value_range in list(ENCODINGS.values())[: 6 if name == "RandAugment" else 3]:
        options = {"value_range": value_range} if name in RANGED else {}
        out = route(LAYERS[name](seed=0, **options), encode(batch))[0]
        assert out.dtype.name == dtype(tensor(encode(batch)))
        black, white = (encode(np.full(3, v, "uint8")).astype(float) for v in (0, 255))
        levels = (out - black) / (white - black) * 255
        assert np.abs(levels - expected).max() <= 1.01
        if name not in ("RandomCrop", "RandomFlip") and out.dtype.name in ("float32", "uint16"):
            assert np.abs(levels - levels.round()).max() > 0.3, "rounded to 256 levels"


@pytest.mark.parametrize("name", RANGED)
@pytest.mark.parametrize("route", [alone, in_step, in_pipeline])
def test_the_range_is_never_guessed(name, route, batch):
    for kind in ("float32", "int32"):
        with pytest.raises(ValueError, match="value_range"):
            route(RANGED[name](), batch.astype(kind))
    with pytest.raises(ValueError, match="value_range"):
        RANGED[name]()(keras.Input((8, 8, 3)))


@pytest.mark.parametrize("value_range", [(0, 1), (-1, 1), (0, 1000), ((0, 0), 255)])
def test_a_range_that_cannot_be_the_images_is_refused(value_range, batch):
    with pytest.raises(ValueError, match="`value_range` must"):
        L.RandAugment(value_range=value_range)(batch)


@each_layer
@each_route
def test_grey_constant_and_channels_first_images(name, route, batch):
    make, grey = LAYERS[name], batch[..., :1].copy()
    grey[:8] = 100
    expected = route(make(seed=0), batch)[0], route(make(seed=0), grey)[0]
    np.testing.assert_array_equal(route(make(seed=0), grey[..., 0])[0], expected[1][..., 0])
    assert expected[1][:8].max((1, 2, 3)).min() > 0
    keras.config.set_image_data_format("channels_first")
    first = route(make(seed=0), batch.transpose(0, 3, 1, 2))[0]
    np.testing.assert_array_equal(first.transpose(0, 2, 3, 1), expected[0])


@pytest.mark.parametrize("name", ["RandAugment", "AugMix", "RandomChoice", "RandomResizedCrop"])
def test_one_image_is_a_batch_of_one(name, batch):
    one, as_batch = LAYERS[name](seed=0)(batch[0], np.array(7)), LAYERS[name](seed=0)(batch[:1])
    np.testing.assert_array_equal(array(one[0]), array(as_batch)[0])
    assert array(one[1]) == 7


@each_layer
def test_dicts_and_tuples_come_back_as_they_came(name, batch):
    make, ids = LAYERS[name], np.arange(len(batch))
    expected, given = array(make(seed=0)(batch)), {"labels": ids, "images": batch}
    np.testing.assert_equal(array(make(seed=0)(given)), {"labels": ids, "images": expected})
    np.testing.assert_equal(array(make(seed=0)(batch, ids)), (expected, ids))
    np.testing.assert_equal(array(make(seed=0)([batch, ids, ids])), [expected, ids, ids])
    assert given["images"] is batch


@each_layer
def test_other_inputs_are_refused(name, batch):
    make = LAYERS[name]
    with pytest.raises(ValueError, match=r"takes images of shape.*\(8, 20\)"):
        make()(np.zeros((8, 20), "uint8"))
    with pytest.raises(ValueError, match="needs a channel axis"):
        make()(
            keras.Input((32, 3), dtype="uint8")
            if "Crop" not in name
            else keras.KerasTensor((32, 32, 3))
        )
    for wrong in (
        {"image": batch},
        {"images": batch, "label": batch},
        {"images": batch, "bounding_boxes": batch},
    ):
        with pytest.raises(ValueError, match=r'the key "images".*Received: keys'):
            make()(wrong)
    with pytest.raises(ValueError, match="one row for each sample"):
        make()(batch, np.zeros(3))
    with pytest.raises(ValueError, match=r"at most 2\^30"):
        make()(keras.Input((1024, 1024, 3), batch_size=1024, dtype="uint8"))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="tf.data runs Keras layers on TensorFlow alone")
@each_layer
def test_tf_data_map_with_unknown_sizes(name, batch):
    import tensorflow as tf

    options = {"mask_fill_value": 9} if name.endswith("Augment") else {}
    data = (batch, np.arange(len(batch)) if name == "AugMix" else batch[..., 0])
    specs = tuple(tf.TensorSpec([None] * v.ndim, v.dtype) for v in data)
    specs = (tf.TensorSpec((None, None, None, 3), "uint8"), specs[1])
    dataset = tf.data.Dataset.from_generator(lambda: [data], output_signature=specs)
    (out,) = dataset.map(LAYERS[name](seed=0, **options))
    for ours, expected in zip(
        array(out), array(LAYERS[name](seed=0, **options)(data)), strict=True
    ):
        assert (ours != expected).mean() < 0.01


def test_random_apply_and_choice_follow_their_chances():
    def adding(n):
        return keras.layers.Rescaling(1, n)

    images = np.full((5000, 1, 1, 1), 250, "uint8")
    out = array(L.RandomApply([adding(1), adding(9)], 0.3, seed=0)(images))
    assert out.dtype == np.uint8 and set(out.flat) == {250, 255}
    assert_chance(out == 255, 0.3)
    out = array(L.RandomChoice([adding(1), [], adding(2), adding(3)], [1, 2, 0, 1], seed=0)(images))
    for value, chance in ((251, 0.25), (250, 0.5), (253, 0.25)):
        assert_chance(out == value, chance)
    for prob in (0, 1):
        assert (array(L.RandomApply(adding(1), prob)(images[:3])) == 250 + prob).all()


def test_a_choice_follows_a_schedule_and_saves_the_state_of_stock_layers(batch, tmp_path):
    ramp = keras.optimizers.schedules.PiecewiseConstantDecay([0], [0.0, 1.0])
    layer = L.RandomApply(keras.layers.RandomBrightness(0.5), ramp, seed=0)
    model = keras.Sequential([keras.Input(batch.shape[1:]), layer])
    np.testing.assert_array_equal(array(model(batch, training=True)), batch)
    assert (array(model(batch, training=True)) != batch).any((1, 2, 3)).all()
    assert_close(
        reloaded(model, tmp_path)(batch, training=True), array(model(batch, training=True))
    )


def test_a_choice_refuses_layers_that_cannot_be_joined(batch):
    for images in (batch, keras.Input((24, 32, 3))):
        with pytest.raises(ValueError, match="must keep the images' shape"):
            L.RandomApply(L.RandomCrop(8, 8))(images)
    with pytest.raises(ValueError, match="must agree on `data_format`"):
        L.RandomChoice([L.RandomFlip("vertical", data_format="channels_first"), L.ColorJitter()])


@pytest.mark.parametrize("kind", ["float32", "uint8"])
def test_a_resized_crop_is_kerass_resizing_at_inference_and_when_stripped(kind, batch):
    model = keras.Sequential([keras.Input((24, 32, 3), dtype=kind), L.RandomResizedCrop(8, 8)])
    expected = keras.layers.Resizing(8, 8, crop_to_aspect_ratio=True)(batch.astype("float32"))
    out = model.predict(batch, verbose=0)
    assert np.abs(out - array(expected)).max() <= (0.5 if kind == "uint8" else 1e-3)
    assert_close(kr.strip(model).predict(batch, verbose=0), out, 1e-4)


@pytest.mark.parametrize(
    ("size", "padding", "fill"), [((), 2, 0), ((3, 4), None, 0), ((4, 6), (1, 0), (7, 8, 9))]
)
def test_crops_are_uniform_over_the_windows_of_the_padded_image(size, padding, fill, rng):
    image = rng.integers(10, 256, (5, 7, 3), dtype="uint8")
    rows, columns = np.broadcast_to(padding or 0, 2)
    padded = np.full((5 + 2 * rows, 7 + 2 * columns, 3), fill, "uint8")
    padded[rows : rows + 5, columns : columns + 7] = image
    windows = np.lib.stride_tricks.sliding_window_view(padded, (*(size or (5, 7)), 3))
    index = {w.tobytes(): i for i, w in enumerate(windows.reshape(-1, *windows.shape[3:]))}
    layer = L.RandomCrop(*size, padding=padding, fill_value=fill, seed=0)
    drawn = [index[crop.tobytes()] for crop in array(layer(np.tile(image, (5000, 1, 1, 1))))]
    assert stats.chisquare(np.bincount(drawn, minlength=len(index))).pvalue > 1e-3


def test_crop_at_inference_is_kerass_centre_crop(batch):
    expected = array(keras.layers.CenterCrop(9, 20)(batch))
    assert_close(L.RandomCrop(9, 20, padding=2)(batch, training=False), expected)


def test_crop_refuses_what_the_images_cannot_give(batch):
    with pytest.raises(ValueError, match="`height` must be at most"):
        L.RandomCrop(100, 8)(batch)
    with pytest.raises(ValueError, match="`fill_value`"):
        L.RandomCrop(padding=1, fill_value=-1)(batch)


@pytest.mark.parametrize(
    ("mode", "chances"),
    [
        ("horizontal", [0.5, 0.5, 0, 0]),
        ("vertical", [0.5, 0, 0.5, 0]),
        ("horizontal_and_vertical", [0.25] * 4),
    ],
)
def test_flips_are_drawn_for_each_image(mode, chances):
    image = np.arange(6, dtype="uint8").reshape(2, 3, 1)
    out = array(L.RandomFlip(mode, seed=0)(np.tile(image, (5000, 1, 1, 1))))
    flips = [image, image[:, ::-1], image[::-1], image[::-1, ::-1]]
    hits = [(out == flip).all(axis=(1, 2, 3)) for flip in flips]
    assert sum(hit.sum() for hit, chance in zip(hits, chances, strict=True) if chance) == 5000
    for hit, chance in zip(hits, chances, strict=True):
        if chance:
            assert_chance(hit, chance)


def test_layers_given_one_seed_are_independent():
    images = np.tile(np.arange(1, 5, dtype="uint8").reshape(2, 2, 1), (5000, 1, 1, 1))
    flipped = array(L.RandomFlip("horizontal", seed=0)(images))[:, 0, 0, 0] == 2
    top = array(L.RandomCrop(1, 2, seed=0)(images))[:, 0, 0, 0] == 1
    assert_chance(flipped & top, 0.25)


@pytest.mark.parametrize(("mode", "axis"), [("horizontal", 1), ("vertical", 0)])
def test_large_images_are_flipped_or_left(mode, axis, rng):
    images = rng.integers(0, 256, (12, 80, 90, 3), dtype="uint8")
    out = array(L.RandomFlip(mode)(images))
    flipped = (out != images).any((1, 2, 3))
    assert 0 < flipped.sum() < 12
    np.testing.assert_array_equal(out[flipped], np.flip(images[flipped], axis + 1))
