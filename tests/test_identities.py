"""The methods against each other, through `fit`."""

import keras
import numpy as np
import pytest
from helpers import array, assert_close, descend, linear

import keras_reg as kr

R = kr.regularizers


@pytest.fixture
def problem(rng):
    x = rng.normal(size=(64, 3)) * [2, 1, 0.5] @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    return x, x @ [1, -2, 3]


@pytest.mark.parametrize(
    ("cls", "equal"), [(kr.optimizers.SGD, True), (kr.optimizers.AdamW, False)]
)
def test_decay_equals_l2_under_sgd_and_not_under_adam(cls, equal, problem):
    decayed = linear(np.ones(3))
    penalized = linear(np.ones(3), kernel_regularizer=R.L2.from_weight_decay(0.5))
    descend(decayed, cls(0.05, weight_decay=0.5), *problem, 30)
    descend(penalized, cls(0.05, weight_decay=0.0), *problem, 30)
    gap = np.abs(decayed.get_weights()[0] - penalized.get_weights()[0]).max()
    assert gap < 1e-5 if equal else gap > 0.05


def test_decay_shrinks_each_direction_by_its_curvature(problem):
    x, y = problem
    curvature, directions = np.linalg.eigh(2 * x.T @ x / len(x))
    model = linear(np.zeros(3))
    descend(model, kr.optimizers.SGD(0.1, weight_decay=0.7), x, y, 150)
    shrinkage = (model.get_weights()[0][:, 0] @ directions) / ([1, -2, 3] @ directions)
    assert_close(shrinkage, curvature / (curvature + 0.7), 1e-4)


@pytest.mark.parametrize("classes", [2, 5])
def test_smoothing_makes_the_best_logit_gap_finite(classes):
    binary = classes == 2
    cls = kr.losses.SmoothedBinaryCrossentropy if binary else kr.losses.SmoothedCrossentropy
    model = linear(np.zeros((1, 1 if binary else classes)))
    loss = cls(0.2, from_logits=True)
    descend(model, kr.optimizers.SGD(2.0), np.ones((1, 1)), np.ones(1), 200, loss)
    logits = model.get_weights()[0][0]
    gap = logits[0] if binary else logits[1] - logits[0]
    assert gap == pytest.approx(np.log((classes * 0.8 + 0.2) / 0.2), abs=1e-3)


def test_small_input_noise_costs_what_the_jacobian_penalty_does(rng):
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input((3,)), dense(8, "tanh"), dense(2)])
    x = np.tile(rng.normal(size=(20, 3)), (1000, 1))
    y, frozen = array(model(x)), lambda: keras.optimizers.SGD(0.0)
    noisy = kr.regularize(model, augment=kr.layers.GaussianNoise(0.01))
    # The squared error is a mean over the two outputs.
    penalized = kr.regularize(model, penalties=R.JacobianPenalty(0.01**2 / 2))
    expected = descend(noisy, frozen(), x, y, 1)["loss"]
    # Each is a mean of 20,000 squares, whose standard error is 1% at most.
    assert descend(penalized, frozen(), x, y, 1)["penalty"] == pytest.approx(expected, rel=0.05)


def test_on_a_linear_model_noise_and_the_jacobian_penalty_are_ridge(problem):
    x, y = problem
    ridge = np.linalg.solve(x.T @ x / len(x) + 0.25 * np.eye(3), x.T @ y / len(x))
    for arguments, copies, tolerance in (
        ({"penalties": R.JacobianPenalty(0.25)}, 1, 1e-3),
        ({"augment": kr.layers.GaussianNoise(0.5)}, 50, 0.03),
    ):
        model = kr.regularize(linear(np.zeros(3)), **arguments)
        descend(model, kr.optimizers.SGD(0.1), np.tile(x, (copies, 1)), np.tile(y, copies), 100)
        assert_close(model.get_weights()[0][:, 0], ridge, tolerance)
