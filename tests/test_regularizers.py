"""The values and gradients of the penalties, and the projections."""

import json

import keras
import numpy as np
import pytest
from helpers import array, assert_close, descend, dtype, gradients, linear, reloaded, tensor
from scipy import optimize, special

import keras_reg as kr

R, C = kr.regularizers, kr.constraints
FORMULAS = [
    (R.L1(0.3), lambda w: 0.3 * np.abs(w).sum()),
    (R.L2(0.3), lambda w: 0.3 * (w**2).sum()),
    (R.L2.from_weight_decay(0.3), lambda w: 0.15 * (w**2).sum()),
    (R.L1L2(0.3, 0.2), lambda w: 0.3 * np.abs(w).sum() + 0.2 * (w**2).sum()),
    (R.ActivityL1(0.3), lambda w: 0.3 * np.abs(w).sum()),
    (R.GroupLasso(0.3, "inputs"), lambda w: 0.3 * np.sqrt((w**2).sum((0, 1, 3))).sum()),
    (R.GroupLasso(0.3, "units"), lambda w: 0.3 * np.sqrt((w**2).sum((0, 1, 2))).sum()),
    (R.GroupLasso(0.3, "filters"), lambda w: 0.3 * np.sqrt((w**2).sum((0, 1, 2))).sum()),
    (R.GroupLasso(0.3, (0, -3)), lambda w: 0.3 * np.sqrt((w**2).sum((2, 3))).sum()),
]


@pytest.mark.parametrize(("penalty", "formula"), FORMULAS, ids=[repr(p) for p, _ in FORMULAS])
def test_value_precision_and_gradient_at_zero(penalty, formula, rng):
    w = (rng.normal(size=(3, 2, 40, 5)) * 300).astype("float16")  # Both sums overflow float16.
    config = json.loads(json.dumps(keras.regularizers.serialize(penalty)))
    value = keras.regularizers.get(config)(tensor(w))
    assert dtype(value) == "float32"
    assert_close(value, formula(w.astype("float64")))
    assert not gradients(penalty, np.zeros(w.shape, "float32"))[0].any()


@pytest.mark.parametrize("axis", [-1, 1])
def test_kl_sparsity_is_the_divergence_of_each_units_mean(axis, rng):
    h = rng.random((8, 4, 3), "float32")
    rate = h.mean((0, 1) if axis == -1 else (0, 2))
    expected = 2 * (special.rel_entr(0.1, rate) + special.rel_entr(0.9, 1 - rate)).sum()
    layer = keras.layers.Identity(activity_regularizer=R.KLSparsity(2, 0.1, axis=axis))
    layer(tensor(h))
    assert_close(layer.losses[0], expected)


def test_kl_sparsity_pulls_dead_and_saturated_units_back():
    (slope,) = gradients(R.KLSparsity(1, 0.1), np.array([[0, 1, 7]], "float32"))
    assert np.isfinite(slope).all()
    assert np.sign(slope).tolist() == [[-1, 1, 1]]


@pytest.mark.parametrize("penalty", [R.ActivityL1(0.1), R.KLSparsity(0.1)], ids=repr)
def test_an_activity_penalty_does_not_depend_on_the_batch_size(penalty, rng):
    keras.config.set_dtype_policy("mixed_float16")
    x = rng.random((8, 3), "float32")
    model = linear(np.eye(3), activity_regularizer=penalty)
    model.compile("sgd", "mse")
    small, large = (model.test_on_batch(v, v) for v in (x, np.tile(x, (8, 1))))
    assert small == pytest.approx(large, rel=1e-4)
    assert small == pytest.approx(float(penalty(x)) / 8, rel=1e-2)


def test_kl_sparsity_reaches_its_firing_rate(rng):
    layer = keras.layers.Dense(4, "sigmoid", activity_regularizer=R.KLSparsity(1, 0.2))
    model, x = keras.Sequential([keras.Input((3,)), layer]), rng.normal(size=(32, 3))
    descend(model, keras.optimizers.SGD(1.0), x, x, 50, loss=None)
    assert_close(array(model(x)).mean(0), 0.2, 1e-2)


def onto_l1_ball(v, radius):
    if np.abs(v).sum() <= radius:
        return v
    level = optimize.brentq(lambda t: np.maximum(np.abs(v) - t, 0).sum() - radius, 0, 1e3)
    return np.sign(v) * np.maximum(np.abs(v) - level, 0)


def onto_top_k(v, k):
    return np.where(np.argsort(np.argsort(-np.abs(v), kind="stable")) < k, v, 0)


@pytest.mark.parametrize("axis", [None, 0, (-1, 0)])
@pytest.mark.parametrize(
    ("cls", "size", "nearest"),
    [
        (C.L1Ball, 3.0, onto_l1_ball),
        (C.L2Ball, 3.0, lambda v, radius: v * (radius / max(radius, np.linalg.norm(v)))),
        (C.TopK, 4, onto_top_k),
    ],
)
def test_a_constraint_gives_the_nearest_allowed_point(cls, size, nearest, axis, rng):
    config = json.dumps(keras.constraints.serialize(cls(size, axis)))
    constraint = keras.constraints.get(json.loads(config))
    order, columns = {None: ((0, 1, 2), 1), 0: ((0, 1, 2), 15), (-1, 0): ((0, 2, 1), 3)}[axis]
    for scale in (0, 0.01, 1, 30):
        w = np.float32(rng.normal(size=(20, 3, 5)).round(1) * scale)  # Rounded, for ties.
        each = w.transpose(order).reshape(-1, columns).astype("float64")
        expected = np.apply_along_axis(nearest, 0, each, size)
        actual = array(constraint(w)).transpose(order).reshape(-1, columns)
        assert_close(actual, expected, 1e-5)
        assert not actual[expected == 0].any() or np.abs(actual[expected == 0]).max() < 1e-6
        if scale <= 0.01 and cls is not C.TopK:
            np.testing.assert_array_equal(actual, each)


def test_constraints_hold_through_fit_and_saving(rng, tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    each = (C.L1Ball(0.5), C.L2Ball(0.5), C.TopK(3))
    dense = [keras.layers.Dense(4, kernel_constraint=constraint) for constraint in each]
    model, x = (
        reloaded(keras.Sequential([keras.Input((4,)), *dense]), tmp_path),
        rng.random((8, 4)),
    )
    descend(model, keras.optimizers.SGD(0.01), x, x, 4)
    a, b, c = model.get_weights()[::2]
    assert_close(np.array([np.abs(a).sum(), np.linalg.norm(b)]), 0.5, 1e-3)
    assert np.count_nonzero(c) == 3


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("l1", lambda: R.L1(-1)),
        ("l1", lambda: R.L1L2()),
        ("l2", lambda: R.L2(float("nan"))),
        ("weight_decay", lambda: R.L2.from_weight_decay("0.1")),
        ("groups", lambda: R.GroupLasso(0.1, "rows")),
        ("groups", lambda: R.GroupLasso(0.1, "inputs")(np.ones(3))),
        ("target", lambda: R.KLSparsity(0.1, 1)),
        ("axis", lambda: R.KLSparsity(0.1, axis=0)),
        ("projections", lambda: R.JacobianPenalty(0.1, projections=0)),
        ("radius", lambda: C.L1Ball(0)),
        ("radius", lambda: C.L2Ball(-1)),
        ("axis", lambda: C.L2Ball(1, axis=2)(np.ones((2, 2)))),
        ("k", lambda: C.TopK(0.1)),
    ],
)
def test_bad_arguments_are_named(name, make):
    with pytest.raises(ValueError, match=f"`{name}`.*Received: {name}="):
        make()
