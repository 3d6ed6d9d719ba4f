"""Runs any layer as a step of augmentation: ours, Keras's or the user's."""

import functools
from typing import Any

import keras

from keras_reg import backend, checks, inspection
from keras_reg.backend import Tensor
from keras_reg.layers.base import RandomLayer
from keras_reg.layers.images import ImageLayer, Result
from keras_reg.layers.mixing import MixingLayer, is_blendable
from keras_reg.maths.tensors import is_float

_STOCK_MIXERS = ("CutMix", "MixUp", "Mosaic")
_STOCK_WARPS = (
    *("RandomPerspective", "RandomRotation", "RandomShear"),
    *("RandomTranslation", "RandomZoom"),
)
_STOCK_MOVERS = (
    *_STOCK_WARPS,
    *("AugMix", "CenterCrop", "Cropping2D", "Permute", "RandAugment", "RandomCrop"),
    *("RandomElasticTransform", "RandomFlip", "ZeroPadding2D"),
)


def _is_stock(layer: keras.Layer, names: tuple[str, ...]) -> bool:
    return any(c.__name__ in names and c.__module__.startswith("keras.") for c in type(layer).mro())


def flatten(name: str, steps: Any, advice: str) -> list[keras.Layer]:
    """The layers in an argument that changes inputs alone. `advice` says where mixing belongs."""
    if steps is None:
        return []
    # A Sequential would cast uint8 images to float, so its layers are called directly.
    if isinstance(steps, keras.Sequential | keras.layers.Pipeline):
        steps = steps.layers
    if isinstance(steps, list | tuple):
        return [layer for step in steps for layer in flatten(name, step, advice)]
    if not isinstance(steps, keras.Layer):
        raise checks.invalid(name, "a Keras layer instance, or a list of them", steps)
    for layer in inspection.walk(steps):
        if isinstance(layer, MixingLayer) or _is_stock(layer, _STOCK_MIXERS):
            raise ValueError(
                f"Here `{name}` changes inputs alone, so it would leave the labels unmixed. "
                f"{advice} Received: {name}={layer!r}."
            )
        if backend.STOCK_WARPS_COMPILE and _is_stock(layer, _STOCK_WARPS):
            layer.supports_jit = True
    return [steps]


def may_move(layer: keras.Layer) -> bool:
    """Whether a layer may move pixels. A user's layer may, unless `moves_pixels` says not."""
    if hasattr(layer, "moves_pixels"):
        return bool(layer.moves_pixels)
    if not (isinstance(layer, RandomLayer) or inspection.has_stock_call(layer)):
        return True
    reframes = any(getattr(layer, f"{way}_to_aspect_ratio", False) for way in ("crop", "pad"))
    return (
        reframes
        or _is_stock(layer, _STOCK_MOVERS)
        or any(map(may_move, inspection.children(layer)))
    )


def refuse_masks(layer: keras.Layer, masks: Tensor, fill: float = 0.0) -> Tensor:
    """The `Move` of a layer that may move pixels and is not one of our image layers."""
    way_out = "" if inspection.has_stock_call(layer) else ", or set its `moves_pixels = False`"
    raise ValueError(
        f"{type(layer).__name__} may move pixels, but a target of shape {tuple(masks.shape)} would "
        f"stay in place. Use keras_reg's image layers, which move masks along{way_out}."
    )


def call(layer: keras.Layer, x: Tensor) -> Tensor:
    """Calls a layer in training mode."""
    if inspection.has_stock_call(layer) and is_blendable(x) and not is_float(x):
        # Some of Keras's layers compute in the dtype that they get, and uint8 wraps around.
        x = keras.ops.cast(x, "float32")
    return layer(x, training=True)


def augment(layer: keras.Layer, images: Tensor) -> Result:
    """`ImageLayer.augment` for any layer."""
    if isinstance(layer, ImageLayer):
        return layer.augment(images)
    return call(layer, images), functools.partial(refuse_masks, layer) if may_move(layer) else None
