import keras
import numpy as np
import pytest
from helpers import array, assert_chance, assert_close, descend, linear, reloaded
from keras import layers

import keras_reg as kr

L0Gate = kr.layers.L0Gate


def gate_at(log_alpha, shape, **kwargs):
    gate = L0Gate(0.5, **kwargs)
    gate.build(shape)
    gate.location.assign(np.array(log_alpha) / 10)
    return gate


def test_draws_follow_the_hard_concrete_law_and_the_penalty_is_their_expected_count():
    log_alpha = np.array([-1.0, 0.0, 1.0])
    gate = gate_at(log_alpha, (None, 3))
    drawn = array(gate(keras.ops.ones((100_000, 3)), training=True))
    above_zero = 1 / (1 + np.exp(-log_alpha - 2 / 3 * np.log(11)))
    for column, chance, mirrored in zip(drawn.T, above_zero, above_zero[::-1], strict=True):
        assert_chance(column == 0, 1 - chance)
        assert_chance(column == 1, 1 - mirrored)
    assert_close(gate.losses[0], 0.5 * above_zero.sum())


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_at_inference_gates_are_fixed_and_closed_ones_are_zero(data_format, rng):
    keras.config.set_image_data_format(data_format)
    gate, x = gate_at([-2.4, 0, 2.4], (None, 3, 2, 2), axis=1), rng.random((4, 3, 2, 2), "float32")
    model = keras.Sequential([keras.Input(x.shape[1:]), gate])
    for each in (model, kr.strip(model)):
        assert_close(each(x), x * np.reshape([0, 0.5, 1], (3, 1, 1)))
        assert not array(each(x))[:, 0].any()
    assert gate.kept() == [1, 2]
    assert gate.kept("abc") == ["b", "c"]
    with pytest.raises(ValueError, match="`names`"):
        gate.kept(["a"])
    drawn = array(gate(keras.ops.ones((50, 3, 2, 2)), training=True))
    assert (drawn == drawn[:, :, :1, :1]).all()


def test_added_to_a_model_it_finds_the_features_that_matter(rng, tmp_path):
    x, truth = rng.normal(size=(128, 8)), np.array([0, 2, 0, 0, -1, 0, 1, 0])
    model, gate = linear(np.full(8, 0.2)), L0Gate(0.05)
    regularized = kr.regularize(model, penalties=gate)
    assert_close(regularized(x), array(model(x)))
    logs = descend(regularized, kr.optimizers.AdamW(0.02), x, x @ truth, 300)
    assert gate.kept() == [1, 4, 6]
    assert 3 * 0.05 < logs["penalty"] < 8 * 0.05
    loaded = reloaded(regularized, tmp_path)
    assert loaded.gates[0].kept() == [1, 4, 6]
    for each in (loaded, reloaded(kr.strip(regularized), tmp_path)):
        assert_close(each(x), array(regularized(x)))
        assert np.mean((array(each(x))[:, 0] - x @ truth) ** 2) < 0.02
    assert_close(keras.Model(regularized.input, regularized.output)(x), array(regularized(x)))
    linear(np.ones(8)).save_weights(tmp_path / "plain.weights.h5")
    fresh = kr.regularize(linear(np.zeros(8)), penalties=L0Gate(0.05))
    fresh.load_weights(tmp_path / "plain.weights.h5")
    assert_close(fresh(x), x.sum(1, keepdims=True))


def test_each_chosen_layer_gets_a_gate_inside_nested_models(rng, tmp_path):
    inner = keras.Sequential([keras.Input((4, 2)), layers.Conv1D(3, 1, name="first")])
    inputs = keras.Input((4, 2))
    model = keras.Model({"in": inputs}, {"out": layers.Conv1D(2, 1, name="second")(inner(inputs))})
    model.compile("sgd", "mse")
    template = L0Gate(0.1)
    regularized = kr.regularize(model, penalties={layers.Conv1D: template})
    assert [gate.name for gate in regularized.gates] == ["first_gate", "second_gate"]
    regularized.gates[0].location.assign([-0.5, 0.5, 0.5])
    x = {"in": rng.random((5, 4, 2), "float32")}
    expected = model.get_layer("second")(array(inner(x["in"])) * np.float32([0, 1, 1]))
    loaded = reloaded(regularized, tmp_path)
    assert_close(loaded.predict(x, verbose=0)["out"], array(expected))
    assert loaded.fit(x, {"out": x["in"]}, verbose=0).history["penalty"][0] > 0.3
    with pytest.raises(ValueError, match="`gates`"):
        template.kept()
