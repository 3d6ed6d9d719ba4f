"""Augmentation and mixing of a batch of images: called, inside `fit`, and through `augmented`."""

import functools
import time

import keras
import numpy as np
import timm.data
import torch

import keras_reg as kr
from benchmarks import peers
from benchmarks.backends import BACKEND, traced, wait
from benchmarks.timing import Seconds, fitting, label

L, stock, tensor = kr.layers, keras.layers, keras.ops.convert_to_tensor
SIZES = [(256, 32, 32, 3), (64, 224, 224, 3), (100, 28, 28, 1), (7, 97, 131, 3), (1, 384, 384, 3)]
STEPS = 8
DEIT = {"magnitude": 0.9, "magnitude_stddev": 0.05, "prob": 0.5, "operations": "timm"}

POLICIES = {
    "RandAugment": L.RandAugment,
    "rand-m9-mstd0.5-inc1": lambda: L.RandAugment(**DEIT, interpolation="bilinear"),
    "TrivialAugment": L.TrivialAugment,
    "AutoAugment-imagenet": lambda: L.AutoAugment("imagenet"),
    "AutoAugment-cifar10": lambda: L.AutoAugment("cifar10"),
    "AutoAugment-svhn": lambda: L.AutoAugment("svhn"),
    "AugMix": L.AugMix,
}
OPERATIONS = {
    "RandomCrop": lambda: L.RandomCrop(padding=4),
    "RandomFlip": lambda: L.RandomFlip("horizontal"),
    "RandomResizedCrop": L.RandomResizedCrop,
    "RandomRotation": lambda: L.RandomRotation(0.1, "constant"),
    "ColorJitter": lambda: L.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "RandomErasing": L.RandomErasing,
    "RandomApply": lambda: L.RandomApply(L.ColorJitter()),
    "RandomChoice": lambda: L.RandomChoice([L.ColorJitter(), L.RandomErasing()]),
}
#: Name -> timm's two alphas.
MIXING = {"MixUp": (0.2, 0.0), "CutMix": (0.0, 1.0), "MixUpCutMix": (0.8, 1.0)}


def stock_layer(feature, height, width, channels):
    """Keras's layer for the same job, if it has one. Its RandomCrop cuts all images alike."""
    shifts = (4 / height, 4 / width, "constant", "nearest")
    table = {
        "RandAugment": lambda: stock.RandAugment(num_ops=2, factor=0.3),
        "RandomCrop": lambda: stock.RandomTranslation(*shifts),
        "RandomFlip": lambda: stock.RandomFlip("horizontal"),
        "RandomRotation": lambda: stock.RandomRotation(0.1, "constant"),
        "RandomErasing": lambda: stock.RandomErasing((0.5, 0.5), fill_value=0),
        "MixUp": stock.MixUp,
        "CutMix": stock.CutMix,
    }
    if channels == 3:
        table["ColorJitter"] = lambda: stock.RandomColorJitter((0, 255), 0.4, 0.4, 0.4, 0.1)
        table["AugMix"] = stock.AugMix
    return table.get(feature, lambda: None)()


def calling(layer, name, data):
    """A layer called directly, and in a function that is compiled as `fit` would."""
    fresh = data.copy if isinstance(data, dict) else lambda: data  # Keras's layers write to a dict.
    found = {name: lambda: wait(layer(fresh(), training=True))}
    if BACKEND != "torch":
        compiled = functools.cache(lambda: traced(layer))
        found[f"{name}, compiled"] = lambda: wait(compiled()(fresh()))
    return found


def in_pipelines(images, ids, make, argument):
    """`fit` of a model that only averages, with and without the layer; and `augmented`."""
    x, y = np.concatenate([images] * STEPS), np.tile(ids, STEPS)

    def step(wrap):
        pooled = [keras.Input(x.shape[1:], dtype=x.dtype), stock.Rescaling(1 / 255)]
        model = wrap(keras.Sequential([*pooled, stock.GlobalAveragePooling2D(), stock.Dense(10)]))
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return fitting(model, STEPS, x, y, len(images))

    batches = functools.cache(lambda: kr.data.augmented((x, y), make(), len(images)))

    def epoch():
        stream, start = batches(), time.perf_counter()
        for batch in stream:
            wait(batch)
        return Seconds((time.perf_counter() - start) / STEPS)

    return {
        "keras_reg, augmented": epoch,
        "keras_reg, in fit": step(lambda model: kr.regularize(model, **{argument: make()})),
        "floor: that fit without it": step(lambda model: model),
        "floor: a copy": images.copy,
    }


def augmenting(feature, make, size):
    images = peers.photos(*size)
    found = calling(make(), "keras_reg", tensor(images))
    found |= in_pipelines(images, np.arange(size[0]) % 10, make, "augment")
    others = peers.one_process(feature, images)
    found |= others
    for name in others.keys() - {"kornia"} if size[0] > 1 else ():
        found[f"{name}, all cores"] = peers.spread(feature, size, name)
    layer = stock_layer(feature, *size[1:])
    if layer is not None:
        layer.build(size)
        found |= calling(layer, "stock Keras", tensor(images, "float32"))
    return found


def mixing(feature, size):
    """All get floats, since timm and Keras need them. Ours also gets `uint8`."""
    pixels, ids = peers.photos(*size), np.arange(size[0]) % 10
    images, make = pixels / np.float32(255), functools.partial(getattr(L, feature), num_classes=10)
    found = calling(make(), "keras_reg", {"images": tensor(images), "labels": tensor(ids)})
    layer, raw = make(), (tensor(pixels), tensor(ids))
    found["keras_reg, uint8"] = lambda: wait(layer(raw))
    found |= in_pipelines(images, ids, make, "mix")
    if size[0] % 2 == 0:  # timm refuses other batches.
        mix = timm.data.Mixup(*MIXING[feature], mode="elem", num_classes=10)
        planes = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
        found["timm, each sample"] = lambda: mix(planes, torch.from_numpy(ids))
    theirs = stock_layer(feature, *size[1:])
    if theirs is not None:
        data = {"images": tensor(images), "labels": tensor(np.eye(10, dtype="float32")[ids])}
        theirs(dict(data))
        found |= calling(theirs, "stock Keras", data)
    return found


def tenfold(make):
    sizes = {
        "32x64x64x3": (32, 64, 64, 3),
        "ten times the batch": (320, 64, 64, 3),
        "ten times the pixels": (32, 160, 256, 3),
    }

    def contender(size):
        layer, data = make(), (tensor(peers.photos(*size)), tensor(np.arange(size[0]) % 10))
        return lambda: wait(layer(data))

    return {name: contender(size) for name, size in sizes.items()}


def cases():
    for size in SIZES:
        for suite, table in (("policies", POLICIES), ("images", OPERATIONS)):
            for feature, make in table.items():
                build = functools.partial(augmenting, feature, make, size)
                yield f"{suite}/{feature}/{label(size)}", build
        for feature in MIXING:
            yield f"mixing/{feature}/{label(size)}", functools.partial(mixing, feature, size)
    mixes = {name: functools.partial(getattr(L, name), num_classes=10) for name in MIXING}
    for feature, make in (POLICIES | OPERATIONS | mixes).items():
        yield f"tenfold/{feature}", functools.partial(tenfold, make)
