"""`regularize(model, penalties=...)`, and what a regularized model logs."""

import keras
import numpy as np
import pytest
from helpers import JIT, array, assert_close, descend, linear, reloaded
from keras import layers

import keras_reg as kr

R, C = kr.regularizers, kr.constraints


def network():
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4, name="dense_1")], name="backbone")
    inputs = keras.Input((3, 4))
    x = layers.MultiHeadAttention(1, 2, name="multi_head_attention")(inputs, inputs)
    x = layers.LayerNormalization(name="norm")(layers.GlobalAveragePooling1D()(x))
    x = layers.Dense(4, name="dense_10")(inner(x))
    return keras.Model(inputs, layers.Dense(2, name="head")(x))


@keras.saving.register_keras_serializable("tests")
class Custom(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.head = layers.Dense(4, "sigmoid"), layers.Dense(3)

    def call(self, x):
        self.add_loss(keras.ops.mean(x))
        return self.head(self.hidden(x))


def frozen():
    return keras.optimizers.SGD(0.0)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("head", ["head/kernel"]),
        ("dense_1", ["dense_1/kernel"]),
        ("dense_.*", ["dense_1/kernel", "dense_10/kernel"]),
        ("backbone", ["dense_1/kernel"]),
        ("backbone/dense_1/bias", ["dense_1/bias"]),
        ("head/(kernel|bias)", ["head/kernel", "head/bias"]),
        (("query", "head"), ["query/kernel", "head/kernel"]),
        (layers.Dense, ["dense_1/kernel", "dense_10/kernel", "head/kernel"]),
        (layers.LayerNormalization, ["norm/gamma", "norm/beta"]),
        (None, ["kernel"]),
    ],
)
def test_selectors(selector, expected, rng):
    model = network()
    model.set_weights([rng.normal(size=w.shape) for w in model.weights])
    chosen = [w.numpy() for w in model.weights if w.path.endswith(tuple(expected))]
    regularized = kr.regularize(model, penalties={selector: R.L2(1)} if selector else R.L2(1))
    assert_close(sum(regularized.losses), sum((w**2).sum() for w in chosen))
    assert not model.losses


@pytest.mark.parametrize("stock", [True, False])
def test_a_penalty_on_a_trained_model_acts_survives_saving_and_spares_the_model(stock, tmp_path):
    x, y = np.zeros((1, 2)), np.zeros(1)
    model = linear([0.25, 1])
    descend(model, keras.optimizers.SGD(1.0) if stock else kr.optimizers.SGD(1.0), x, y, 2)
    config = model.to_json()
    regularized = kr.regularize(model, penalties={model.layers[0]: R.L1(0.2)})
    regularized.fit(x, y, verbose=0)
    assert regularized.optimizer.iterations.numpy() == 3
    loaded = reloaded(regularized, tmp_path)
    loaded.fit(x, y, verbose=0)
    assert_close(loaded.get_weights()[0][:, 0], [-0.15 if stock else 0, 0.6])
    model.fit(x, y, verbose=0)
    assert_close(model.get_weights()[0][:, 0], [0.05, 0.8])
    assert model.to_json() == config


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_the_logs_part_the_data_loss_from_the_penalty(policy, rng, tmp_path):
    keras.config.set_dtype_policy(policy)
    x, model = rng.random((10, 3), "float32"), Custom()
    model(x)
    model.head.kernel.regularizer = keras.regularizers.L2(0.3)
    model.head.activity_regularizer = keras.regularizers.L1(0.2)
    penalties = {model.hidden: [R.ActivityL1(0.5), R.L1(0.7)], model.head: R.ActivityL1(0.1)}
    regularized = kr.regularize(model, penalties=penalties)
    regularized.compile(frozen(), "mse", metrics=["mae"], jit_compile=JIT)
    logs = regularized.fit(x, x, batch_size=4, validation_data=(x, x), verbose=0).history

    hidden, out = array([model.hidden(x), model(x)])
    data = np.mean((out - x) ** 2) + x.mean()  # What the model adds itself is no penalty.
    added = (0.5 * np.abs(hidden).sum() + 0.1 * np.abs(out).sum()) / 10
    added += 0.7 * np.abs(model.hidden.kernel.numpy()).sum()
    penalty = added + 0.02 * np.abs(out).sum() + 0.3 * (model.head.kernel.numpy() ** 2).sum()
    expected = {"loss": data + penalty, "data_loss": data, "penalty": penalty, "val_loss": data}
    assert logs.keys() == {*expected, "mae", "val_mae"}
    for name, value in expected.items():
        assert logs[name][0] == pytest.approx(value, rel=2e-3), name
    loss, _ = regularized.evaluate(x, x, verbose=0)
    assert loss == pytest.approx(data, rel=2e-3)
    assert model.hidden.activity_regularizer is None
    # The model's own penalties were set after its build, so Keras does not save them.
    logs = reloaded(regularized, tmp_path).train_on_batch(x, x, return_dict=True)
    assert logs["penalty"] == pytest.approx(added, rel=2e-3)


