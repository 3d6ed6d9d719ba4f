"""What every public layer does."""

import inspect
import json
from dataclasses import dataclass

import keras
import numpy as np
import pytest
from helpers import JIT, Spy, array, assert_close, dtype, run_python, steps_seen

import keras_reg as kr

L = kr.layers
SHAPE = (6, 6, 3)


@dataclass
class Case:
    cls: type
    arguments: dict
    bad: dict
    keeps_dtype: bool = False

    def make(self, **changes):
        branch = {}
        if self.cls is L.StochasticBlock:
            branch["branch"] = keras.layers.Dense(3, kernel_initializer="ones")
        if self.cls is L.WeightNoise:
            branch["layer"] = keras.layers.Dense(3, kernel_initializer="ones")
        if self.cls is L.RandomApply:
            branch["layer"] = L.RandomFlip("vertical")
        if self.cls is L.RandomChoice:
            branch["layers"] = [L.RandomFlip("vertical"), []]
        return self.cls(**{**branch, **self.arguments, **changes})

    def apply(self, layer, x, **kwargs):
        if self.cls is L.StochasticDepth:
            return layer([x, x], **kwargs)
        if self.cls in (L.MixUp, L.CutMix, L.MixUpCutMix):
            return layer(x, x[:, 0, 0], **kwargs)[0]
        return layer(x, **kwargs)

    def draws(self, layer, x, steps=8):
        x = keras.ops.convert_to_tensor(x)
        return np.stack([array(self.apply(layer, x, training=True)) for _ in range(steps)])


RATE = {"rate": [-0.1, 1, 1.5, float("nan"), "0.1", None, True]}
ALPHA = [0, -1, float("inf"), "1"]
UNIT = {"value_range": (0, 1)}
MIXING = {"prob": [-0.1, 2], "num_classes": [1, 2.5], "data_format": ["last"]}
CASES = [
    Case(L.StochasticDepth, {"rate": 0.5}, RATE),
    Case(L.DropPath, {"rate": 0.5}, RATE),
    Case(L.StochasticBlock, {"rate": 0.5}, {**RATE, "branch": [abs, None], "shortcut": ["conv"]}),
    Case(
        L.GaussianNoise,
        {"stddev": 2.0},
        {"stddev": [-1, float("inf"), None], "relative": [1], "shared_axes": [()]},
    ),
    Case(L.GaussianDropout, {"rate": 0.3, "shared_axes": [1]}, RATE),
    Case(L.DropBlock, {"rate": 0.3, "block_size": (2, 3)}, {**RATE, "block_size": [0, 1.5, ()]}),
    Case(L.WeightNoise, {"stddev": 0.5}, {"stddev": [-1], "layer": [abs]}),
    Case(L.L0Gate, {"strength": 0.1}, {"strength": [-1], "axis": [0], "temperature": [0, 2]}),
    Case(L.MixUp, {"alpha": 1.0}, {"alpha": ALPHA, **MIXING}, True),
    Case(L.CutMix, {"axes": (1, 2)}, {"alpha": ALPHA, "axes": [0, (), 1.5], **MIXING}, True),
    Case(
        L.MixUpCutMix,
        {"prob": 0.9},
        {"mixup_alpha": ALPHA, "cutmix_alpha": ALPHA, "switch_prob": [2], "dense_targets": ["yes"]},
        True,
    ),
    Case(
        L.RandAugment,
        {"num_ops": 1, "value_range": ((0, 0, -1), 1), "operations": {"rotate": 90}, "prob": 0.9},
        {
            "operations": ["rotation", [], ["invert", "invert"], {"posterize": 9}, 3],
            "prob": [2, {"hue": 0.5}],
            "magnitude_stddev": [-1],
            "interpolation": ["bicubic"],
            "mask_fill_value": ["void"],
            "num_ops": [-1, 1.5],
            "magnitude": [9, -0.1],
            "value_range": [255, (1, 0), (0, 1, 2), ((0, 0), (1, 1, 1)), ((), 1), ("0", "1")],
        },
        True,
    ),
    Case(
        L.RandomCrop, {"padding": (1, 2)}, {"padding": [-1, (1, 2, 3), None], "height": [4]}, True
    ),
    Case(L.RandomFlip, {"mode": "vertical"}, {"mode": ["sideways", None]}, True),
    Case(L.TrivialAugment, {"operations": ["brightness"], **UNIT}, {"magnitude": [31]}, True),
    Case(
        L.AutoAugment,
        {"policy": [[("invert", 0.5, None)], [("brightness", 1, 0.5)]], **UNIT},
        {"policy": ["cifar", [], [[("invert", 0.5)]], [[("rotate", 0.5, 9)]], [[("turn", 1, 1)]]]},
        True,
    ),
    Case(
        L.AugMix,
        {"operations": "brightness", "num_chains": 2, "chain_depth": 1, **UNIT},
        {"severity": [3], "num_chains": [0], "chain_depth": [-1, (3, 1)], "alpha": ALPHA},
        True,
    ),
    Case(
        L.RandomResizedCrop,
        {"scale": [0.3, 1]},
        {"scale": [0.5, (0, 1), (1, 0.5)], "ratio": [(0, 1)], "width": [4], "dense_targets": [1]},
        True,
    ),
    Case(
        L.RandomRotation,
        {"factor": 0.1},
        {"factor": [30, -0.1, (0.2, 0.1)], "fill_mode": ["mirror"], "fill_value": [None]},
        True,
    ),
    Case(
        L.ColorJitter,
        {"brightness": 0.3, "contrast": (1, 2), **UNIT},
        {"brightness": [-1, (2, 1)], "saturation": ["0.1"], "hue": [0.6, (-1, 0)]},
        True,
    ),
    Case(L.RandomErasing, {}, {"prob": [2], "area": [(0.5, 2)], "ratio": [1]}, True),
    Case(L.RandomApply, {"prob": 0.7}, {"prob": [2], "layer": [[], abs, L.MixUp()]}, True),
    Case(L.RandomChoice, {"probs": (1, 2)}, {"probs": [(1,), (0, 0)], "layers": [[], 3]}, True),
]
each_layer = pytest.mark.parametrize("case", CASES, ids=lambda case: case.cls.__name__)


