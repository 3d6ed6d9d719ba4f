"""Metrics."""

import math
from typing import Any

import keras

from keras_reg import checks
from keras_reg.backend import Tensor, ops
from keras_reg.maths import calibration
from keras_reg.maths.tensors import per_sample, same_shape

__all__ = ["ExpectedCalibrationError"]


@keras.saving.register_keras_serializable("keras_reg")
class ExpectedCalibrationError(keras.Metric):
    """Σ (n_b / n)·|accuracy_b − confidence_b|, over equal bins of the top class's probability.

    Targets are class ids, or one-hot or soft rows. Predictions with one column are binary.

    >>> ece = ExpectedCalibrationError()
    >>> round(float(ece([0, 1], [[0.9, 0.1], [0.9, 0.1]])), 5)
    0.4

    Args:
        bins: Number of bins. Each includes its upper edge.
        from_logits: Whether predictions are logits. By default they are if any value
            so far lay outside [0, 1]. Probabilities that do not sum to 1 give NaN.
        ignore_class: An id whose positions do not count.
        axis: The axis of the classes.
        name: The name in the logs.
    """

    def __init__(
        self,
        bins: int = 15,
        *,
        from_logits: bool | None = None,
        ignore_class: int | None = None,
        axis: int = -1,
        name: str = "ece",
        dtype: Any = "float32",
    ) -> None:
        super().__init__(name=name, dtype=checks.choice("dtype", dtype, ("float32", "float64")))
        self.bins = checks.integer("bins", bins, 1)
        self.from_logits = (
            None if from_logits is None else checks.boolean("from_logits", from_logits)
        )
        self.ignore_class = (
            None if ignore_class is None else checks.integer("ignore_class", ignore_class)
        )
        self.axis = checks.feature_axis(axis)
        # One batch can look like either kind, so both readings are kept until the result.
        self.gaps = self.add_variable((2, self.bins), "zeros", name="gaps")
        self.totals = self.add_variable((3,), "zeros", name="totals")

    def _targets(self, y_true: Tensor, shape: Any) -> Tensor:
        """Ids without an axis for classes, or rows with that axis last."""
        rank, axis = len(shape), self.axis % len(shape)
        others = (*shape[:axis], *shape[axis + 1 :])
        if same_shape(y_true.shape, others):
            return y_true
        if len(y_true.shape) == rank:
            rows = ops.moveaxis(y_true, axis, -1)
            if same_shape(rows.shape[:-1], others) and rows.shape[-1] in (1, None, shape[axis]):
                return rows[..., 0] if rows.shape[-1] == 1 else rows
        raise ValueError(
            f"Targets must be class ids of shape {others} or rows of shape {shape}. "
            f"Received: y_true of shape {tuple(y_true.shape)}."
        )

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Adds a batch."""
        y_true, y_pred = (ops.cast(ops.convert_to_tensor(v), self.dtype) for v in (y_true, y_pred))
        y_pred = ops.stop_gradient(y_pred[:, None] if len(y_pred.shape) == 1 else y_pred)
        checks.feature_axis(self.axis, y_pred.shape)
        targets = self._targets(y_true, tuple(y_pred.shape))
        scores = ops.moveaxis(y_pred, self.axis, -1)
        weight = ops.ones_like(scores[..., 0])
        if sample_weight is not None:
            given = ops.cast(ops.convert_to_tensor(sample_weight), self.dtype)
            given = given[..., 0] if len(given.shape) > len(weight.shape) else given
            weight = weight * per_sample(given, len(weight.shape))
        if self.ignore_class is not None and len(targets.shape) == len(weight.shape):
            weight = ops.where(targets == self.ignore_class, 0.0, weight)
        gaps, totals = calibration.tally(targets, scores, weight, bins=self.bins)
        self.gaps.assign_add(gaps)
        self.totals.assign_add(totals)

    def result(self) -> Tensor:
        """The error so far, from 0 to 1."""
        weight, outside, unnormalized = ops.unstack(ops.convert_to_tensor(self.totals.value), 3, 0)
        errors = ops.divide_no_nan(ops.sum(ops.abs(self.gaps.value), 1), weight)
        if self.from_logits:
            return errors[0]
        # Compiled code cannot raise, and any number would hide the mistake.
        error = ops.where(outside + unnormalized > 0, math.nan, errors[1])
        return error if self.from_logits is False else ops.where(outside > 0, errors[0], error)

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        names = ("bins", "from_logits", "ignore_class", "axis")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