def test_a_large_penalty_does_not_round_the_data_loss_away():
    model = kr.regularize(linear([1e-4]), penalties=R.L1(1e6))
    logs = descend(model, frozen(), np.ones((1, 1)), np.zeros(1), 1)
    assert logs["data_loss"] == pytest.approx(1e-8, rel=1e-4)


def test_added_activity_penalties_train_as_a_layers_own_do(rng):
    x, kernel = rng.random((8, 3)), rng.random((3, 3)) / 3
    penalty, plain = R.KLSparsity(0.1), linear(kernel)
    models = [
        linear(kernel, activity_regularizer=penalty),
        kr.regularize(plain, penalties={layers.Dense: penalty}),
    ]
    for model in models:
        descend(model, keras.optimizers.SGD(0.1), x, x, 3)
    assert_close(plain.get_weights()[0], models[0].get_weights()[0])


@pytest.mark.parametrize("cls", [keras.optimizers.SGD, kr.optimizers.SGD])
def test_added_constraints_hold_and_frozen_weights_stay(cls, rng, tmp_path):
    model = network()
    model.get_layer("backbone").trainable = False
    before = model.get_layer("backbone").get_weights()
    penalties = {layers.Dense: [C.TopK(3), R.L2(1)], "query": keras.constraints.NonNeg()}
    regularized = reloaded(kr.regularize(model, penalties=penalties), tmp_path)
    descend(regularized, cls(0.01), rng.random((4, 3, 4)), rng.random((4, 2)), 1)
    get = regularized.model.get_layer
    assert [np.count_nonzero(get(name).kernel.numpy()) for name in ("dense_10", "head")] == [3, 3]
    assert get("multi_head_attention").query_dense.kernel.numpy().min() == 0
    np.testing.assert_array_equal(get("backbone").get_weights()[0], before[0])


def test_the_jacobian_penalty_sums_over_outputs_and_float_inputs(rng, tmp_path):
    inputs = {"a": keras.Input((3,)), "b": keras.Input((2,)), "ids": keras.Input((), dtype="int32")}
    a, b = layers.Dense(2), layers.Dense(2)
    model = keras.Model(
        inputs, [a(inputs["a"]) + layers.Embedding(2, 2)(inputs["ids"]), b(inputs["b"])]
    )
    x = {"a": rng.random((4000, 3)), "b": rng.random((4000, 2)), "ids": np.zeros(4000)}
    model = reloaded(
        kr.regularize(model, penalties=R.JacobianPenalty(0.5, projections=2)), tmp_path
    )
    logs = descend(model, frozen(), x, [x["b"]] * 2, 1, ["mse"] * 2)
    expected = 0.5 * sum((layer.kernel.numpy() ** 2).sum() for layer in (a, b))
    again = model.fit(x, [x["b"]] * 2, 4000, shuffle=False, verbose=0).history
    assert logs["penalty"] == pytest.approx(expected, rel=0.05)
    assert abs(again["penalty"][0] - logs["penalty"]) > 1e-5


