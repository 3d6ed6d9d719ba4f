import keras
import numpy as np
import pytest
from helpers import JIT, assert_close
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


def test_it_keeps_the_backends_own_update():
    assert isinstance(kr.optimizers.AdamW(), type(keras.optimizers.AdamW()))


def test_a_model_with_only_exempt_weights_trains():
    model = keras.Sequential([keras.Input((3,)), layers.LayerNormalization()])
    model.compile(kr.optimizers.AdamW(0.1, 0.5), "mse")
    assert decayed(model) == [False, False]
    assert model.optimizer.get_config()["weight_decay"] == 0.5


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="`weight_decay`"):
        kr.optimizers.AdamW(weight_decay=-1)
    with pytest.raises(ValueError, match="`exempt_bias_and_norm`"):
        kr.optimizers.AdamW(exempt_bias_and_norm="no")
