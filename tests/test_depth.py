import math

import keras
import numpy as np
import pytest
from helpers import JIT, Spy, array, assert_chance, assert_close, gradients, steps_seen, tensor
from keras import layers, ops

import keras_reg as kr
from keras_reg import backend

L = kr.layers


class Recorder(keras.Layer):
    """A branch that returns its input and keeps the arguments of its last call."""

    def __init__(self):
        super().__init__()
        self.supports_masking = True

    def call(self, x, other=None, mask=None, x_mask=None, shared=None, scale=1.0):
        found = {"x": x, "other": other, "mask": x_mask if mask is None else mask, "shared": shared}
        self.last = lambda name: array(found[name])
        return x * scale


def gates_of(name, rate):
    """A function from ones to the gates that a layer puts on them in training."""
    if name == "DropPath":
        layer = L.DropPath(rate, seed=0)
        return lambda x: array(layer(x, training=True))
    block = L.StochasticBlock(layers.Identity(), rate, seed=0)
    return lambda x: array(block(x, training=True)) - 1


each_sample = pytest.mark.parametrize("name", ["DropPath", "StochasticBlock"])


def test_linear_drop_rates_follow_the_formula():
    assert L.linear_drop_rates(4, 0.2) == pytest.approx([0.05, 0.1, 0.15, 0.2])
    assert L.linear_drop_rates(1, 0.5) == [0.5]
    with pytest.raises(ValueError, match="`final_rate`"):
        L.linear_drop_rates(4, 1)
    with pytest.raises(ValueError, match="`n`"):
        L.linear_drop_rates(0, 0.1)


@each_sample
@pytest.mark.parametrize("rank", [2, 3, 4, 5])
def test_there_is_one_gate_a_sample_whatever_the_rank(name, rank):
    gates = gates_of(name, 0.5)(np.ones((32, *[3] * (rank - 1)), "float32")).reshape(32, -1)
    assert not np.ptp(gates, axis=1).any()
    assert set(gates[:, 0]) == {0, 2}


