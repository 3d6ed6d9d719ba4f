"""The `augment` argument: which layers it may hold, and how they meet a batch."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import keras

from keras_reg import backend, checks, inspection
from keras_reg.backend import Tensor, ops
from keras_reg.layers.images import ImageLayer
from keras_reg.layers.mixing import MixingLayer, is_blendable
from keras_reg.maths.tensors import is_float

#: The input that a layer acts on: a key or position in the data, or `None` for the only image.
InputKey: TypeAlias = str | int | None

_MIXERS = (MixingLayer, keras.layers.MixUp, keras.layers.CutMix)
_STOCK_WARPS = (
    keras.layers.RandomPerspective,
    keras.layers.RandomRotation,
    keras.layers.RandomShear,
    keras.layers.RandomTranslation,
    keras.layers.RandomZoom,
)
_STOCK_MOVERS = (
    *_STOCK_WARPS,
    keras.layers.AugMix,
    keras.layers.CenterCrop,
    keras.layers.RandAugment,
    keras.layers.RandomCrop,
    keras.layers.RandomElasticTransform,
    keras.layers.RandomFlip,
)


def parse(augment: Any) -> list[tuple[InputKey, keras.Layer]]:
    """Checks `augment`, and lists its layers in order, each with the key of its input."""
    keyed = augment.items() if isinstance(augment, Mapping) else [(None, augment)]
    return [(key, layer) for key, steps in keyed for layer in _flatten(steps)]


def _flatten(steps: Any) -> list[keras.Layer]:
    if steps is None:
        return []
    # A Sequential would cast uint8 images to float, so its layers are called directly.
    if isinstance(steps, keras.Sequential | keras.layers.Pipeline):
        steps = steps.layers
    if isinstance(steps, list | tuple):
        return [layer for step in steps for layer in _flatten(step)]
    if not isinstance(steps, keras.Layer):
        raise checks.invalid("augment", "a Keras layer instance, or a list or dict of them", steps)
    for layer in inspection.walk(steps):
        if isinstance(layer, _MIXERS):
            raise ValueError(
                "`augment` changes inputs alone, so it would leave the labels unmixed. Pass "
                f"keras_reg's MixUp, CutMix or MixUpCutMix as `mix`. Received: augment={layer!r}."
            )
        if backend.STOCK_WARPS_COMPILE and isinstance(layer, _STOCK_WARPS):
            layer.supports_jit = True
    return [steps]


def locate(key: InputKey, x: Any) -> int:
    """The position, among the leaves of `x`, of the input that `key` names."""
    leaves = keras.tree.flatten_with_path(x)
    if key is not None:
        found = [i for i, (path, _) in enumerate(leaves) if path == (key,)]
    else:
        found = [i for i, (_, v) in enumerate(leaves) if len(leaves) == 1 or _rank(v) == 4]
    if len(found) != 1:
        inputs = {path[0] if path else None: tuple(v.shape) for path, v in leaves if v is not None}
        problem = "must name its input" if key is None else f"names no input with {key!r}"
        raise ValueError(
            f"`augment` {problem}. Pass `augment={{key: layers}}`, with a key or position of the "
            f"data. Received: inputs {inputs}."
        )
    return found[0]


def _rank(x: Tensor) -> int:
    return 0 if x is None else len(x.shape)


def apply(steps: Sequence[tuple[InputKey, keras.Layer]], x: Any, y: Any) -> Any:
    """Runs each layer on its input, in training mode."""
    leaves = keras.tree.flatten(x)
    for key, layer in steps:
        index = locate(key, x)
        leaves[index] = _run(layer, leaves[index], y)
    return keras.tree.pack_sequence_as(x, leaves)


def _run(layer: keras.Layer, x: Tensor, y: Any) -> Tensor:
    if _rank(x) == 3 and (isinstance(layer, ImageLayer) or hasattr(layer, "transform_images")):
        # It could take these for one image, and move samples away from their targets.
        axis = 1 if layer.data_format == "channels_first" else -1
        return ops.squeeze(_run(layer, ops.expand_dims(x, axis), y), axis)
    if _rank(x) == 4 and any(_rank(target) > 1 for target in keras.tree.flatten(y)):
        _refuse_spatial_targets(layer, x, y)
    if inspection.has_stock_call(layer) and is_blendable(x) and not is_float(x):
        # Some of Keras's layers compute in the dtype that they get, and uint8 wraps around.
        x = ops.cast(x, "float32")
    return layer(x, training=True)


def _is_spatial(
    target: Tensor, height: int | None, width: int | None, channels_first: bool
) -> bool:
    """Whether a target has the image's proportions at any resolution, or is a flattened mask."""
    if _rank(target) < 2 or (_rank(target) == 2 and is_float(target)):
        return False
    if height and width and target.shape[1] == height * width > 1:
        return True
    if _rank(target) == 2:
        return False
    h, w = target.shape[-2:] if channels_first else target.shape[1:3]
    if not (height and width and h and w):
        return True
    return bool(min(h, w) > 1 and abs(h * width - w * height) < max(height, width))


def _refuse_spatial_targets(step: keras.Layer, images: Tensor, y: Any) -> None:
    for layer in inspection.walk(step):
        if not isinstance(layer, (ImageLayer, *_STOCK_MOVERS)):
            continue
        first = layer.data_format == "channels_first"
        height, width = images.shape[2:4] if first else images.shape[1:3]
        for target in keras.tree.flatten(y):
            if _is_spatial(target, height, width, first):
                raise ValueError(
                    f"`augment` holds {type(layer).__name__}, which moves pixels, but a target of "
                    f"shape {tuple(target.shape)} would stay in place. Move images and masks "
                    "together in the input pipeline."
                )