@pytest.fixture
def x(rng):
    return rng.random((16, *SHAPE), "float32")


def test_every_public_layer_has_a_case():
    public = {getattr(L, name) for name in L.__all__}
    # ManifoldMixUp works through `regularize` alone.
    assert {L.ManifoldMixUp, *(case.cls for case in CASES)} == set(filter(inspect.isclass, public))


@each_layer
def test_config_round_trips_through_json(case, x):
    layer = case.make(seed=5, name="mine")
    config = json.dumps(keras.saving.serialize_keras_object(layer))
    clone = keras.saving.deserialize_keras_object(json.loads(config))
    assert json.dumps(keras.saving.serialize_keras_object(clone)) == config
    np.testing.assert_array_equal(case.draws(clone, x), case.draws(layer, x))


@each_layer
def test_a_loaded_model_goes_on_with_the_next_draws(case, x, tmp_path):
    inputs = keras.Input(SHAPE)
    model = keras.Model(inputs, case.apply(case.make(), inputs))
    assert model.output_shape == (None, *SHAPE)
    model(x, training=True)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for _ in range(4):
        assert_close(loaded(x, training=True), array(model(x, training=True)))


@each_layer
def test_inference_is_not_random(case, x):
    a, b = (case.apply(case.make(seed=seed), keras.ops.array(x), training=False) for seed in (1, 2))
    np.testing.assert_array_equal(array(a), array(b))


@each_layer
@pytest.mark.parametrize("jit_compile", {False, JIT})
def test_fit_takes_an_unknown_batch_size(case, x, jit_compile):
    inputs = keras.Input(SHAPE)
    model = keras.Model(inputs, keras.layers.Dense(1)(case.apply(case.make(), inputs)))
    model.compile("sgd", "mse", jit_compile=jit_compile)
    history = model.fit(x, x[..., :1], batch_size=15, verbose=0).history
    assert model.jit_compile == jit_compile
    assert np.isfinite(history["loss"]).all()


@each_layer
def test_compiled_fit_draws_afresh_each_step_as_direct_calls_do(case, x):
    inputs, spy = keras.Input(SHAPE), Spy(len(x))
    model = keras.Model(inputs, keras.layers.Dense(1)(spy(case.apply(case.make(seed=3), inputs))))
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=JIT)
    seen = np.stack(steps_seen(model, spy, x, x[..., :1], epochs=8))
    assert_close(seen, case.draws(case.make(seed=3), x))
    assert len(np.unique(seen, axis=0)) >= (2 if case.cls is L.StochasticDepth else 8)


@each_layer
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(case, x, policy):
    keras.config.set_dtype_policy(policy)
    expected = "float32" if case.keeps_dtype else policy.removeprefix("mixed_")
    for training in (True, False):
        assert dtype(case.apply(case.make(), keras.ops.array(x), training=training)) == expected
    inputs = keras.Input(SHAPE)
    outputs = case.apply(case.make(), inputs)
    assert outputs.dtype == expected
    if case.keeps_dtype and policy == "mixed_float16":
        return  # It computes in float32 under either policy, so one `fit` covers both.
    model = keras.Model(inputs, keras.layers.Dense(1)(outputs))
    model.compile("sgd", "mse", jit_compile=JIT)
    assert np.isfinite(model.fit(x, x[..., :1], verbose=0).history["loss"]).all()


@each_layer
def test_the_seed_decides_the_draws(case, x):
    first, again, other = (case.draws(case.make(seed=seed), x, 12) for seed in (1, np.int64(1), 2))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert not np.array_equal(first[1:], other[:-1])
    assert not np.array_equal(case.draws(case.make(), x, 12), case.draws(case.make(), x, 12))


def checksums():
    x = np.random.default_rng(0).random((16, *SHAPE), "float32")
    weights = np.random.default_rng(1).random((2, *x.shape))
    return [float((case.draws(case.make(seed=7), x, 2) * weights).mean()) for case in CASES]


def test_a_new_process_gives_the_same_draws():
    code = "import sys; sys.path.append('tests'); import test_contract as t; print(t.checksums())"
    assert_close(np.array(json.loads(run_python(code))), checksums(), 1e-6)


@each_layer
def test_bad_arguments_are_named(case):
    for name, values in {**case.bad, "seed": [1.5, "1"]}.items():
        for value in values:
            with pytest.raises(ValueError, match=f"`{name}`.*Received: .*{name}="):
                case.make(**{name: value})
