import json
import zipfile

import keras
import pytest
from helpers import BACKEND, array, assert_close, classifier, run_python
from keras import layers
from test_regularize import Subclassed, recipe

import keras_reg as kr

L = kr.layers


def body():
    inner = L.StochasticBlock(layers.Dense(3), 0.2)
    branch = keras.Sequential([layers.Dense(3), L.DropPath(0.2), inner, layers.Dense(4)])
    return [
        L.RandAugment(value_range=(0, 255)),
        L.RandomFlip("vertical"),
        L.RandomCrop(5, 6),
        L.GaussianNoise(0.5),
        L.StochasticBlock(branch, 0.5, layers.Dense(4), name="block"),
    ]


def sequential():
    return classifier(body=body())


def functional():
    x = inputs = keras.Input((8, 8, 3), name="image")
    for layer in body():
        x = layer(x)
    shared = L.StochasticDepth(0.25)
    x = shared([x, layers.Dense(4)(x)])
    x = shared([x, x + 1])
    return keras.Model(inputs, classifier((5, 6, 4), body=[L.DropPath(0.1)])(x))


@pytest.fixture
def x(rng):
    return rng.integers(0, 256, (4, 8, 8, 3), dtype="uint8")


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("make", [sequential, functional])
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_the_stripped_model_predicts_the_same_in_stock_layers(make, policy, x, tmp_path):
    keras.config.set_dtype_policy(policy)
    inner = make()
    keras.config.set_dtype_policy("float32")
    inner.compile(kr.optimizers.AdamW(), "mse")
    model, expected = recipe(inner), inner.predict(x, verbose=0)
    stripped = kr.strip(model)
    assert type(stripped) is type(inner) and not stripped.compiled and inner.compiled
    assert {id(w) for w in stripped.weights} == {id(w) for w in inner.weights}
    assert stripped.get_layer("block")
    stripped.save(tmp_path / "stripped.keras")
    model.save(tmp_path / "whole.keras")
    assert b"keras_reg" not in zipfile.ZipFile(tmp_path / "stripped.keras").read("config.json")
    tolerance = 1e-5 if policy == "float32" else 2e-2
    for name in ("stripped", "whole"):
        assert_close(
            keras.saving.load_model(tmp_path / f"{name}.keras")(x, training=False),
            expected,
            tolerance,
        )
    assert_close(stripped(x, training=True), expected, tolerance)


def test_it_loads_in_a_process_that_cannot_import_keras_reg(x, tmp_path):
    model, path = recipe(functional()), tmp_path / "model.keras"
    kr.strip(model).save(path)
    out = run_python(
        "import sys; sys.modules['keras_reg'] = None; import keras, numpy as np\n"
        f"print(keras.saving.load_model({str(path)!r}).predict(np.array({x.tolist()})).tolist())"
    )
    assert_close(model(x), json.loads(out), 1e-4)


@pytest.mark.parametrize("make", [classifier, Subclassed])
def test_a_stock_model_comes_back_itself(make):
    inner = make()
    assert kr.strip(recipe(inner)) is inner


def test_a_compiled_subclassed_model_is_copied_without_its_compile_state(x):
    inner = Subclassed()
    inner.compile(kr.optimizers.AdamW(), "mse")
    expected = array(inner(x))
    stripped = kr.strip(kr.regularize(inner))
    assert not stripped.compiled
    assert_close(stripped(x), expected)


def test_what_cannot_be_replaced_is_named():
    hidden = Subclassed(name="mine")
    hidden.parts = {"a": [L.DropPath(0.1, name="drop")]}
    with pytest.raises(ValueError, match=r"cannot replace drop \(DropPath\).*mine \(Subclassed\)"):
        kr.strip(hidden)
    inputs = keras.Input((2,))
    cases = [L.MixUp(name="it")(inputs, inputs)]
    if not keras.version().startswith("3.15"):  # There, `predict` overrides the argument.
        cases.append(L.DropPath(0.1, name="it")(inputs, training=True))
    for outputs in cases:
        with pytest.raises(ValueError, match="cannot replace it"):
            kr.strip(keras.Model(inputs, outputs))


@pytest.mark.parametrize("prepare", [kr.strip, lambda model: model], ids=["stripped", "whole"])
def test_an_exported_model_holds_no_random_operation(prepare, x, tmp_path):
    model, x = prepare(recipe(functional())), x.astype("float32")
    if BACKEND == "torch":
        import torch

        signature = [keras.InputSpec("float32", x.shape)]
        model.export(str(tmp_path / "model.pt2"), "torch", False, signature)
        program = torch.export.load(tmp_path / "model.pt2")
        text, serve = str(program.graph), program.module()
    else:
        tf = pytest.importorskip("tensorflow")
        model.export(str(tmp_path / "model"), verbose=False)
        loaded = tf.saved_model.load(tmp_path / "model")
        text = (tmp_path / "model" / "saved_model.pb").read_bytes().decode("latin1")

        def serve(x):
            return loaded.serve(array(x)).numpy()

    assert not any(op in text for op in ("BitwiseXor", "__xor__", "bitwise_xor", "RandomUniform"))
    for _ in range(2):
        assert_close(serve(keras.ops.array(x)), array(model(x)), 1e-4)