@each_sample
@pytest.mark.parametrize("batch", [1, 4, 64])
def test_each_sample_is_dropped_at_the_rate_at_every_batch_size(name, batch):
    layer, ones = L.DropPath(0.05, seed=0), tensor(np.ones((batch, 1), "float32"))
    if name == "StochasticBlock":
        layer = L.StochasticBlock(layers.Identity(), 0.05, seed=0)
    lowest = array(layer(ones, training=False)).item(0) - 1  # What is left of a dropped one.
    # Compiled, since eager calls would take most of a minute.
    step = backend.compiled(lambda state: layer.stateless_call([], state, ones, training=True))
    state, dropped = [tensor(v) for v in layer.non_trainable_variables], []
    for _ in range(max(10_000 // batch, 500)):
        out, state = step(state)
        dropped.append(array(out)[:, 0] == lowest)
    dropped = np.stack(dropped)
    assert_chance(dropped, 0.05)
    assert np.abs(dropped.mean(0) - 0.05).max() < 4.5 * np.sqrt(0.05 * 0.95 / len(dropped))


@each_sample
def test_mean_and_variance_in_training(name):
    gates = gates_of(name, 0.2)(np.ones((100_000, 1), "float32"))
    assert abs(gates.mean() - 1) < 0.007 and abs(gates.var() - 0.2 / 0.8) < 0.006


def test_gaussian_noise_has_the_stated_mean_and_variance():
    layer, ones = L.GaussianNoise(3.0, seed=0), np.ones((1000, 100), "float32")
    out = array(layer(ones, training=True))
    assert abs(out.mean() - 1) < 4.5 * 3 / math.sqrt(out.size)
    assert abs(out.var() / 9 - 1) < 4.5 * math.sqrt(2 / out.size)
    assert_chance(np.abs(out - 1) > 6, math.erfc(math.sqrt(2)))
    assert_close(gradients(lambda x: ops.sum(layer(x, training=True)), ones)[0], ones)


@pytest.mark.parametrize("layer", [lambda: L.GaussianNoise(1.0), lambda: L.DropPath(0.5)])
def test_inference_is_the_identity(layer, rng):
    x = rng.random((8, 5), "float32")
    np.testing.assert_array_equal(array(layer()(x)), x)


def test_stochastic_depth_gates_the_whole_batch_and_scales_at_inference():
    layer, x = L.StochasticDepth(0.3, seed=0), tensor(np.ones((4, 2), "float32"))
    assert_close(layer([x, 10 * x]), 8)
    outs = np.stack([array(layer([x, 10 * x], training=True)) for _ in range(1500)]).reshape(
        1500, -1
    )
    assert not np.ptp(outs, axis=1).any() and set(outs[:, 0]) == {1, 11}
    assert_chance(outs[:, 0] == 1, 0.3)


def test_terms_that_do_not_fit_are_refused():
    x = np.ones((2, 4), "float32")
    for inputs in (x, [x], [x, x, x]):
        with pytest.raises(ValueError, match=r"\[shortcut, branch\]"):
            L.StochasticDepth(0.1)(inputs)
    with pytest.raises(ValueError, match="same shape"):
        L.StochasticDepth(0.1)([x, x[:, :1]])
    with pytest.raises(ValueError, match="same shape"):
        L.StochasticBlock(layers.Dense(3), 0.1)(keras.Input((4,)))


@pytest.mark.parametrize(
    ("batch", "rate", "expected"),
    [(64, 0.5, 32), (64, 0.1, 58), (10, 0.3, 7), (4, 0.9, 2), (1, 0.5, 1)],
)
def test_the_branch_receives_fewer_samples(batch, rate, expected):
    branch, x = Recorder(), np.ones((batch, 3), "float32")
    block = L.StochasticBlock(branch, rate)
    block(x, training=True)
    assert len(branch.last("x")) == expected
    assert_close(block(x), 2)
    assert len(branch.last("x")) == batch


def test_the_branch_receives_fewer_samples_in_compiled_fit():
    spy, x = Spy(5), np.arange(20, dtype="float32")[:, None]
    model = keras.Sequential([keras.Input((1,)), L.StochasticBlock(spy, 0.75), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=JIT)
    first, second = (set(seen.flat) for seen in steps_seen(model, spy, x, x))
    assert len(first) == len(second) == 5 and first != second


def test_masks_follow_their_samples_into_the_branch_and_past_it(rng):
    tokens = rng.integers(0, 2, (16, 6)) * np.arange(1, 17)[:, None]
    table = keras.initializers.Constant(np.arange(17.0)[:, None])
    branch, after = Recorder(), Recorder()
    embedded = layers.Embedding(17, 1, table, mask_zero=True)(tokens)
    after(L.StochasticBlock(branch, 0.5)(embedded, training=True))
    assert len(branch.last("mask")) == 8
    np.testing.assert_array_equal(branch.last("mask"), branch.last("x")[..., 0] != 0)
    np.testing.assert_array_equal(after.last("mask"), tokens != 0)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("first", [[], [lambda: keras.Input((6,))]], ids=["unbuilt", "built"])
def test_a_masked_sequential_model_trains_and_ignores_its_padding(first, rng):
    blocks = [
        L.StochasticBlock(b, 0.5) for b in (layers.Dense(4), keras.Sequential([layers.Dense(4)]))
    ]
    embedding, pool = layers.Embedding(9, 4, mask_zero=True), layers.GlobalAveragePooling1D()
    model = keras.Sequential([*(make() for make in first), embedding, *blocks, pool])
    tokens = rng.integers(1, 9, (10, 6)) * (np.arange(6) < 4)
    model.compile("adam", "mse")
    model.fit(tokens, np.ones((10, 4)), batch_size=8, verbose=0)
    expected = pool(blocks[1](blocks[0](embedding(tokens[:, :4]))))
    for candidate in (model, kr.strip(model)):
        assert_close(candidate(tokens), array(expected))


@pytest.mark.parametrize("by_keyword", [True, False])
def test_tensor_arguments_follow_their_samples_and_shared_ones_stay(by_keyword):
    branch, x = Recorder(), np.arange(16, dtype="float32")[:, None]
    args, kwargs = ((), {"other": 2 * x}) if by_keyword else ((2 * x,), {})
    block = L.StochasticBlock(branch, 0.5)
    out = block(x, *args, mask=x > 7, shared=np.ones((1, 3)), scale=3.0, training=True, **kwargs)
    assert_close(branch.last("other"), 2 * branch.last("x"))
    np.testing.assert_array_equal(branch.last("mask"), branch.last("x") > 7)
    assert branch.last("shared").shape == (1, 3)
    assert set((array(out)[1:] / x[1:]).flat) == {1, 7}
    with pytest.raises(ValueError, match="first axis of size 1"):
        block(x, shared=np.ones((3, 3)), training=True)


def test_an_attention_block_trains_saves_and_strips(rng, tmp_path):
    tokens, allowed = keras.Input((6,), dtype="int32"), keras.Input((6, 6), dtype="bool")
    x = layers.Embedding(9, 4, mask_zero=True)(tokens)
    block = L.StochasticBlock(layers.MultiHeadAttention(2, 2), 0.5)
    x = block(x, x, attention_mask=allowed, use_causal_mask=True)
    model = keras.Model([tokens, allowed], layers.GlobalAveragePooling1D()(x))
    data = [rng.integers(1, 9, (10, 6)) * (np.arange(6) < 4), rng.random((10, 6, 6)) < 0.8]
    model.compile("adam", "mse", jit_compile=JIT)
    assert np.isfinite(model.fit(data, np.ones((10, 4)), batch_size=8, verbose=0).history["loss"])
    model.save(tmp_path / "model.keras")
    for other in (keras.saving.load_model(tmp_path / "model.keras"), kr.strip(model)):
        assert_close(other(data), array(model(data)))


@pytest.mark.parametrize("normalize", [False, True], ids=["masking", "batch_norm_on_the_subset"])
@pytest.mark.parametrize(("batch", "rate"), [(16, 0.5), (7, 0.4), (3, 0.8)])
def test_gradients_equal_those_of_the_plain_computation(normalize, batch, rate, rng):
    x, direction = rng.normal(size=(batch, 4)).astype("float32"), rng.normal(size=(batch, 5))
    norm = [layers.BatchNormalization()] if normalize else []
    branch = keras.Sequential([keras.Input((4,)), layers.Dense(5, "tanh"), *norm, layers.Dense(5)])
    shortcut = layers.Dense(5)
    block = L.StochasticBlock(branch, rate, shortcut, seed=1)
    block.build(x.shape)

    # A twin with the same seed shows which rows are chosen, and their gates.
    recorder, ids = Recorder(), np.arange(1, batch + 1, dtype="float32")[:, None]
    gates = array(L.StochasticBlock(recorder, rate, seed=1)(ids, training=True)) / ids - 1
    select = np.eye(batch, dtype="float32")[recorder.last("x")[:, 0].astype(int) - 1]
    assert gates.any()

    def plain(x):
        if normalize:
            residual = ops.matmul(select.T, branch(ops.matmul(select, x), training=True))
        else:
            residual = branch(x)
        return ops.add(shortcut(x), ops.multiply(gates, residual))

    actual, expected = (
        gradients(
            lambda x, f=f: ops.sum(ops.multiply(f(x), direction.astype("float32"))),
            x,
            block.trainable_variables,
        )
        for f in (lambda x: block(x, training=True), plain)
    )
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, 2e-4)


def test_a_block_at_a_tiny_rate_still_drops_at_that_rate():
    block = L.StochasticBlock(keras.layers.Identity(), 0.01)
    out = array(block(np.ones((100_000, 1), "float32"), training=True))
    assert_chance(out == 1, 0.01)
    assert_close(out[out != 1], 1 + 1 / 0.99)
