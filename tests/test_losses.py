import json

import keras
import numpy as np
import pytest
import torch
from helpers import JIT, array, assert_close, gradients, tensor
from torch.nn.functional import cross_entropy

from keras_reg.losses import SmoothedBinaryCrossentropy, SmoothedCrossentropy


def reference(logits, y, smoothing, **options):
    logits = torch.from_numpy(logits).movedim(-1, 1)
    return cross_entropy(logits, torch.from_numpy(y), label_smoothing=smoothing, **options).numpy()


@pytest.fixture
def logits(rng):
    return 3 * rng.normal(size=(6, 4, 5)).astype("float32")


@pytest.fixture
def y(rng):
    return rng.integers(0, 5, (6, 4))


@pytest.mark.parametrize("target", [[0], [[0]], [0.0], [[1, 0, 0]], [[1.0, 0.0, 0.0]]])
def test_worked_case(target):
    loss = SmoothedCrossentropy(0.3, from_logits=False)
    assert_close(loss(np.array(target), np.array([[0.7, 0.2, 0.1]])), 0.67654)


@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("ignored", [-100, 2, 255])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_equals_torch_with_ignored_labels(smoothing, ignored, reduction, logits, y):
    y[::2, 1] = ignored
    expected = reference(logits, y, smoothing, ignore_index=ignored, reduction=reduction)
    options = {"from_logits": True, "ignore_class": ignored, "reduction": reduction}
    assert_close(SmoothedCrossentropy(smoothing, **options)(y, logits), expected)
    first = SmoothedCrossentropy(smoothing, axis=1, **options)
    assert_close(first(y[:, None], logits.transpose(0, 2, 1)), expected)


def test_soft_targets_equal_torch(logits, rng):
    soft = rng.dirichlet(np.ones(5), 6).astype("float32")
    loss = SmoothedCrossentropy(0.2, from_logits=True, reduction=None)
    assert_close(loss(soft, logits[:, 0]), reference(logits[:, 0], soft, 0.2, reduction="none"))


def test_gradient_is_the_prediction_minus_the_smoothed_target(logits, y):
    loss = SmoothedCrossentropy(0.2, from_logits=True, reduction="sum")
    expected = torch.from_numpy(logits).softmax(-1).numpy() - (0.8 * np.eye(5)[y] + 0.2 / 5)
    assert_close(gradients(lambda z: loss(y, z), logits)[0], expected)


@pytest.mark.parametrize(
    "weights", [[1, 2, 1, 0.5, 1], np.array([1, 2, 1, 0.5, 1]), {1: 2, 3: 0.5}]
)
def test_a_class_weight_multiplies_the_samples_loss_and_is_saved(weights, logits, y):
    loss = SmoothedCrossentropy(0.1, from_logits=True, class_weight=weights, reduction=None)
    loss = keras.losses.deserialize(json.loads(json.dumps(keras.losses.serialize(loss))))
    each = reference(logits, y, 0.1, reduction="none") * np.array([1, 2, 1, 0.5, 1])[y]
    assert_close(loss(y, logits), each)
    assert_close(loss(np.eye(5)[y], logits), each)
    soft = 0.75 * np.eye(5)[y] + 0.25 * np.eye(5)[y[::-1]]
    assert_close(loss(soft, logits), 0.75 * each + 0.25 * array(loss(y[::-1].copy(), logits)))


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum"])
def test_masks_weights_and_ignored_labels_combine_as_in_keras(reduction, logits, y, rng):
    logits[:, 3] = 0
    masked, weight = keras.layers.Masking()(logits), rng.random((6, 4))
    options = {"from_logits": True, "ignore_class": 2, "reduction": reduction}
    expected = keras.losses.SparseCategoricalCrossentropy(**options)(y, masked, weight)
    assert_close(SmoothedCrossentropy(0, **options)(y, masked, weight), array(expected))


@pytest.mark.parametrize("name", ["float32", "float16"])
def test_huge_logits_give_a_finite_loss_and_gradient(name):
    loss, logits = SmoothedCrossentropy(from_logits=True), np.array([[1e4, -1e4, 0]], name)
    assert_close(loss(np.array([1]), logits), 0.9 * 2e4 + 0.1 * 1e4)
    assert np.isfinite(gradients(lambda z: loss(np.array([1]), z), logits)[0]).all()


