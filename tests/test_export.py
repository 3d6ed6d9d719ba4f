"""A stripped model leaves Keras with its predictions, and without anything random."""

import re

import keras
import numpy as np
import pytest
from helpers import BACKEND, array, assert_close, classifier, run_python
from keras import layers

import keras_reg as kr

# Our draws are a hash, which shows as an exclusive or.
RANDOM = re.compile("Random[A-Z]|Bernoulli|Multinomial|Xor|xor_v|rng_bit|threefry")


@pytest.fixture
def served(rng):
    """A stripped model with each kind of replacement, some inputs, and its predictions."""
    inputs = keras.Input((8, 8, 3))
    x = layers.Rescaling(1 / 255)(kr.layers.RandomCrop(6, 6)(inputs))
    x = kr.layers.DropBlock(0.2, 2)(kr.layers.WeightNoise(layers.Conv2D(4, 3), 0.1)(x))
    x = kr.layers.StochasticBlock(layers.Conv2D(4, 1), 0.5)(x)
    x = kr.layers.StochasticDepth(0.3)([x, kr.layers.DropPath(0.2)(layers.Conv2D(4, 1)(x))])
    x = layers.Add()([x, layers.Conv2D(4, 1, activation="relu")(x)])
    x = kr.layers.L0Gate(0.1)(layers.GlobalAveragePooling2D()(x))
    model = keras.Model(inputs, layers.Dense(3)(kr.layers.GaussianNoise(1.0)(x)))
    model = kr.Recipe.preset("deit").replace(dropout=0.3).apply(model, value_range=(0, 255))
    images = rng.uniform(0, 255, (4, 8, 8, 3)).astype("float32")
    return kr.strip(model), images, array(model(images))


def check_onnx(model, x, expected, folder):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    path = str(folder / "model.onnx")
    model.export(path, "onnx", verbose=False)
    operations = {node.op_type for node in onnx.load(path).graph.node}
    assert "Conv" in operations and "Dropout" not in operations
    assert not RANDOM.search(" ".join(operations))
    session = runtime.InferenceSession(path)
    for size in (4, 1):
        (actual,) = session.run(None, {session.get_inputs()[0].name: x[:size]})
        assert_close(actual, expected[:size], 1e-4)


def test_onnx(served, tmp_path):
    check_onnx(*served, tmp_path)


@pytest.mark.parametrize("calibrated", [False, True])
def test_onnx_of_a_sequential_model_under_a_recipe(calibrated, rng, tmp_path):
    model = classifier(body=[layers.Conv2D(2, 3), layers.Dropout(0.5)], activation="softmax")
    model = kr.Recipe.preset("small-images").apply(model)
    x = rng.uniform(0, 255, (4, 8, 8, 3)).astype("float32")
    final = kr.calibrate(model, x, np.arange(4) % 3) if calibrated else kr.strip(model)
    check_onnx(final, x, array((final if calibrated else model)(x)), tmp_path)


def test_saved_model(served, tmp_path):
    tf = pytest.importorskip("tensorflow")
    (model, x, expected), folder = served, str(tmp_path / "model")
    if BACKEND == "torch":
        # Keras would need torch_xla here, so the manual's way leads through another backend.
        model.save(path := str(tmp_path / "model.keras"))
        run_python(f"import keras; keras.saving.load_model({path!r}).export({folder!r})", "jax")
    else:
        model.export(folder, verbose=False)
    assert not RANDOM.search((tmp_path / "model/saved_model.pb").read_bytes().decode("latin1"))
    loaded = tf.saved_model.load(folder)
    assert_close(loaded.serve(x).numpy(), expected, 1e-4)
