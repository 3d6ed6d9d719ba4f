"""Draws for the noise layers and for label noise."""

import functools
import math
import operator

from keras_reg import backend
from keras_reg.backend import Tensor, ops
from keras_reg.maths import norms, random
from keras_reg.maths.tensors import as_float, class_ids, widen


@backend.compiled
def normal(key: Tensor, like: Tensor, *, stddev: Tensor, shared: tuple[int, ...] = ()) -> Tensor:
    """Draws from N(0, stddev²) in the shape and dtype of `like`, with size 1 on `shared` axes."""

    def draw(block: Tensor, rows: Tensor) -> Tensor:
        u = random.to_uniform(random.bits(key, ops.shape(block), rows[:1]))
        return ops.cast(random.to_normal(u) * stddev, like.dtype)

    if not len(like.shape):
        return draw(like[None], ops.zeros((1,), "int32"))[0]
    like = like[tuple(slice(1 if axis in shared else None) for axis in range(len(like.shape)))]
    return backend.in_blocks(draw, like, ops.arange(ops.shape(like)[0], dtype="int32"))


def spread(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The standard deviation over `axes`, which are kept. Its gradient is finite at zero."""
    x = widen(x)
    count = functools.reduce(operator.mul, (as_float(ops.shape(x)[axis]) for axis in axes))
    scale = ops.cast(count, x.dtype) if ops.is_tensor(count) else count
    return norms.lengths(x - ops.mean(x, axes, keepdims=True), axes) / scale**0.5


@backend.compiled
def block_gates(key: Tensor, like: Tensor, *, rate: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """0 inside random blocks of `sizes` and 1 / (1 − rate) elsewhere, in the shape of `like`.

    Blocks may start outside the borders. So every position is in reach of the
    same number of corners, and is dropped with chance `rate` exactly.
    """
    rows = ops.arange(ops.shape(like)[0], dtype="int32")
    return backend.in_blocks(functools.partial(_block_gates, key, rate, sizes), like, rows)


def _block_gates(
    key: Tensor, rate: Tensor, sizes: tuple[int, ...], like: Tensor, rows: Tensor
) -> Tensor:
    shape = [n + size - 1 for n, size in zip(ops.shape(like), sizes, strict=True)]
    corners = random.to_uniform(random.bits(key, shape, rows[:1]))
    kept = corners < (1.0 - rate) ** (1.0 / math.prod(sizes))
    for axis, size in enumerate(sizes):
        covered, lead = 1, [slice(None)] * axis
        while covered < size:
            step = min(covered, size - covered)
            kept = kept[(*lead, slice(step, None))] & kept[(*lead, slice(None, -step))]
            covered += step
    return ops.cast(ops.cast(kept, "float32") / (1.0 - rate), like.dtype)


def _shifts(key: Tensor, shape: Tensor, classes: Tensor, rate: Tensor) -> Tensor:
    """0 with chance 1 − rate, and else any of 1 … classes − 1."""
    u = random.uniform(key, (2, *shape))
    return ops.cast(u[0] < rate, "int32") * (1 + random.to_integer(u[1], classes - 1))


def flip_ids(key: Tensor, y: Tensor, classes: Tensor, rate: Tensor, ignore: int | None) -> Tensor:
    """Moves each id, with chance `rate`, to another class. Ignored and invalid ids stay."""
    ids, valid = class_ids(y, classes)
    if ignore is not None:
        valid = valid & (ids != ignore)
    moved = (ids + _shifts(key, ops.shape(y), classes, rate)) % classes
    if ignore is not None:
        valid = valid & (moved != ignore)
    return ops.where(valid, ops.cast(moved, y.dtype), y)


def flip_rows(key: Tensor, y: Tensor, rate: Tensor) -> Tensor:
    """`flip_ids` for one-hot or soft rows on the last axis, which are rotated."""
    *lead, classes = ops.shape(y)
    source = (
        ops.arange(classes, dtype="int32") + classes - _shifts(key, lead, classes, rate)[..., None]
    )
    return ops.take_along_axis(y, source % classes, axis=-1)


def flip_bits(key: Tensor, y: Tensor, rate: Tensor) -> Tensor:
    """Turns each y into 1 − y with chance `rate`."""
    y = widen(y)
    return ops.where(random.uniform(key, ops.shape(y)) < rate, 1.0 - y, y)