def test_a_class_masked_with_minus_infinity_is_fine_without_smoothing():
    loss, logits = SmoothedCrossentropy(0, from_logits=True), np.array([[0, 0, -np.inf]])
    for target in ([0], [[1, 0, 0]]):
        assert_close(loss(np.array(target), logits), np.log(2))


def test_all_positions_ignored_gives_zero(logits):
    loss, y = (
        SmoothedCrossentropy(from_logits=True, ignore_class=255),
        np.full((6, 4), 255, "uint8"),
    )
    assert array(loss(y, logits)) == 0
    assert not gradients(lambda z: loss(y, z), logits)[0].any()


def test_a_label_that_is_no_class_gives_nan(logits):
    loss = SmoothedCrossentropy(from_logits=True, reduction=None)
    out = array(loss(np.array([0, 5, -1, 0.5]), logits[0]))
    assert np.isnan(out).tolist() == [False, True, True, True]


def test_class_ids_are_never_expanded(monkeypatch, logits, y):
    from keras_reg.backend import ops

    monkeypatch.delattr(ops, "one_hot")
    assert_close(
        SmoothedCrossentropy(from_logits=True)(y, tensor(logits)), reference(logits, y, 0.1)
    )


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_a_stock_model_learns_large_labels_and_reloads(policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1000)])
    loss = SmoothedCrossentropy(from_logits=True, ignore_class=-1, class_weight={257: 2})
    model.compile(keras.optimizers.Adam(0.2), loss, jit_compile=JIT)
    x, y = np.eye(3, dtype="float32"), np.array([257, 999, -1])
    model.fit(x, y, batch_size=2, epochs=25, verbose=0)
    assert model.predict(x, verbose=0).astype("float32").argmax(1)[:2].tolist() == [257, 999]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(x, y, verbose=0) == pytest.approx(model.evaluate(x, y, verbose=0))


@pytest.mark.parametrize(
    ("options", "shapes", "message"),
    [
        ({"smoothing": 1.5}, (), "`smoothing`"),
        ({"from_logits": "yes"}, (), "`from_logits`"),
        ({"dtype": "mixed_bfloat16"}, (), "`dtype`"),
        ({"class_weight": [1, -1]}, (), "`class_weight`"),
        ({"class_weight": [1, 2]}, ((4,), (4, 3)), "weights for 3 classes"),
        ({"class_weight": {3: 2}}, ((4,), (4, 3)), "weights for 3 classes"),
        ({}, ((4,), (4, 1)), "binary"),
        ({}, ((4, 2), (4, 3)), "class ids of shape"),
        ({"ignore_class": 0}, ((4, 3), (4, 3)), "`ignore_class` needs class ids"),
    ],
)
def test_bad_input_is_named(options, shapes, message):
    with pytest.raises(ValueError, match=message):
        SmoothedCrossentropy(**{"from_logits": True, **options})(*map(np.ones, shapes))


@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize("shape", [(8, 1), (8, 5), (8, 3, 5)])
def test_binary_equals_keras_with_sample_weights(shape, from_logits, rng):
    y, p, weight = rng.integers(0, 2, shape), rng.uniform(0.01, 0.99, shape), rng.random(shape[:-1])
    scores = np.log(p / (1 - p)) if from_logits else p
    ours = SmoothedBinaryCrossentropy(0.3, from_logits=from_logits)
    ours = keras.losses.deserialize(keras.losses.serialize(ours))
    expected = array(keras.losses.BinaryCrossentropy(from_logits, 0.3)(y, scores, weight))
    assert_close(ours(y, scores, weight), expected)
    if shape[-1] == 1:
        for labels, values in ((y[:, 0], scores), (y, scores[:, 0]), (y[:, 0] > 0, scores[:, 0])):
            assert_close(ours(labels, values, weight), expected)


def test_binary_is_finite_at_extreme_logits_and_refuses_wrong_targets():
    loss = SmoothedBinaryCrossentropy(0.2, from_logits=True)
    y, logits = np.array([[0, 1, 1]]), np.array([[1e4, -1e4, 0]], "float16")
    assert_close(loss(y, logits), (18_000 + np.log(2)) / 3)
    assert_close(gradients(lambda z: loss(y, z), logits)[0], [[0.3, -0.3, -0.4 / 3]], 1e-3)
    assert np.isnan(array(loss(2 * y - 1, logits)))
    with pytest.raises(ValueError, match="use SmoothedCrossentropy"):
        loss(np.array([1]), logits)
