import keras
import numpy as np
import pytest
from helpers import JIT, assert_close, descend, linear, reloaded
from keras import layers

import keras_reg as kr


def make_model():
    inputs = keras.Input((3, 4))
    x = layers.MultiHeadAttention(2, 2, name="attention")(inputs, inputs)
    x = layers.LayerNormalization(axis=(1, 2))(x)
    x = layers.RMSNormalization()(layers.BatchNormalization()(x))
    x = layers.Dense(2, name="head")(layers.GRU(2)(x))
    return keras.Model(inputs, x)


def decayed(model):
    """Which weights one step with no gradient shrinks by 1 − 0.1 · 0.5; the others must stay."""
    variables = model.trainable_variables
    for variable in variables:
        variable.assign(np.ones(variable.shape))
    model.optimizer.apply([keras.ops.zeros(v.shape) for v in variables], variables)
    values = [np.unique(v.numpy()).item() for v in variables]
    assert all(value in (1, pytest.approx(0.95)) for value in values)
    return [value < 1 for value in values]


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("exempt", [True, False])
def test_exemptions_hold_and_survive_saving(exempt, built, tmp_path):
    model = make_model()
    head = model.get_layer("head").kernel
    optimizer = kr.optimizers.AdamW(0.1, 0.5, exempt_bias_and_norm=exempt)
    optimizer.exclude_from_weight_decay([head], ["recurrent"])
    model.compile(optimizer, "mse")
    if built:
        optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    expected = [
        v is not head and v.name != "recurrent_kernel" and (v.name == "kernel" or not exempt)
        for v in model.trainable_variables
    ]
    assert decayed(model) == expected
    assert decayed(keras.saving.load_model(tmp_path / "model.keras")) == expected


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_fit_equals_stock_adamw_with_the_same_exemptions(policy, rng):
    keras.config.set_dtype_policy(policy)
    stock = keras.optimizers.AdamW(0.05, 0.5)
    stock.exclude_from_weight_decay(var_names=["bias"])
    x, results = rng.normal(size=(16, 3)), []
    for optimizer in (kr.optimizers.AdamW(0.05, 0.5), stock):
        model = keras.Sequential([keras.Input((3,)), layers.Dense(3, None, True, "ones", "ones")])
        model.compile(optimizer, "mse", jit_compile=JIT)
        model.fit(x, x, batch_size=4, epochs=4, shuffle=False, verbose=0)
        results.append(model.get_weights())
    for ours, expected in zip(*results, strict=True):
        assert np.abs(expected - 1).min() > 0.05
        assert_close(ours, expected)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_it_keeps_the_backends_own_update(name):
    assert isinstance(getattr(kr.optimizers, name)(), type(getattr(keras.optimizers, name)()))


def strengths(model):
    """The decay of each weight that has one, from a step with no gradient at rate 0.1."""
    variables = model.trainable_variables
    for variable in variables:
        variable.assign(np.ones(variable.shape))
    model.optimizer.apply([keras.ops.zeros(v.shape) for v in variables], variables)
    found = {"/".join(v.path.split("/")[-2:]): 10 - 10 * v.numpy().mean() for v in variables}
    return {path: round(float(value), 3) for path, value in found.items() if value}


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("cls", "default"), [(kr.optimizers.SGD, None), (kr.optimizers.AdamW, 0.5)]
)
def test_rules_give_each_group_its_strength_and_survive_saving(
    cls, default, wrapped, built, tmp_path
):
    model = make_model()
    rules = {
        layers.MultiHeadAttention: 0.1,
        "attention/(query|key)": 0,
        model.get_layer("head"): 0.2,
        "head/bias": 0.3,
    }
    given = None if wrapped else model
    optimizer = cls(0.1, weight_decay=default, decay_rules=rules, model=given)
    optimizer.exclude_from_weight_decay(var_names="recurrent")
    model = kr.regularize(model) if wrapped else model
    model.compile(optimizer, "mse")
    if built:
        optimizer.build(model.trainable_variables)
    expected = {"value/kernel": 0.1, "attention_output/kernel": 0.1}
    expected |= {"head/kernel": 0.2, "head/bias": 0.3} | (
        {"gru_cell/kernel": 0.5} if default else {}
    )
    loaded = reloaded(model, tmp_path)
    assert strengths(model) == expected
    assert strengths(loaded) == expected


def test_a_copy_of_the_optimizer_matches_its_rules_anew_after_unfreezing():
    model = keras.Sequential([keras.Input((2,)), *(layers.Dense(2, name=name) for name in "abc")])
    model.layers[0].trainable = False
    model.compile(kr.optimizers.SGD(0.1, decay_rules={"b": 0.1, model.layers[2]: 0.2}), "mse")
    expected = strengths(model)
    model.trainable = True
    model.compile(kr.optimizers.SGD.from_config(model.optimizer.get_config()), "mse")
    assert strengths(model) == expected == {"b/kernel": 0.1, "c/kernel": 0.2}


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_model_loads_after_the_layer_that_a_rule_names_is_frozen(tmp_path):
    model = keras.Sequential([keras.Input((2,)), *(layers.Dense(2, name=name) for name in "ab")])
    model.compile(kr.optimizers.SGD(0.1, decay_rules={"a": 0.1, "b": 0.2}), "mse")
    strengths(model)
    model.layers[0].trainable = False
    assert strengths(reloaded(model, tmp_path)) == {"b/kernel": 0.2}


def test_a_rule_decays_once_for_each_update_at_the_scheduled_rate():
    keras.config.set_dtype_policy("mixed_float16")
    model, rate = linear([1.0]), keras.optimizers.schedules.PolynomialDecay(0.4, 4, 0.0)
    optimizer = kr.optimizers.AdamW(rate, decay_rules={"kernel": 1}, gradient_accumulation_steps=2)
    descend(model, optimizer, np.zeros((1, 1)), np.zeros(1), 4)
    assert_close(model.get_weights()[0], (1 - 0.3) * (1 - 0.1))


@pytest.mark.parametrize(
    ("rules", "names", "message"),
    [
        ({"hed": 0}, [], "'hed', which matches no trainable weight"),
        ({layers.Dense: 0}, [], "`model=model`"),
        ({"head": 0, "kernel": 1}, [], "'head', but later rules override it"),
        (None, ["head/kernel"], "`var_names` holds 'head/kernel'"),
    ],
)
def test_a_rule_that_would_do_nothing_is_an_error(rules, names, message):
    optimizer = kr.optimizers.SGD(decay_rules=rules)
    optimizer.exclude_from_weight_decay(var_names=names)
    with pytest.raises(ValueError, match=message):
        optimizer.build(make_model().trainable_variables)


def test_a_model_with_only_exempt_weights_trains():
    model = keras.Sequential([keras.Input((3,)), layers.LayerNormalization()])
    model.compile(kr.optimizers.AdamW(0.1, 0.5), "mse")
    assert decayed(model) == [False, False]
    assert model.optimizer.get_config()["weight_decay"] == 0.5


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="`weight_decay`"):
        kr.optimizers.AdamW(weight_decay=-1)
    for rules in (["head"], {"head": -1}, {"(": 0}, {1: 0}):
        with pytest.raises(ValueError, match="`decay_rules`"):
            kr.optimizers.SGD(decay_rules=rules)
    with pytest.raises(ValueError, match="`exempt_bias_and_norm`"):
        kr.optimizers.AdamW(exempt_bias_and_norm="no")
