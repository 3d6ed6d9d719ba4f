import keras
import numpy as np
import pytest
from helpers import JIT, Spy, array, assert_chance, assert_close, descend, gradients, linear
from keras import layers
from scipy import ndimage, stats

import keras_reg as kr

L = kr.layers
ONES = np.ones((1000, 10, 10), "float32")


@pytest.mark.parametrize(
    ("layer", "variance"),
    [(L.GaussianNoise(3.0), 9), (L.GaussianDropout(0.2), 0.25), (L.DropBlock(0.2, 2), 0.25)],
    ids=["GaussianNoise", "GaussianDropout", "DropBlock"],
)
def test_ones_get_the_stated_mean_and_variance(layer, variance):
    out = array(layer(ONES, training=True))
    assert out.mean() == pytest.approx(1, abs=6 * np.sqrt(variance / ONES.size))
    assert out.var() == pytest.approx(variance, rel=0.03)
    assert (array(layer(ONES)) == 1).all()


@pytest.mark.parametrize("cls", [L.GaussianNoise, L.GaussianDropout])
@pytest.mark.parametrize("axes", [1, (0, -1)])
def test_one_draw_serves_the_shared_axes(cls, axes):
    out = array(cls(0.5, shared_axes=axes)(ONES[:5], training=True))
    assert not np.ptp(out, axes).any()
    assert len(np.unique(out)) == out.max(axes).size
    with pytest.raises(ValueError, match="`shared_axes`"):
        cls(0.5, shared_axes=3)(keras.Input((2, 2)))


@pytest.mark.parametrize("axis", [-1, 1])
def test_relative_noise_follows_each_features_spread(axis, rng):
    x = np.moveaxis(rng.normal(5, [0, 0.01, 100], (2000, 10, 3)), -1, axis).astype("float32")
    layer = L.GaussianNoise(0.5, relative=True, axis=axis)
    noise = np.moveaxis(array(layer(x, training=True)) - x, axis, -1)
    np.testing.assert_allclose(noise.std((0, 1)), [0, 0.005, 50], rtol=0.03)
    assert np.isfinite(gradients(lambda x: keras.ops.sum(layer(x, training=True)), x[:4])[0]).all()


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(("spatial", "size"), [((12,), 5), ((6, 7), (2, 3)), ((4, 4, 4), 2)])
def test_drop_block_drops_whole_blocks_at_its_rate_everywhere(spatial, size, first):
    shape = (3000, 2, *spatial) if first else (3000, *spatial, 2)
    layer = L.DropBlock(0.2, size, data_format="channels_first" if first else "channels_last")
    dropped = array(layer(np.ones(shape, "float32"), training=True)) == 0
    dropped = dropped if first else np.moveaxis(dropped, -1, 1)
    for position in dropped.reshape(6000, -1).T:
        assert_chance(position, 0.2)
    assert (dropped[:, 0] != dropped[:, 1]).mean() > 0.25
    # Blocks may hang over the border. Beyond that, the zeros are a union of whole blocks.
    sides = np.broadcast_to(size, len(spatial))
    padded = np.pad(dropped[:200], [(0, 0), (0, 0), *((s, s) for s in sides)], constant_values=True)
    assert (ndimage.binary_opening(padded, np.ones((1, 1, *sides))) == padded).all()


def test_drop_block_refuses_what_it_cannot_cut():
    with pytest.raises(ValueError, match="needs a spatial axis"):
        L.DropBlock(0.1, 3)(keras.Input((8,)))
    with pytest.raises(ValueError, match="`block_size`"):
        L.DropBlock(0.1, (3, 3))(keras.Input((8, 2)))


def test_weight_noise_is_normal_shared_by_the_batch_and_never_stored():
    dense = layers.Dense(50_000, kernel_initializer="ones")
    layer, x = L.WeightNoise(dense, 0.5), np.array([[0], [1], [1]], "float32")
    bias, both, again = array(layer(x, training=True))
    assert (both == again).all()
    for noise in (bias, both - bias - 1):
        assert stats.kstest(noise, stats.norm(0, 0.5).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(bias, both - bias)[0, 1]) < 0.02
    assert (array(layer(x)) == x).all()
    with pytest.raises(ValueError, match="a layer with weights"):
        L.WeightNoise(layers.ReLU(), 0.1)(keras.Input((2,)))


