"""Random rectangles, drawn as torchvision's RandomResizedCrop and RandomErasing draw them."""

import math

from keras_reg.backend import Tensor, ops
from keras_reg.maths import random
from keras_reg.maths.geometry import Box, Size
from keras_reg.maths.tensors import as_float

Interval = tuple[float, float]
_TRIES = 10


def draw(
    key: Tensor, batch: Tensor, size: Size, area: Interval, ratio: Interval, margin: int = 0
) -> tuple[Box, Tensor]:
    """The first of ten boxes that fits with `margin` pixels to spare, and whether any did.

    Its share of the area is uniform, its width ÷ height is log-uniform, and it lies
    anywhere inside. Where none fits, the box is the largest central one within `ratio`.
    """
    h, w = map(as_float, size)
    u = random.uniform(key, (2 * _TRIES + 2, batch, 1, 1, 1))
    side = ops.sqrt(random.to_interval(u[:_TRIES], area) * (h * w))
    logs = (math.log(ratio[0]) / 2, math.log(ratio[1]) / 2)
    stretch = ops.exp(random.to_interval(u[_TRIES:-2], logs))
    height, width = ops.round(side / stretch), ops.round(side * stretch)
    fits = (height >= 1) & (height <= h - margin) & (width >= 1) & (width <= w - margin)
    first = random.first_true(fits)
    height, width = ops.sum(first * height, 0), ops.sum(first * width, 0)
    found, zero = height > 0, height * 0.0
    height = ops.where(found, height, ops.clip(ops.round(zero + w / ratio[0]), 1.0, h))
    width = ops.where(found, width, ops.clip(ops.round(zero + h * ratio[1]), 1.0, w))
    top, left = (
        ops.floor(ops.where(found, place * (room + 1.0), room / 2.0))
        for place, room in ((u[-2], h - height), (u[-1], w - width))
    )
    return Box(top, left, height, width), found