def test_the_jacobian_penalty_changes_no_state_and_joins_a_recipe(rng):
    keras.config.set_dtype_policy("mixed_bfloat16")
    x, y, means = rng.integers(0, 256, (8, 4, 4, 1), dtype="uint8"), rng.random((8, 2)), []
    for penalties in (None, R.JacobianPenalty(1e3)):
        inputs, norm = keras.Input((4, 4, 1)), layers.BatchNormalization()
        h = layers.Reshape((4, 4))(norm(inputs))
        h = kr.layers.StochasticBlock(layers.MultiHeadAttention(1, 2), 0.5)(h, h)
        model = keras.Model(inputs, layers.Dense(2)(layers.Flatten()(h)))
        model = kr.regularize(model, mix=kr.layers.MixUp(seed=0), penalties=penalties)
        model.compile("adam", "mse", jit_compile=JIT)
        logs = model.train_on_batch(x, y, return_dict=True)
        means.append(norm.moving_mean.numpy())
    assert 0 < logs["penalty"] < np.inf
    assert all(np.isfinite(w).all() for w in model.get_weights())
    assert_close(*means)


def test_a_built_optimizer_without_the_state_for_zeros_is_refused():
    model, optimizer = linear([1.0]), kr.optimizers.SGD()
    optimizer.build(model.trainable_variables)
    with pytest.raises(ValueError, match="Pass a new optimizer"):
        kr.regularize(model, penalties=R.L1()).compile(optimizer, "mse")


@pytest.mark.parametrize(
    ("penalties", "message"),
    [
        ({"hed": R.L1()}, "'hed', which matches no trainable weight.*head/kernel"),
        ({"dense": R.L1()}, "whole parts"),
        ({("head", "tail"): R.L1()}, "'tail'"),
        ({"*/kernel": R.L1()}, "regular expression"),
        ({layers.Conv2D: R.ActivityL1()}, "Conv2D, which matches no layer"),
        ({layers.Dense(1): R.L1()}, "the layer 'dense.*matches no"),
        ({3: R.L1()}, "keyed by layers"),
        ({"head": None}, "instances of"),
        (R.L1, "instances of"),
        (0.01, "instances of"),
        (R.ActivityL1(), "needs the layers"),
        ({"head": R.JacobianPenalty(1)}, "outside any dict"),
        ({"norm": R.GroupLasso(1, "inputs")}, "does not fit norm/"),
        ({"query": kr.layers.L0Gate(1)}, "inside multi_head_attention"),
    ],
)
def test_bad_penalties_are_refused_at_once(penalties, message):
    with pytest.raises(ValueError, match=message):
        kr.regularize(network(), penalties=penalties)


def test_penalties_that_could_not_act_are_refused():
    with pytest.raises(ValueError, match="needs a built model"):
        kr.regularize(Custom(), penalties=R.L1())
    with pytest.raises(ValueError, match="needs the whole model"):
        _ = linear([1.0], kernel_regularizer=R.JacobianPenalty(1)).losses
    with pytest.raises(ValueError, match="act in `fit`"):
        _ = kr.regularize(linear([1.0]), penalties=C.TopK(1)).losses
    model = keras.Sequential([keras.Input((2,), dtype="int32"), layers.Embedding(2, 2)])
    model = kr.regularize(model, penalties=R.JacobianPenalty(1))
    with pytest.raises(ValueError, match="token ids have no derivative"):
        descend(model, frozen(), np.ones((1, 2)), np.ones((1, 2, 2)), 1)
    assert model.get_weights()[0].any()


def test_strip_leaves_none_of_ours_in_the_config(rng):
    model = keras.Sequential(
        [
            keras.Input((3, 4)),
            layers.Bidirectional(layers.GRU(2, recurrent_regularizer=R.L1())),
            layers.Dense(2, activity_regularizer=R.ActivityL1(), kernel_constraint=C.TopK(1)),
            layers.Dense(2, kernel_regularizer="l2"),
        ]
    )
    stripped, x = kr.strip(kr.regularize(model, penalties=R.L2())), rng.random((2, 3, 4))
    assert "keras_reg" not in stripped.to_json()
    assert model.to_json().count("keras_reg>") == 4
    assert stripped.layers[-1] is model.layers[-1]
    assert_close(stripped(x), array(model(x)))