def test_around_any_layer_weight_noise_keeps_gradients_state_and_losses(rng):
    x, results = rng.normal(size=(8, 3, 2)).astype("float32"), []
    x[:4, 2] = 0
    for wrap in (lambda layer: layer, lambda layer: L.WeightNoise(layer, 1e-7, seed=0)):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((3, 2))
        dense = layers.Dense(2, activity_regularizer="l2", kernel_regularizer="l2")
        each = [
            dense,
            layers.MultiHeadAttention(1, 2, seed=0),
            layers.BatchNormalization(),
            layers.GRU(2),
        ]
        h = each[0](layers.Masking()(inputs))
        each[3](each[2](each[1](h, h)))  # Built first, so that both runs start alike.
        h = wrap(each[0])(layers.Masking()(inputs))
        h = wrap(each[1])(h, h, use_causal_mask=True)
        model = kr.regularize(keras.Model(inputs, wrap(each[3])(wrap(each[2])(h))))
        logs = descend(model, keras.optimizers.SGD(0.1), x, x[:, 0], 2)
        results.append([logs["data_loss"], logs["penalty"], *model.get_weights()])
    for plain, noisy in zip(*results, strict=True):
        assert_close(np.array(noisy), plain, 1e-4)
    stripped = kr.strip(model)
    assert "keras_reg" not in stripped.to_json()
    assert_close(stripped(x), array(model(x)))


def noisy_targets(noise, loss, y, outputs):
    """The targets that the loss gets on two steps."""
    spy = Spy(len(y))
    spy.build(y.shape)

    class Recording(loss):
        def call(self, y_true, y_pred):
            spy.seen.assign(keras.ops.reshape(y_true, y.shape))
            return keras.ops.sum(y_pred, -1)

    model = kr.regularize(linear(np.zeros((1, outputs))), label_noise=noise)
    model.spy = spy
    settings = {"ignore_class": 255} if y.max() == 255 else {}
    model.compile("sgd", Recording(**settings), jit_compile=JIT)
    seen = []
    for _ in range(2):
        model.train_on_batch(np.zeros((len(y), 1)), y)
        seen.append(spy.seen.numpy())
    assert (seen[0] != seen[1]).any()
    return seen[0]


IDS = np.arange(30_000) % 4


@pytest.mark.parametrize(
    "y", [IDS.astype("uint8"), IDS[:, None] * 1.0, np.eye(4)[IDS]], ids=["ids", "floats", "rows"]
)
def test_a_class_turns_into_each_other_class_equally_often(y):
    rows = y.shape[-1] == 4
    loss = (
        keras.losses.CategoricalCrossentropy if rows else keras.losses.SparseCategoricalCrossentropy
    )
    seen = noisy_targets(0.3, loss, y, 4)
    shift = ((seen.argmax(1) if rows else seen.ravel()) - IDS) % 4
    for value, chance in enumerate([0.7, 0.1, 0.1, 0.1]):
        assert_chance(shift == value, chance)


def test_the_ignored_class_stays():
    y = np.where(IDS == 3, 255, IDS)
    seen = noisy_targets(0.5, keras.losses.SparseCategoricalCrossentropy, y, 3)
    np.testing.assert_array_equal(seen == 255, y == 255)


def test_binary_labels_flip_one_by_one_and_regression_targets_get_gaussian_noise():
    y = np.stack([IDS % 2, IDS // 2], 1)
    flipped = noisy_targets(0.2, keras.losses.BinaryCrossentropy, y, 2) != y
    assert_chance(flipped, 0.2)
    assert_chance(flipped.all(1), 0.04)
    for noise, loss in ((2.0, keras.losses.Huber), (("gaussian", 2.0), keras.Loss)):
        added = noisy_targets(noise, loss, y, 2) - y
        assert stats.kstest(added.ravel(), stats.norm(0, 2).cdf).pvalue > 1e-3


def test_label_noise_can_name_its_outputs_and_spares_metrics_and_validation():
    inputs, x = keras.Input((1,)), np.zeros((20_000, 1), "float32")
    model = keras.Model(inputs, {name: layers.Dense(1, name=name)(inputs) for name in "ab"})
    model = kr.regularize(model, label_noise={"a": 2.0}, mix=L.MixUp())
    model.compile(keras.optimizers.SGD(0.0), {"a": "mse", "b": "mse"}, metrics={"a": "mae"})
    data = (x, {"a": x, "b": x})
    logs = model.fit(*data, len(x), validation_data=data, verbose=0).history
    assert logs["a_loss"][0] == pytest.approx(4, rel=0.05)
    assert logs["b_loss"] == logs["a_mae"] == logs["val_loss"] == [0]


@pytest.mark.parametrize(
    ("noise", "loss", "message"),
    [
        (-0.1, "mse", "`label_noise` must be"),
        (("flip", 0.1), "mse", "`label_noise` must be one of"),
        (1.5, "binary_crossentropy", r"`label_noise` must be a number in \[0, 1\]"),
        ({"a": 0.1}, "mse", "a number for one target"),
        (0.1, lambda y, p: y - p, "cannot tell from the loss"),
    ],
)
def test_bad_label_noise_is_refused(noise, loss, message):
    with pytest.raises(ValueError, match=message):
        model = kr.regularize(linear([1.0]), label_noise=noise)
        descend(model, "sgd", np.ones((2, 1)), np.ones((2, 1)), 1, loss)
