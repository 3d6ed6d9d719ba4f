"""The sums behind the expected calibration error."""

import math

from keras_reg import backend
from keras_reg.backend import Tensor, ops
from keras_reg.maths.tensors import class_ids

#: How far from 1 a row of probabilities may sum, in bfloat16.
SUM_TOLERANCE = 0.02


def _top(targets: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The top probability if the scores are logits, and the target's share in the top class."""
    best = ops.argmax(scores, -1)
    as_logits = 1.0 / ops.sum(ops.exp(scores - ops.max(scores, -1)[..., None]), -1)
    if len(targets.shape) == len(scores.shape):
        valid = ops.abs(ops.sum(targets, -1) - 1.0) < SUM_TOLERANCE
        correct = ops.take_along_axis(targets, best[..., None], -1)[..., 0]
    else:
        ids, valid = class_ids(targets, ops.shape(scores)[-1])
        correct = ops.cast(ids == best, scores.dtype)
    return as_logits, ops.where(valid, correct, math.nan)


@backend.compiled
def tally(targets: Tensor, scores: Tensor, weight: Tensor, *, bins: int) -> tuple[Tensor, Tensor]:
    """Σ weight·(correct − confidence) in each bin, for scores read as logits and as probabilities.

    Also three totals: the weight, the rows outside [0, 1], and those that do not sum to 1.
    """
    low, high = ops.min(scores, -1), ops.max(scores, -1)
    if scores.shape[-1] == 1:
        y = ops.where(ops.abs(targets - 0.5) <= 0.5, targets, math.nan)
        readings = [
            (ops.sigmoid(ops.abs(high)), ops.where(high > 0, y, 1.0 - y)),
            (0.5 + ops.abs(high - 0.5), ops.where(high > 0.5, y, 1.0 - y)),
        ]
        unnormalized = high > math.inf
    else:
        as_logits, correct = _top(targets, scores)
        readings = [(as_logits, correct), (high, correct)]
        unnormalized = ops.abs(ops.sum(scores, -1) - 1.0) > SUM_TOLERANCE

    def binned(confidence: Tensor, correct: Tensor) -> Tensor:
        # Clipped after the cast too, since NaN casts to any integer.
        ids = ops.cast(ops.ceil(ops.clip(confidence, 0.0, 1.0) * bins), "int32") - 1
        gap = ops.where(weight == 0, 0.0, weight * (correct - confidence))
        return ops.segment_sum(
            ops.reshape(gap, (-1,)), ops.reshape(ops.clip(ids, 0, bins - 1), (-1,)), bins
        )

    flags = (
        ops.cast(flag & (weight != 0), weight.dtype)
        for flag in ((low < 0) | (high > 1), unnormalized)
    )
    totals = ops.stack([ops.sum(part) for part in (weight, *flags)])
    return ops.stack([binned(*reading) for reading in readings]), totals
