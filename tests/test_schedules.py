"""Strengths that follow a `LearningRateSchedule`."""

import keras
import numpy as np
import pytest
from helpers import (
    JIT,
    Spy,
    array,
    assert_chance,
    assert_close,
    descend,
    linear,
    reloaded,
    steps_seen,
)
from keras.optimizers.schedules import LearningRateSchedule, PiecewiseConstantDecay, PolynomialDecay

import keras_reg as kr

L, R = kr.layers, kr.regularizers


def steps(*values):
    return PiecewiseConstantDecay(list(range(len(values) - 1)), list(values))


@pytest.mark.parametrize("added", [False, True])
def test_a_penalty_changes_each_step_without_retracing(added):
    reads = []

    class Ramp(LearningRateSchedule):
        def __call__(self, step):
            reads.append(step)
            return keras.ops.cast(step, "float32") / 10

    penalty = R.L1(Ramp())
    model = linear([1, 0.25], kernel_regularizer=None if added else penalty)
    model = kr.regularize(model, penalties=penalty if added else None)
    model.compile(kr.optimizers.SGD(1.0), "mse", jit_compile=JIT)
    x, seen, counts = np.zeros((1, 2)), [], []
    for _ in range(4):
        model.fit(x, x[:, 0], validation_data=(x, x[:, 0]), verbose=0)
        seen.append(model.get_weights()[0][:, 0])
        counts.append(len(reads))
    assert_close(np.array(seen), [[1, 0.25], [0.9, 0.15], [0.7, 0], [0.4, 0]])
    assert len(set(counts)) == 1 or not JIT


def test_every_penalty_takes_a_schedule_that_goes_on_after_loading(rng, tmp_path):
    def make(strength):
        on_weights = [R.L1L2(strength, strength), R.L2.from_weight_decay(strength)]
        on_outputs = [R.ActivityL1(strength), R.KLSparsity(strength)]
        each = [*on_weights, R.GroupLasso(strength, "units"), *on_outputs]
        others = [R.JacobianPenalty(strength, seed=0), L.L0Gate(strength, seed=0)]
        model = kr.regularize(linear([0.2, 0.3]), penalties=[{keras.layers.Dense: each}, *others])
        optimizer = keras.optimizers.SGD(0.0, gradient_accumulation_steps=2)
        model.compile(optimizer, "mse", jit_compile=JIT)
        return model

    def penalty(model):
        return model.fit(x, x[:, 0], shuffle=False, verbose=0).history["penalty"][0]

    x, scheduled, unit = rng.random((4, 2)), make(steps(0.0, 0.5, 2.0)), make(1.0)
    values = [penalty(scheduled), penalty(scheduled), penalty(reloaded(scheduled, tmp_path))]
    assert_close(np.array(values), [s * penalty(unit) for s in (0, 0.5, 2)])
    assert scheduled.predict(x, verbose=0).shape == (4, 1)


LAYERS = {
    "stddev": lambda s: {"augment": L.GaussianNoise(s, seed=0)},
    "magnitude": lambda s: {
        "augment": L.RandAugment(operations="brightness", magnitude=s, value_range=(0, 1), seed=0)
    },
    "prob": lambda s: {"mix": L.MixUp(1.0, prob=s, seed=0)},
    "rate": lambda s: {"augment": L.DropPath(s, seed=0)},
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_acts_at_each_step_as_with_that_number(name, rng):
    def seen(strength):
        spy = Spy(len(x))
        model = keras.Sequential(
            [keras.Input(x.shape[1:]), spy, keras.layers.Flatten(), keras.layers.Dense(1)]
        )
        model = kr.regularize(model, **LAYERS[name](strength))
        # Compiling matters for the schedule alone.
        options = {"run_eagerly": True} if isinstance(strength, float) else {"jit_compile": JIT}
        model.compile(keras.optimizers.SGD(0.0), "mse", **options)
        return steps_seen(model, spy, x, x[:, 0, 0, 0])

    x = rng.random((16, 4, 4, 3), "float32")
    first, second = seen(steps(0.1, 0.7))
    low, high = seen(0.1), seen(0.7)
    assert_close(first, low[0])
    assert_close(second, high[1])
    assert np.abs(second - low[1]).max() > 0.1


@pytest.mark.parametrize("wrap", [kr.regularize, lambda model: model])
def test_a_block_inside_a_model_follows_its_schedule(wrap, tmp_path):
    block = L.StochasticBlock(keras.layers.Identity(), steps(0.0, 0.25, 0.5))
    spy, x = Spy(5000), np.ones((5000, 1), "float32")
    model = wrap(keras.Sequential([keras.Input((1,)), block, spy, keras.layers.Dense(1)]))
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=JIT)
    first, *later = steps_seen(model, spy, x, x, 3)
    assert (first == 2).all()
    for seen, rate in zip(later, (0.25, 0.5), strict=True):
        assert_chance(seen == 1, rate)
        assert_close(seen[seen != 1], 1 + 1 / (1 - rate))


def test_stochastic_depth_predicts_with_the_rate_that_training_reached(tmp_path):
    inputs, x = keras.Input((1,)), np.ones((1, 1))
    joined = L.StochasticDepth(steps(0.0, 0.1, 0.4, 0.9))([inputs, inputs])
    model = kr.regularize(keras.Model(inputs, linear([1.0])(joined)))
    descend(model, keras.optimizers.SGD(0.0), x, x, 3)
    for each in (model, reloaded(model, tmp_path), kr.strip(model)):
        assert array(each(x)).item() == pytest.approx(1.6)


@pytest.mark.parametrize("argument", ["kernel_regularizer", "activity_regularizer"])
def test_a_penalty_that_cannot_advance_is_an_error_that_loses_nothing(argument):
    model, x = linear([2.0], **{argument: R.L1(steps(0.0, 1.0))}), np.ones((1, 1))
    with pytest.raises(ValueError, match="cannot advance"):
        descend(model, keras.optimizers.SGD(0.0), x, x, 1)
    assert descend(kr.regularize(model), keras.optimizers.SGD(0.0), x, x, 2)["penalty"] == 1


def test_a_schedule_that_leaves_the_range_is_refused():
    with pytest.raises(ValueError, match=r"`rate` must stay in \[0, 1\).*1.5 at step 101"):
        L.DropPath(PolynomialDecay(0.0, 100, 1.5))
    with pytest.raises(ValueError, match=r"`l1` must stay in .* -1 at step 0"):
        R.L1(steps(-1.0, 1.0))
    with pytest.raises(ValueError, match="`alpha` must be a number"):
        L.MixUp(steps(0.1, 1.0))
