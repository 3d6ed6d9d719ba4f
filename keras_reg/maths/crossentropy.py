"""Label-smoothed crossentropy at each position."""

import functools
import math
import operator

from keras_reg import backend
from keras_reg.backend import Tensor, ops
from keras_reg.maths.calibration import SUM_TOLERANCE
from keras_reg.maths.tensors import class_ids


@backend.compiled
def smoothed(
    targets: Tensor,
    scores: Tensor,
    weights: Tensor | None,
    *,
    smoothing: float,
    floor: float | None,
    ignore: int | None,
) -> Tensor:
    """−Σ q·log p, with q = (1 − smoothing)·target + smoothing/K, times the class weight.

    `targets` are rows, or class ids if they lack the last axis, that of the classes.
    `scores` are logits if `floor` is `None`, and else probabilities, which it bounds below.
    """
    are_rows = len(targets.shape) == len(scores.shape)
    # log p is `values` less each of `offsets`, which keeps its precision at large logits.
    offsets = []
    if floor is not None:
        values = ops.log(ops.clip(scores / ops.sum(scores, axis=-1, keepdims=True), floor, 1.0))
    elif are_rows or not backend.FUSES:
        values = ops.log_softmax(scores, axis=-1)
    else:
        # XLA then stores nothing as large as the logits, but for their gradient.
        values, top = scores, ops.stop_gradient(ops.max(scores, -1))
        offsets = [top, ops.log(ops.sum(ops.exp(scores - top[..., None]), -1))]

    def log_p(value: Tensor) -> Tensor:
        return functools.reduce(operator.sub, offsets, value)

    classes = ops.shape(scores)[-1]
    count = ops.cast(classes, scores.dtype) if ops.is_tensor(classes) else classes
    # Skipped at 0, where a logit of -inf for a masked class would make it NaN. It is a sum,
    # since eager PyTorch would store the gradient of a mean.
    uniform = smoothing * log_p(ops.sum(values, -1) / count) if smoothing else 0.0
    if are_rows:
        # Several labels at once, or quantities, would train on without a sign of it.
        valid = (ops.min(targets, -1) > -0.001) & (ops.sum(targets, -1) < 1 + SUM_TOLERANCE)
        targets = targets if weights is None else targets * weights
        picked = ops.sum(ops.where(targets == 0, 0.0, values) * targets, axis=-1)
        loss = (smoothing - 1.0) * picked - uniform * ops.sum(targets, axis=-1)
        return ops.where(valid, loss, math.nan)

    ids, valid = class_ids(targets, classes)
    picked = log_p(ops.pick(values, ids))
    # Compiled code cannot raise, and any number would hide the bad label.
    loss = ops.where(valid, (smoothing - 1.0) * picked - uniform, math.nan)
    if weights is not None:
        loss = loss * ops.take(weights, ids, axis=0)
    return loss if ignore is None else ops.where(targets == ignore, 0.0, loss)


def smoothed_binary(
    targets: Tensor, scores: Tensor, *, smoothing: float, floor: float | None, axis: int
) -> Tensor:
    """The mean of −q·log p − (1 − q)·log(1 − p), with q = (1 − smoothing)·target + smoothing/2."""
    q = targets * (1.0 - smoothing) + smoothing / 2
    if floor is None:
        loss = ops.logistic_loss(scores, q)
    else:
        p = ops.clip(scores, floor, 1.0 - floor)
        loss = (q - 1.0) * ops.log(1.0 - p) - q * ops.log(p)
    # Compiled code cannot raise, and labels of −1 and 1 would train on without a sign of it.
    valid = (ops.min(targets, axis) > -0.001) & (ops.max(targets, axis) < 1.001)
    return ops.where(valid, ops.mean(loss, axis), math.nan)
