"""Label-smoothed crossentropy at each position."""

import math

from keras_reg.backend import Tensor, ops
from keras_reg.maths.tensors import class_ids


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
    if floor is None:
        log_p = ops.log_softmax(scores, axis=-1)
    else:
        log_p = ops.log(ops.clip(scores / ops.sum(scores, axis=-1, keepdims=True), floor, 1.0))
    # Skipped at 0, where a logit of -inf for a masked class would make it NaN.
    uniform = smoothing * ops.mean(log_p, -1) if smoothing else 0.0
    if len(targets.shape) == len(scores.shape):
        targets = targets if weights is None else targets * weights
        picked = ops.sum(ops.where(targets == 0, 0.0, log_p) * targets, axis=-1)
        return (smoothing - 1.0) * picked - uniform * ops.sum(targets, axis=-1)

    ids, valid = class_ids(targets, ops.shape(scores)[-1])
    picked = ops.take_along_axis(log_p, ids[..., None], axis=-1)[..., 0]
    # Compiled code cannot raise, and any number would hide the bad label.
    loss = ops.where(valid, (smoothing - 1.0) * picked - uniform, math.nan)
    if weights is not None:
        loss = loss * ops.take(weights, ids, axis=0)
    return loss if ignore is None else ops.where(targets == ignore, 0.0, loss)


def smoothed_binary(
    targets: Tensor, scores: Tensor, *, smoothing: float, floor: float | None
) -> Tensor:
    """−q·log p − (1 − q)·log(1 − p), with q = (1 − smoothing)·target + smoothing/2."""
    q = targets * (1.0 - smoothing) + smoothing / 2
    if floor is None:
        loss = ops.softplus(scores) - q * scores
    else:
        p = ops.clip(scores, floor, 1.0 - floor)
        loss = (q - 1.0) * ops.log(1.0 - p) - q * ops.log(p)
    # Compiled code cannot raise, and labels of −1 and 1 would train on without a sign of it.
    return ops.where(ops.abs(targets - 0.5) < 0.501, loss, math.nan)
