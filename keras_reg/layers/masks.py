"""Finds the targets that lie on an image, and moves them with it."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_reg.backend import Tensor, ops
from keras_reg.layers.batches import MASKS
from keras_reg.maths.tensors import dtype_of

#: Moves channels-last masks as a layer moved its images, given the value to fill with.
Move: TypeAlias = Callable[[Tensor, float], Tensor]
Path: TypeAlias = tuple[Any, ...]
Shape: TypeAlias = Sequence[int | None]

_COORDINATES = re.compile("box|keypoint|landmark", re.IGNORECASE)
# A map smaller than this could as well be a few boxes or points.
_LEAST_SIDE = 6


def _covers(sides: Shape, size: Shape) -> bool:
    """Whether `sides` is `size`, at a resolution that is a whole factor higher or lower."""
    (h, w), (height, width) = sides, size
    if not (h and w and height and width):
        return all(not (a and b) or a == b for a, b in zip(sides, size, strict=True))
    if h >= height:
        return h % height == 0 and w * height == h * width
    stride = round(height / h)
    near = abs(h * stride - height) < stride and abs(w * stride - width) < stride
    return near and min(h, w) >= _LEAST_SIDE


def _sizes(images: Tensor, first: bool) -> tuple[Shape, int | None]:
    shape = tuple(images.shape)
    return (shape[2:], shape[1]) if first else (shape[1:3], shape[3])


def _holds_coordinates(path: Path) -> bool:
    return any(_COORDINATES.search(str(key)) for key in path)


def may_lie_on(path: Path, target: Tensor, images: Tensor, first: bool) -> bool:
    """Whether a target could depend on where pixels are. `first` says that channels come first."""
    if target is None:
        return False
    (height, width), channels = _sizes(images, first)
    shape, pixels = tuple(target.shape)[1:], (height or 0) * (width or 0)
    flattened = pixels > 1 and shape[:1] in ((pixels,), (pixels * (channels or 1),))
    return flattened or sum(n != 1 for n in shape) > 1 or MASKS in path or _holds_coordinates(path)


def find(
    mover: str, path: Path, target: Tensor, images: Tensor, first: bool, dense: bool | None
) -> int | None:
    """The axis of the height in a target that lies on the images, else `None`.

    It raises where a wrong guess would train on wrong labels.
    """
    shape, (size, _) = tuple(target.shape), _sizes(images, first)
    dense = True if MASKS in path else dense
    if dense is False or not may_lie_on(path, target, images, first):
        return None
    if _holds_coordinates(path):
        raise ValueError(
            f"{mover} moves pixels and masks, but the coordinates in the target {path[-1]!r} "
            "would stay in place. Pass `dense_targets=False` if they do not depend on position."
        )
    starts = {3: [1], 4: [2, 1] if first else [1, 2]}.get(len(shape), [])
    for start in starts:
        if _covers(shape[start : start + 2], size):
            return start
    if dense and starts:
        return starts[0]
    raise ValueError(
        f"{mover} moves the pixels of {size[0]}×{size[1]} images, but a target of shape {shape} "
        "would stay in place. Give a mask the images' height and width. Pass `dense_targets=True` "
        "if it covers them at another resolution, or `dense_targets=False` if it describes the "
        "whole image."
    )


def holds(dtype: str, value: float) -> bool:
    """Whether a dtype can represent a fill value."""
    if "float" in dtype:
        return True
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return value == int(value) and low <= value <= high


def move(mask: Tensor, start: int, how: Move, fill: float) -> Tensor:
    """Moves a mask in any layout. Its dtype widens only if it cannot hold `fill`."""
    if not holds(dtype_of(mask), fill):
        mask = ops.cast(mask, "int32" if holds("int32", fill) else "float32")
    if len(mask.shape) == 3:
        return how(mask[..., None], fill)[..., 0]
    if start == 1:
        return how(mask, fill)
    return ops.transpose(how(ops.transpose(mask, (0, 2, 3, 1)), fill), (0, 3, 1, 2))


def each(function: Callable[[Path, Tensor], Any], nest: Any) -> Any:
    """Maps `function(path, tensor)` over a nest, in which `None` stays."""
    leaves = keras.tree.flatten_with_path(nest)
    return keras.tree.pack_sequence_as(
        nest, [v if v is None else function(p, v) for p, v in leaves]
    )
