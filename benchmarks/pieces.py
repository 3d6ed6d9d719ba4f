"""The other pieces, each called alone beside its peers."""

import keras
import numpy as np
import torch
from timm.data import Mixup

import keras_reg as kr
from benchmarks.timing import BACKEND, photos, race, report, traced, wait

L = kr.layers
tensor = keras.ops.convert_to_tensor


def layer_times(ours, stock, data, stock_data=None):
    """Both layers as a compiled training step runs them."""
    stock_data = data if stock_data is None else stock_data
    ours(data), stock(stock_data)
    ours, stock = traced(ours), traced(stock)
    return {"keras_reg": lambda: wait(ours(data)), "stock Keras": lambda: wait(stock(stock_data))}


def images(size):
    batch = size[0]
    pixels, ids = photos(*size), np.arange(batch) % 10
    x, floats, title = tensor(pixels), tensor(pixels / 255, "float32"), "×".join(map(str, size))
    for name, ours, stock, data in (
        ("RandomFlip", L.RandomFlip("horizontal"), keras.layers.RandomFlip("horizontal"), x),
        ("GaussianNoise", L.GaussianNoise(0.1), keras.layers.GaussianNoise(0.1), floats),
        ("DropPath", L.DropPath(0.1), keras.layers.Dropout(0.1, (None, 1, 1, 1)), floats),
    ):
        report(f"{name}, {title}", race(layer_times(ours, stock, data)))

    data = {"images": floats, "labels": tensor(np.eye(10, dtype="float32")[ids])}
    first, labels = (
        torch.from_numpy(pixels / np.float32(255)).permute(0, 3, 1, 2).contiguous(),
        torch.from_numpy(ids),
    )
    for name, alphas in (("MixUp", (0.2, 0.0)), ("CutMix", (0.0, 1.0))):
        times = layer_times(getattr(L, name)(), getattr(keras.layers, name)(), data, dict(data))
        timm = Mixup(*alphas, mode="elem", num_classes=10)
        times["timm, each sample, on the CPU"] = lambda timm=timm: timm(first, labels)
        report(f"{name}, {title}", race(times))


def gradient_of(loss, y):
    if BACKEND == "jax":
        import jax

        return jax.jit(jax.grad(lambda z: loss(y, z)))
    if BACKEND == "torch":
        return lambda z: torch.autograd.grad(loss(y, z.requires_grad_()), z)
    import tensorflow as tf

    return tf.function(lambda z: tf.gradients(loss(y, z), z))


def crossentropy(batch, classes):
    rng = np.random.default_rng(0)
    logits, ids = (
        tensor(rng.normal(size=(batch, classes)), "float32"),
        tensor(rng.integers(0, classes, batch)),
    )
    smoothed = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    ours = gradient_of(kr.losses.SmoothedCrossentropy(from_logits=True), ids)
    stock = gradient_of(lambda y, z: smoothed(keras.ops.one_hot(y, classes), z), ids)
    times = race(
        {"keras_reg": lambda: wait(ours(logits)), "stock Keras": lambda: wait(stock(logits))}
    )
    report(f"Smoothed crossentropy with its gradient, {batch}×{classes}", times)


def main():
    images((256, 32, 32, 3))
    images((64, 224, 224, 3))
    crossentropy(256, 10)
    crossentropy(256, 32_000)
