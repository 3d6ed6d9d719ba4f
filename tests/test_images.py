import keras
import numpy as np
import pytest
from helpers import BACKEND, array, assert_chance, assert_close, dtype, tensor
from scipy import stats
from test_image_operations import run

import keras_reg as kr
from keras_reg.maths import policy

L = kr.layers
LAYERS = {
    "RandAugment": L.RandAugment,
    "RandomCrop": lambda **kwargs: L.RandomCrop(padding=2, **kwargs),
    "RandomFlip": lambda **kwargs: L.RandomFlip("horizontal_and_vertical", **kwargs),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


@pytest.fixture
def batch(photos):
    return np.tile(photos[:, :24, :32], (7, 1, 1, 1))


@pytest.mark.parametrize("size", [3, 64])
def test_each_operation_and_sign_is_equally_likely_at_each_position(size, photos):
    image = photos[3:, :20, :24] // 2 + 20
    copies, layer = (
        tensor(np.repeat(image, size, 0)),
        L.RandAugment(num_ops=1, magnitude=0.7, seed=0),
    )
    names = {
        run(name, image, 0.7 * sign)[0].tobytes(): (i, sign)
        for i, name in enumerate(policy.OPERATIONS)
        for sign in (1, -1)
    }
    known = np.stack([np.frombuffer(key, "uint8") for key in names]).astype("float32")
    out = (
        np.stack([array(layer(copies)) for _ in range(500)])
        .reshape(500 * size, -1)
        .astype("float32")
    )
    distance = (known**2).sum(1) - 2 * out @ known.T
    drawn, signs = np.array(list(names.values()))[distance.argmin(1)].T.reshape(2, 500, size)
    counts = np.stack([np.bincount(column, minlength=14) for column in drawn.T])
    assert stats.chisquare(counts, axis=1).pvalue.min() > 1e-3 / size
    assert stats.chisquare(counts.sum(0)).pvalue > 1e-3
    assert len(set(drawn[0])) == min(size, 14)
    assert_chance(signs[drawn < 9] > 0, 0.5)


@pytest.mark.parametrize("size", [1, 4, 5, 15, 28])
def test_each_image_gets_the_operations_of_its_slots_in_order(size, batch):
    images = batch[:size] // 2 + np.arange(size, dtype="uint8")[:, None, None, None]
    slots, signs = policy.draw(tensor(np.array([size, 1], "int32")), size, 3)
    out = array(policy.apply(tensor(images), slots, signs, 0.5))
    slots, signs, expected = array(slots), array(signs), images.copy()
    for step, group, slot in zip(*np.nonzero(slots < size), strict=True):
        i, level = slots[step, group, slot], 0.5 * signs[step, group, slot].item()
        expected[i] = run(list(policy.OPERATIONS)[group], expected[i : i + 1], level)[0]
    assert (np.abs(out.astype(int) - expected) > 1).mean() < 0.002


def test_rounds_are_independent():
    slots = array(policy.draw(tensor(np.array([1, 1], "int32")), 14_000, 2)[0]).reshape(2, -1)
    first, second = slots.argsort(1) // 1000
    assert stats.chisquare(np.bincount(first * 14 + second)).pvalue > 1e-3


MEAN, STD = np.array([124, 116, 104], "float32"), np.array([58, 57, 59], "float32")


@pytest.mark.parametrize(
    ("encode", "value_range"),
    [
        (lambda x: x.astype("float32"), (0, 255)),
        (lambda x: x.astype("float32") / 255, [0, 1]),
        (lambda x: (x - MEAN) / STD, (-MEAN / STD, (255 - MEAN) / STD)),
        (lambda x: x.astype("int32"), (0, 255)),
        (lambda x: x.astype("uint16") * 257, (0, 65535)),
        (lambda x: x.astype("float16"), (0, 255)),
    ],
    ids=["0-255", "0-1", "standardized", "int32", "uint16", "float16"],
)
def test_every_encoding_gives_the_same_picture_in_its_own_dtype(encode, value_range, batch):
    expected = array(L.RandAugment(num_ops=1, seed=0)(batch))
    out = L.RandAugment(num_ops=1, seed=0, value_range=value_range)(encode(batch))
    assert dtype(out) == dtype(tensor(encode(batch)))
    black, white = (encode(np.full(3, v, "uint8")).astype(float) for v in (0, 255))
    assert np.abs((array(out) - black) / (white - black) * 255 - expected).max() <= 1


@pytest.mark.parametrize("name", ["float32", "int32", "uint16"])
def test_the_range_is_never_guessed(name, batch):
    with pytest.raises(ValueError, match="value_range"):
        L.RandAugment()(batch.astype(name))
    with pytest.raises(ValueError, match="value_range"):
        L.RandAugment()(keras.Input((8, 8, 3), dtype=name))


@pytest.mark.parametrize("value_range", [(0, 1), (-1, 1), (0, 1000), ((0, 0), 255)])
def test_a_range_that_cannot_be_the_images_is_refused(value_range, batch):
    with pytest.raises(ValueError, match="`value_range` must"):
        L.RandAugment(value_range=value_range)(batch)


def test_16_bit_images_are_not_rounded_to_256_levels(rng):
    images = rng.integers(0, 2**16, (14, 32, 32, 1), dtype="uint16")
    out = array(L.RandAugment(num_ops=1, value_range=(0, 65535), seed=0)(images))
    assert sum(len(np.unique(image)) > 256 for image in out) == 12  # Not posterize and equalize.
    for layer in (L.RandomFlip("vertical"), L.RandomCrop(padding=1)):
        assert set(array(layer(images)).flat) <= {0, *images.flat}


@each_layer
def test_every_layout_gives_the_same_pictures(make, batch):
    grey, expected = batch[..., :1], array(make(seed=0)(batch))
    np.testing.assert_array_equal(
        array(make(seed=0)(grey[..., 0])), array(make(seed=0)(grey))[..., 0]
    )
    np.testing.assert_array_equal(array(make(seed=0)(batch[0])), array(make(seed=0)(batch[:1]))[0])
    keras.config.set_image_data_format("channels_first")
    first = make(seed=0)(batch.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(array(first).transpose(0, 2, 3, 1), expected)


@each_layer
def test_other_inputs_are_refused(make, batch):
    with pytest.raises(ValueError, match=r"takes images of shape.*\(8, 20\)"):
        make()(np.zeros((8, 20), "uint8"))
    with pytest.raises(ValueError, match="needs a channel axis"):
        make()(keras.Input((12, 3), dtype="uint8"))
    with pytest.raises(ValueError, match="one tensor"):
        make()({"image": batch})
    with pytest.raises(ValueError, match=r"at most 2\^30"):
        make()(keras.Input((1024, 1024, 3), batch_size=1024, dtype="uint8"))


def test_colour_operations_refuse_other_channel_counts():
    with pytest.raises(ValueError, match="1 or 3 channels"):
        L.RandAugment()(np.zeros((2, 8, 8, 5), "uint8"))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="tf.data runs Keras layers on TensorFlow alone")
@each_layer
def test_tf_data_map_with_unknown_sizes(make, batch):
    import tensorflow as tf

    spec = tf.TensorSpec((None, None, None, 3), "uint8")
    dataset = tf.data.Dataset.from_generator(lambda: [batch], output_signature=spec)
    (out,) = dataset.map(make(seed=0))
    np.testing.assert_array_equal(out, make(seed=0)(batch))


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
