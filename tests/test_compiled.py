"""Every layer and method in one step: it compiles whole, once, and leaves the host alone."""

import functools
import os
import traceback
import warnings

import keras
import numpy as np
import pytest
from helpers import BACKEND, ROOT, assert_close, run_python, slow_except_on
from test_contract import CASES, SHAPE

import keras_reg as kr
from keras_reg.backend import on_gpu

L, R, C = kr.layers, kr.regularizers, kr.constraints
on_torch = pytest.mark.skipif(BACKEND != "torch", reason="XLA compiles the whole step")
under_xla = pytest.mark.skipif(BACKEND == "torch", reason="PyTorch has no XLA")


def everything(jit_compile, cases=CASES):
    keras.utils.set_random_seed(0)
    inputs, dense = keras.Input(SHAPE), keras.layers.Dense(3)
    ramp = keras.optimizers.schedules.PolynomialDecay(0.01, 8, 0.1)
    # After a trainable layer, so that a gradient passes through each.
    h = keras.layers.Dense(3, "sigmoid")(inputs)
    h = keras.layers.Average()([h, *(case.apply(case.make(), h) for case in cases)])
    h = keras.layers.Dense(3, name="whole")(h)
    h = keras.layers.Add(name="sum")([h, dense(h)])
    model = kr.regularize(
        keras.Model(inputs, keras.layers.Dense(3)(keras.layers.Flatten()(h))),
        augment=[L.RandomCrop(padding=1), L.RandAugment(num_ops=1, value_range=(0, 1))],
        mix=L.MixUpCutMix(),
        stochastic_depth={("sum", "whole"): 0.5},
        dropout=0.1,
        label_noise=0.2,
        penalties={dense: [R.L1(ramp), R.ActivityL1(1e-3), C.L2Ball(1), C.L1Ball(1), C.TopK(5)]},
    )
    loss = kr.losses.SmoothedCrossentropy(from_logits=True, class_weight=[1, 2, 3])
    metrics = ["accuracy", kr.metrics.ExpectedCalibrationError(from_logits=True)]
    model.compile(kr.optimizers.AdamW(), loss, metrics=metrics, jit_compile=jit_compile)
    assert model.jit_compile == jit_compile
    return model


def fit(model, epochs=2):
    rng = np.random.default_rng(0)
    x, y = rng.random((16, *SHAPE), "float32"), rng.integers(0, 3, 16)
    return model.fit(x, y, 8, epochs, shuffle=False, verbose=0).history["loss"]


@slow_except_on("tensorflow", "jax")
def test_compiled_training_equals_uncompiled_training():
    losses = fit(everything(True, CASES[:4]), 4)
    assert np.abs(np.diff(losses)).min() > 0.01
    assert_close(np.array(losses), fit(everything(False, CASES[:4]), 4), 2e-3)


def compilations(folder):
    """How many programs XLA compiled at first, and then in further steps."""
    model = everything(True)
    fit(model)
    first = len(os.listdir(folder))
    fit(model)
    return first, len(os.listdir(folder)) - first


@under_xla
def test_xla_compiles_the_whole_step_once_and_it_calls_no_host(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"{os.environ['XLA_FLAGS']} --xla_dump_to={tmp_path}")
    code = "import sys; sys.path.append('tests'); import test_compiled as t; "
    code += f"print(*t.compilations({str(tmp_path)!r}))"
    first, later = map(int, run_python(code).split())
    assert first > 0 and later == 0
    programs = "".join(file.read_text() for file in tmp_path.glob("*before_optimizations.txt"))
    assert "ROOT" in programs
    assert not any(word in programs for word in ("callback", " outfeed(", " send("))


@on_torch
def test_torch_compiles_once_and_its_graph_breaks_only_where_keras_takes_gradients(monkeypatch):
    import torch
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    model = everything(True)
    # Keras itself would compile again after the first step, which fills its lists of losses.
    with torch.compiler.set_stance("force_eager"):
        losses = fit(model, 1)
    with torch._dynamo.config.patch(error_on_recompile=True):  # noqa: SLF001
        losses += fit(model, 3)
    reasons = list(counters["graph_break"])
    assert reasons and all("autograd.grad" in reason for reason in reasons), reasons
    assert_close(np.array(losses), fit(everything(False), 4), 2e-3)


def caller():
    """The innermost frame that is in neither PyTorch nor `keras.ops`, if it is in our source."""
    inner = ("/torch/", "/keras/src/ops/", "/warnings.py", __file__)
    frames = (f for f in traceback.extract_stack()[::-1] if not any(p in f.filename for p in inner))
    frame = next(frames)
    return [f"{frame.filename}:{frame.lineno}"] * frame.filename.startswith(f"{ROOT}/keras_reg/")


@on_torch
def test_an_eager_step_of_torch_never_waits_for_a_gpu():
    import torch

    reads = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
    reads |= {"bincount", "nonzero", "repeat_interleave", "masked_select", "unique"}
    waits = []

    class AsOnGpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function == torch.Tensor.is_cpu.__get__:
                return False
            uploads = function in (torch.as_tensor, torch.tensor) and not torch.is_tensor(args[0])
            if uploads or function.__name__ in reads:
                waits.extend(caller())
            return function(*args, **(kwargs or {}))

    model, real = everything(False), on_gpu()
    with AsOnGpu(), warnings.catch_warnings():
        fit(model, 1)
        assert waits  # The first step uploads its constants.
        waits.clear()
        if real:
            warnings.filterwarnings("always", ".*synchronizing")
            warnings.showwarning = lambda text, *_: (
                "synchronizing" in str(text) and waits.extend(caller())
            )
            torch.cuda.set_sync_debug_mode("warn")
        losses = fit(model)
        if real:
            torch.cuda.set_sync_debug_mode("default")
    assert not waits
    assert_close(np.array(losses), fit(everything(False), 3)[1:], 2e-3)
