import keras
import numpy as np
import pytest
import torch
from helpers import JIT, array, assert_close, linear, reloaded
from scipy import optimize, special
from torchmetrics.functional.classification import multiclass_calibration_error

import keras_reg as kr

ECE, layers = kr.metrics.ExpectedCalibrationError, keras.layers


def sample(rng, shape=(600, 5), temperature=2.0):
    """Logits that are too confident by the factor `temperature`, and their labels."""
    true = 2 * rng.normal(size=shape)
    return (true * temperature).astype("float32"), (true + rng.gumbel(size=shape)).argmax(-1)


def outside(logits, ids, bins=15):
    p = torch.softmax(torch.tensor(logits).double(), -1)
    return multiclass_calibration_error(p, torch.tensor(ids), p.shape[1], bins).item()


@pytest.mark.parametrize("seed", range(4))
def test_ece_streams_and_matches_torchmetrics(seed):
    rng, bins = np.random.default_rng(seed), [15, 1, 10, 40][seed]
    logits, ids = sample(rng, temperature=[2, 0.4][seed % 2])
    logits[:50] = special.softmax(logits[:50], 1)  # One batch of logits looks like probabilities.
    for pred in (logits, special.softmax(logits, 1)):
        for y in (ids, ids[:, None].astype("float32"), np.eye(5)[ids]):
            metric = ECE(bins)
            for rows in np.split(np.arange(600), 12):
                metric.update_state(y[rows], pred[rows])
            assert_close(metric.result(), outside(logits, ids, bins))
    metric.reset_state()
    assert array(metric.result()) == 0


def test_ece_with_weights_binary_outputs_and_masks(rng):
    logits, ids = sample(rng, (600, 2))
    expected, counts, z = outside(logits, ids), rng.integers(0, 3, 600), np.diff(logits)
    assert_close(ECE()(ids, logits, counts), outside(logits.repeat(counts, 0), ids.repeat(counts)))
    for pred in (z, z[:, 0], special.expit(z)):
        assert_close(ECE()(ids, pred), expected)
    masks, first = np.where(counts, ids, 255).reshape(6, 10, 10), logits.reshape(6, 10, 10, 2)
    actual = ECE(ignore_class=255, axis=1)(masks, np.moveaxis(first, -1, 1))
    assert_close(actual, outside(logits[counts > 0], ids[counts > 0]))


def test_ece_hides_no_mistake():
    p = np.array([[0.7, 0.3]])
    assert_close(ECE(from_logits=True)([0], p), special.expit(-0.4))
    for metric, y, pred in (
        (ECE(), [2], p),
        (ECE(), [0], p / 2),
        (ECE(from_logits=False), [0], -p),
    ):
        assert np.isnan(array(metric(y, pred)))
    with pytest.raises(ValueError, match="Targets must be class ids"):
        ECE()(np.zeros((1, 3)), p)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_ece_in_a_compiled_mixed_fit_is_saved_and_can_be_monitored(rng, policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    data, model = sample(rng), kr.regularize(linear(np.eye(5)), mix=kr.layers.MixUp())
    loss, stop = (
        kr.losses.SmoothedCrossentropy(from_logits=True),
        kr.callbacks.EarlyStopping("val_ece"),
    )
    model.compile("sgd", loss, metrics=[ECE(10)], jit_compile=JIT)
    logs = model.fit(*data, 100, 2, validation_data=data, callbacks=[stop], verbose=0).history
    assert stop.best == min(logs["val_ece"]) and np.isfinite(logs["ece"]).all()
    assert_close(
        stop.best,
        outside(array(model(data[0])).astype("float32"), data[1], 10),
        1e-4 if policy == "float32" else 5e-3,
    )
    assert_close(reloaded(model, tmp_path).evaluate(*data, 100, verbose=0)[1], stop.best)


def best_scale(logits, ids):
    accuracy = np.mean(logits.argmax(-1) == ids)
    return optimize.brentq(
        lambda scale: special.softmax(scale * logits, -1).max(-1).mean() - accuracy, 0.01, 100
    )


class Subclassed(keras.Model):
    def __init__(self):  # Keras cannot rebuild it from its config.
        super().__init__()
        self.compile("sgd", "mse")

    def call(self, x):
        return x


@pytest.mark.parametrize("kind", ["logits", "softmax", "regularized", "subclassed"])
def test_calibrate_finds_the_temperature_and_keeps_the_kind_of_output(rng, kind, tmp_path):
    logits, ids = sample(rng)
    model = linear(np.eye(5), activation="softmax" if kind == "softmax" else None)
    if kind == "regularized":
        model = keras.Sequential([keras.Input((5,)), kr.layers.GaussianNoise(9.0), model])
        model = kr.regularize(model, mix=kr.layers.MixUp())
    model = Subclassed() if kind == "subclassed" else model
    before = array(model(logits))
    calibrated = kr.calibrate(model, logits, np.eye(5)[ids] if kind == "softmax" else ids)
    scale = best_scale(logits, ids)
    assert scale == pytest.approx(0.5, rel=0.15)
    assert_close(calibrated.get_layer("temperature").scale, scale, 1e-4)
    if kind != "subclassed":
        calibrated = reloaded(calibrated, tmp_path)
        assert "keras_reg" not in calibrated.to_json()
    expected = special.softmax(scale * logits, 1) if kind == "softmax" else scale * logits
    assert_close(calibrated(logits), expected, 1e-3)
    np.testing.assert_array_equal(array(calibrated(logits)).argmax(1), before.argmax(1))
    np.testing.assert_array_equal(array(model(logits)), before)


@pytest.mark.parametrize("labels", [1, 3])
@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_calibrate_binary_and_multi_label_outputs(rng, labels, activation):
    logits, ids = sample(rng, (600, labels, 2), 0.5)
    z, scale = np.diff(logits)[..., 0], best_scale(logits, ids)
    calibrated = kr.calibrate(linear(np.eye(labels), activation=activation), z, ids.squeeze())
    assert_close(calibrated(z), special.expit(scale * z) if activation else scale * z, 1e-3)


def test_calibrate_takes_datasets_masks_and_several_outputs(rng):
    logits, ids = sample(rng, (40, 15, 5))
    inputs, kept = keras.Input((15, 5)), rng.random(ids.shape) < 0.7
    model = keras.Model(inputs, [layers.Identity(name=name)(inputs) for name in ("size", "class")])
    loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1)
    model.compile("sgd", {"size": "mse", "class": loss})
    data = kr.data.augmented((logits, {"size": logits, "class": np.where(kept, ids, -1)}), [], 8)
    calibrated = kr.calibrate(model, data)
    assert calibrated.output_names == ["size", "class_temperature"]
    size, scaled = calibrated(logits)
    assert_close(size, logits)
    assert_close(scaled, logits * best_scale(logits[kept], ids[kept]), 1e-3)


def test_with_no_error_to_learn_from_one_in_n_plus_2_is_expected():
    calibrated = kr.calibrate(linear(3 * np.eye(2)), np.eye(2)[[0, 1] * 9], [0, 1] * 9)
    assert_close(special.softmax(array(calibrated(np.eye(2)))[0]), [19 / 20, 1 / 20], 1e-4)


def test_calibrate_refuses_what_is_not_a_classifier(rng):
    (logits, ids), model = sample(rng), linear(np.eye(5))
    for y in (logits, ids + 1, ids.astype(str), None):
        with pytest.raises(ValueError, match="`y` must"):
            kr.calibrate(model, logits, y)
    with pytest.raises(ValueError, match="`from_logits` must"):
        kr.calibrate(model, logits, ids, from_logits=False)
