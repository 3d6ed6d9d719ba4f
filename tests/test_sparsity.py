"""Our optimizers end at the minimizer of the stated objective, with its exact zeros."""

import functools

import keras
import numpy as np
import pytest
from helpers import assert_close, descend, linear, reloaded
from sklearn import datasets, linear_model

import keras_reg as kr

R = kr.regularizers
SGD, ADAM = kr.optimizers.SGD, functools.partial(kr.optimizers.AdamW, weight_decay=0.0)
cosine = keras.optimizers.schedules.CosineDecay
EXACT = {"tol": 1e-12, "max_iter": 100_000}


@functools.cache
def table(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return (x - x.mean(0)) / x.std(0), (y - y.mean(0)) / y.std(0)


def assert_solution(kernel, expected, tolerance=1e-3):
    kernel = kernel.reshape(expected.shape)
    assert np.abs(kernel - expected).max() < tolerance * np.abs(expected).max()
    np.testing.assert_array_equal(kernel == 0, expected == 0)


def lasso(x, y, alpha=0.05):
    coefficients = linear_model.Lasso(alpha, **EXACT).fit(x, y).coef_
    assert 0 < np.count_nonzero(coefficients) < len(coefficients)
    return coefficients


@pytest.mark.parametrize("penalty", [R.L1, keras.regularizers.L1, keras.regularizers.L1L2])
def test_one_step_is_a_soft_threshold(penalty):
    model = linear([0.05, 1, 0, -1], kernel_regularizer=penalty(0.1))
    logs = descend(model, SGD(1.0), np.zeros((1, 4)), np.zeros(1), 1)
    assert model.get_weights()[0][:, 0].tolist() == np.float32([0, 0.9, 0, -0.9]).tolist()
    assert logs["loss"] == pytest.approx(0.205)


def test_under_a_stock_optimizer_it_is_an_ordinary_penalty():
    model = linear([0.05, 1, 0], kernel_regularizer=R.L1(0.1))
    descend(model, keras.optimizers.SGD(1.0), np.zeros((1, 3)), np.zeros(1), 1)
    assert_close(model.get_weights()[0][:, 0], [-0.05, 0.9, 0])


@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
@pytest.mark.parametrize("name", ["diabetes", "wine", "breast_cancer"])
def test_lasso_elastic_net_and_ridge_match_scikit_learn(name, optimizer):
    x, y = table(name)
    # scikit-learn halves the mean squared error, and for Ridge it takes the sum.
    pairs = [
        (R.L1(0.1), linear_model.Lasso(0.05, **EXACT)),
        (R.L1L2(0.1, 0.05), linear_model.ElasticNet(0.1, l1_ratio=0.5, **EXACT)),
        (R.L2(0.05), linear_model.Ridge(0.05 * len(x))),
    ]
    inputs = keras.Input(x.shape[1:])
    heads = [keras.layers.Dense(1, kernel_regularizer=penalty) for penalty, _ in pairs]
    model = keras.Model(inputs, [head(inputs) for head in heads])
    optimizer = SGD(0.05, 0.9) if optimizer == "momentum" else ADAM(cosine(0.05, 800), beta_2=0.99)
    descend(model, optimizer, x, [y] * 3, 400 if isinstance(optimizer, SGD) else 800, ["mse"] * 3)
    for head, (_, peer) in zip(heads, pairs, strict=True):
        assert_solution(head.kernel.numpy(), peer.fit(x, y).coef_)


SETTINGS = {
    "plain": lambda: SGD(0.2),
    "nesterov": lambda: SGD(0.05, 0.8, nesterov=True),
    "amsgrad": lambda: ADAM(0.05, amsgrad=True),
    # Each bound is below the data gradient at the minimizer.
    "clipnorm": lambda: SGD(0.1, 0.8, clipnorm=0.05),
    "global_clipnorm": lambda: ADAM(cosine(0.05, 300), global_clipnorm=0.05),
    "clipvalue": lambda: SGD(0.1, 0.8, clipvalue=0.02),
    "static_scale": lambda: SGD(0.05, 0.8, loss_scale_factor=1000.0),
    "dynamic_scale": lambda: keras.optimizers.LossScaleOptimizer(SGD(0.05, 0.8), 2.0**20, 10),
    "average": lambda: SGD(0.05, 0.8, use_ema=True, ema_momentum=0.95),
    "overwrite": lambda: SGD(0.1, 0.7, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=5),
    "warm_up": lambda: SGD(cosine(0.0, 280, warmup_target=0.1, warmup_steps=20), 0.8),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_minimizer_does_not_depend_on_the_optimizers_settings(setting):
    x, y = table("diabetes")
    model = linear(np.full(10, 0.3), kernel_regularizer=keras.regularizers.L1(0.1))
    descend(model, SETTINGS[setting](), x, y, 300)
    assert_solution(model.get_weights()[0], lasso(x, y))


@pytest.mark.parametrize("cls", [SGD, ADAM])
def test_accumulating_two_halves_equals_one_batch(cls):
    x, y = table("diabetes")
    results = []
    for steps, size in ((None, 442), (2, 221)):
        model = linear(np.full(10, 0.3), kernel_regularizer=R.L1(0.1))
        optimizer = cls(0.1, gradient_accumulation_steps=steps, clipnorm=1.0)
        descend(model, optimizer, x, y, 200, batch_size=size)
        results.append(model.get_weights()[0])
    assert_solution(results[1], results[0])
    assert_solution(results[1], lasso(x, y))


def test_minibatch_noise_does_not_wake_the_zeros(rng):
    x, y = table("diabetes")
    order = np.concatenate([rng.permutation(len(x)) for _ in range(50)])
    model = linear(np.zeros(10), kernel_regularizer=R.L1(0.2))
    descend(model, SGD(cosine(0.05, 650)), x[order], y[order], 1, batch_size=34)
    assert_solution(model.get_weights()[0], lasso(x, y, 0.1), 0.02)


@pytest.mark.parametrize("optimizer", [lambda: SGD(0.1, 0.8), lambda: ADAM(cosine(0.05, 400))])
@pytest.mark.parametrize("l1", [0, 0.02])
def test_group_lasso_meets_the_conditions_of_a_minimum(optimizer, l1):
    x = table("wine")[0]
    x, y = x[:, 3:], x[:, :3]
    model = linear(np.full((10, 3), 0.1), kernel_regularizer=R.GroupLasso(0.15, "inputs"))
    descend(kr.regularize(model, penalties=R.L1(l1)), optimizer(), x, y, 400)
    w = model.get_weights()[0]
    pull, length = 2 * x.T @ (y - x @ w) / y.size, np.linalg.norm(w, axis=1, keepdims=True)
    rest = np.where(w == 0, pull - np.clip(pull, -l1, l1), pull - l1 * np.sign(w))
    active = length[:, 0] > 0
    assert 0 < active.sum() < 10
    assert_close(rest[active], 0.15 * w[active] / length[active], 5e-4)
    assert np.linalg.norm(rest[~active], axis=1).max() < 0.15
    if not l1:
        assert_solution(w, linear_model.MultiTaskLasso(0.225, **EXACT).fit(x, y).coef_.T, 2e-3)


@pytest.mark.parametrize("penalty", [R.L1, lambda strength: R.GroupLasso(strength, "inputs")])
def test_a_strength_that_falls_does_not_fling_the_zeros(penalty):
    strength = keras.optimizers.schedules.PiecewiseConstantDecay([198], [3.0, 1.0])
    model = kr.regularize(linear([0.0]), penalties=penalty(strength))
    descend(model, SGD(0.1), np.ones((1, 1)), np.ones(1), 200)
    assert_close(model.get_weights()[0], 0.1 * (2 - 1))


def test_an_optimizer_leaves_the_added_penalty_behind_on_the_plain_model():
    x, y = table("wine")
    model, optimizer = linear(np.zeros(3)), SGD(0.3)
    descend(kr.regularize(model, penalties=R.L1(5.0)), optimizer, x[:, :3], y, 5)
    assert not model.get_weights()[0].any()
    descend(model, optimizer, x[:, :3], y, 50)
    assert_solution(model.get_weights()[0], np.linalg.lstsq(x[:, :3], y, rcond=None)[0])


def test_it_combines_with_a_constraint():
    x, y = table("diabetes")
    model = linear(np.ones(10), kernel_regularizer=R.L1(0.02), kernel_constraint="non_neg")
    descend(model, SGD(0.05, 0.8), x, y, 300)
    expected = linear_model.Lasso(0.01, positive=True, **EXACT).fit(x, y).coef_
    assert_solution(model.get_weights()[0], expected)


def test_under_adam_a_weight_without_a_data_gradient_shrinks_at_the_learning_rate():
    """A threshold divided by the data gradient's size would wipe out an unseen embedding."""
    embedding = keras.layers.Embedding(3, 2, "ones", embeddings_regularizer=R.L1(1e-3))
    model = keras.Sequential([keras.Input((), dtype="int32"), embedding])
    descend(model, ADAM(0.01), np.zeros(4), np.ones((4, 2)), 3)
    assert_close(embedding.embeddings.numpy()[1:], 0.97, 1e-3)


def test_training_goes_on_after_loading_as_if_never_saved(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    x, y = table("diabetes")
    model = linear(np.full(10, 0.1), kernel_regularizer=R.L1(0.2))
    descend(model, ADAM(0.02, use_ema=True), x, y, 30)
    both = [model, reloaded(model, tmp_path)]
    for each in both:
        each.fit(x, y, batch_size=34, shuffle=False, verbose=0)
    kernel = model.get_weights()[0]
    assert 0 < np.count_nonzero(kernel) < 10
    assert_solution(both[1].get_weights()[0], kernel, 1e-5)


@pytest.mark.parametrize("added", [False, True])
def test_the_moving_average_keeps_the_budget_of_top_k(added):
    x, y = table("diabetes")
    top = kr.constraints.TopK(2)
    model = linear(np.arange(10) / 50, kernel_constraint=None if added else top)
    model = kr.regularize(model, penalties=top if added else None)
    with pytest.raises(ValueError, match=r"`use_ema=True`.*TopK"):
        model.compile(keras.optimizers.SGD(use_ema=True), "mse")
    descend(model, SGD(0.2, use_ema=True), x, y, 10)
    assert np.count_nonzero(model.get_weights()[0]) == 2


def test_overlapping_groups_are_refused():
    both = [R.GroupLasso(0.1, "inputs"), R.GroupLasso(0.1, "units")]
    model = kr.regularize(linear(np.ones((2, 2))), penalties=both)
    with pytest.raises(ValueError, match="two kinds of group"):
        descend(model, SGD(), np.ones((1, 2)), np.ones((1, 2)), 1)
    assert (model.get_weights()[0] == 1).all()
