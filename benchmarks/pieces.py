"""Noise layers, losses, penalties and the calibration error, beside their peers."""

import functools

import keras
import numpy as np
import timm.layers
import torch
import torchmetrics

import keras_reg as kr
from benchmarks.backends import GPU, wait, with_gradient
from benchmarks.images import SIZES, calling
from benchmarks.timing import label

L, stock, tensor = kr.layers, keras.layers, keras.ops.convert_to_tensor

#: Name -> our layer, and Keras's or timm's.
NOISE = {
    "GaussianNoise": lambda: (L.GaussianNoise(0.1), stock.GaussianNoise(0.1)),
    "GaussianDropout": lambda: (L.GaussianDropout(0.1), stock.GaussianDropout(0.1)),
    "DropPath": lambda: (L.DropPath(0.1), stock.Dropout(0.1, (None, 1, 1, 1))),
    "DropBlock": lambda: (L.DropBlock(0.1, 7), timm.layers.DropBlock2d(0.1, 7)),
}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def in_torch(array):
    return torch.from_numpy(array).to("cuda" if GPU else "cpu")


def done(result):
    """Returns when PyTorch has computed `result`."""
    if GPU:
        torch.cuda.synchronize()


def noise(feature, size):
    (ours, theirs), x = NOISE[feature](), normal(*size)
    found = calling(ours, "keras_reg", tensor(x))
    if isinstance(theirs, keras.Layer):
        theirs.build(size)
        found |= calling(theirs, "stock Keras", tensor(x))
    else:
        planes = in_torch(x).permute(0, 3, 1, 2).contiguous()
        found["timm"] = lambda: done(theirs(planes))
    return found | {"floor: a copy": x.copy}


def differentiated(functions, x, *more):
    x, functions = tensor(x), {name: with_gradient(f) for name, f in functions.items()}
    return {name: lambda f=f: wait(f(x, *more)) for name, f in functions.items()}


def crossentropy(batch, classes):
    logits, ids = normal(batch, classes), np.arange(batch) * 7919 % classes
    ours, y = kr.losses.SmoothedCrossentropy(from_logits=True), tensor(ids)
    theirs = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    functions = {
        "keras_reg": lambda z, y: ours(y, z),
        "stock Keras": lambda z, y: theirs(keras.ops.one_hot(y, classes), z),
    }
    z, target = in_torch(logits).requires_grad_(), in_torch(ids)
    native = functools.partial(torch.nn.functional.cross_entropy, label_smoothing=0.1)
    return differentiated(functions, logits, y) | {
        "PyTorch": lambda: done(torch.autograd.grad(native(z, target), z)),
        "floor: a copy": logits.copy,
    }


def binary_crossentropy(batch, labels):
    logits = normal(batch, labels)
    ours, y = kr.losses.SmoothedBinaryCrossentropy(from_logits=True), tensor(logits > 1, "float32")
    theirs = keras.losses.BinaryCrossentropy(from_logits=True, label_smoothing=0.1)
    functions = {"keras_reg": lambda z, y: ours(y, z), "stock Keras": lambda z, y: theirs(y, z)}
    return differentiated(functions, logits, y)


def penalty(name, *shape):
    functions = {
        "keras_reg": getattr(kr.regularizers, name)(0.01),
        "stock Keras": getattr(keras.regularizers, name)(0.01),
    }
    return differentiated(functions, normal(*shape))


def calibration_error(batch, classes):
    logits, ids = normal(batch, classes), np.arange(batch) % classes
    ours, data = kr.metrics.ExpectedCalibrationError(), (tensor(ids), tensor(logits))
    theirs = torchmetrics.functional.classification.multiclass_calibration_error
    given = (in_torch(logits), in_torch(ids), classes)
    return {"keras_reg": lambda: wait(ours(*data)), "torchmetrics": lambda: done(theirs(*given))}


def cases():
    for size in SIZES:
        for feature in NOISE:
            yield f"noise/{feature}/{label(size)}", functools.partial(noise, feature, size)
    for size in ((256, 10), (256, 32_000), (7, 32_000), (1, 10)):
        for build in (crossentropy, binary_crossentropy, calibration_error):
            yield f"scores/{build.__name__}/{label(size)}", functools.partial(build, *size)
    for size in ((100, 64), (1024, 1024)):
        for name in ("L1", "L2"):
            yield f"penalties/{name}/{label(size)}", functools.partial(penalty, name, *size)
