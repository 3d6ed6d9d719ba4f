"""Losses with label smoothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_reg import checks
from keras_reg.backend import Tensor, ops
from keras_reg.maths import crossentropy
from keras_reg.maths.tensors import same_shape

__all__ = ["SmoothedBinaryCrossentropy", "SmoothedCrossentropy"]


class _Unmasked(keras.Loss):
    """1 at each position that the Keras mask of `y_pred` lets through; only a loss can read it."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return ops.ones_like(y_true)


class _Smoothed(keras.Loss):
    """Abstract."""

    def __init__(
        self, smoothing: float, from_logits: bool, reduction: str | None, name: str, dtype: Any
    ) -> None:
        super().__init__(name=name, reduction=reduction, dtype=dtype)
        if self.dtype not in ("float32", "float64"):
            # Keras casts labels to this dtype, and bfloat16 cannot hold the id 257.
            raise checks.invalid("dtype", "float32 or float64", dtype)
        self.smoothing = checks.number("smoothing", smoothing, "[0, 1]")
        self.from_logits = checks.boolean("from_logits", from_logits)


@keras.saving.register_keras_serializable("keras_reg")
class SmoothedCrossentropy(_Smoothed):
    """Crossentropy against `(1 − smoothing) · target + smoothing / K`, for K classes.

    Targets are class ids, one-hot rows or soft rows; their shape says which.
    Ids are never expanded to one-hot. An id outside [0, K) gives a loss of NaN, as does a row
    with a negative value or a sum above 1.

    >>> loss = SmoothedCrossentropy(0.3, from_logits=False)
    >>> round(float(loss(np.array([0]), np.array([[0.7, 0.2, 0.1]]))), 5)
    0.67654

    Args:
        smoothing: Share of the target that is spread evenly over the classes.
        from_logits: Whether predictions are logits, or else probabilities.
        class_weight: A weight for each class, as a list, or a dict in which
            missing classes have weight 1. It multiplies the sample's loss.
        ignore_class: An id whose positions add no loss and do not count in the mean.
        axis: The axis of the classes.
        reduction, name, dtype: As in `keras.losses.Loss`. Half precision is refused.
    """

    def __init__(
        self,
        smoothing: float = 0.1,
        *,
        from_logits: bool,
        class_weight: Mapping[int, float] | Sequence[float] | None = None,
        ignore_class: int | None = None,
        axis: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str = "smoothed_crossentropy",
        dtype: Any = "float32",
    ) -> None:
        super().__init__(smoothing, from_logits, reduction, name, dtype)
        self.ignore_class = (
            None if ignore_class is None else checks.integer("ignore_class", ignore_class)
        )
        self.axis = checks.integer("axis", axis)
        self.class_weight: dict[int, float] | list[float] | None = None
        if isinstance(class_weight, Mapping):
            self.class_weight = {
                checks.integer("class_weight", k, 0): checks.number("class_weight", w, "[0, inf)")
                for k, w in class_weight.items()
            }
        elif class_weight is not None:
            weights = checks.sequence(class_weight)
            self.class_weight = [checks.number("class_weight", w, "[0, inf)") for w in weights]

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        if self.ignore_class is None or self.reduction in (None, "none", "sum"):
            return super().__call__(y_true, y_pred, sample_weight)
        # Keras divides by a count that includes the ignored positions. Take them out of it.
        labels = self._labels(ops.convert_to_tensor(y_true, self.dtype), np.shape(y_pred))
        by_weight = self.reduction == "mean_with_sample_weight"
        weight = sample_weight if by_weight else None
        counted = _Unmasked(reduction=None, dtype=self.dtype, name="unmasked")(
            labels, y_pred, weight
        )
        kept = counted * ops.cast(labels != self.ignore_class, self.dtype)
        loss = super().__call__(y_true, y_pred, sample_weight)
        return loss * ops.divide_no_nan(ops.sum(counted), ops.sum(kept))

    def _labels(self, y_true: Tensor, pred_shape: Any) -> Tensor | None:
        """The class ids with no axis for classes, or `None` for one-hot and soft targets."""
        shape, pred_shape = tuple(y_true.shape), tuple(pred_shape)
        rank = len(pred_shape)
        if not -rank <= self.axis < rank or pred_shape[self.axis] == 1:
            raise ValueError(
                f"Predictions must have two or more classes on `axis={self.axis}`; for one output "
                f"use a binary crossentropy. Received: y_pred of shape {pred_shape}."
            )
        axis = self.axis % rank
        before, after = pred_shape[:axis], pred_shape[axis + 1 :]
        if same_shape(shape, before + after):
            return y_true
        if same_shape(shape, (*before, 1, *after)) and shape[axis] == 1:
            return ops.squeeze(y_true, axis)
        if not same_shape(shape, pred_shape):
            raise ValueError(
                f"Targets must be class ids of shape {before + after} or rows of shape "
                f"{pred_shape}. Received: y_true of shape {shape}."
            )
        if self.ignore_class is not None:
            raise ValueError(
                "`ignore_class` needs class ids; mask one-hot rows with `sample_weight`. "
                f"Received: y_true of shape {shape}."
            )
        return None

    def _weights(self, classes: int) -> Tensor:
        weights = self.class_weight
        if isinstance(weights, dict) and max(weights, default=0) < classes:
            weights = [weights.get(k, 1.0) for k in range(classes)]
        if not isinstance(weights, list) or len(weights) != classes:
            raise checks.invalid(
                "class_weight", f"weights for {classes} classes", self.class_weight
            )
        return ops.constant(tuple(weights), self.dtype)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels = self._labels(y_true, y_pred.shape)
        if self.axis % len(y_pred.shape) != len(y_pred.shape) - 1:
            y_pred = ops.moveaxis(y_pred, self.axis, -1)
            y_true = ops.moveaxis(y_true, self.axis, -1) if labels is None else y_true
        return crossentropy.smoothed(
            y_true if labels is None else labels,
            y_pred,
            None if self.class_weight is None else self._weights(y_pred.shape[-1]),
            smoothing=self.smoothing,
            floor=None if self.from_logits else keras.config.epsilon(),
            ignore=self.ignore_class,
        )

    def get_config(self) -> dict[str, Any]:
        names = ("smoothing", "from_logits", "class_weight", "ignore_class", "axis")
        config = {**super().get_config(), **{name: getattr(self, name) for name in names}}
        if isinstance(self.class_weight, dict):
            config["class_weight"] = {str(k): w for k, w in self.class_weight.items()}
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SmoothedCrossentropy":
        if isinstance(weights := config.get("class_weight"), dict):
            config = {**config, "class_weight": {int(k): w for k, w in weights.items()}}
        return cls(**config)


@keras.saving.register_keras_serializable("keras_reg")
class SmoothedBinaryCrossentropy(_Smoothed):
    """Binary crossentropy against `(1 − smoothing) · target + smoothing / 2`, for each label.

    A sample's loss is the mean over its labels. A target outside [0, 1] gives NaN.

    >>> loss = SmoothedBinaryCrossentropy(0.2, from_logits=False)
    >>> round(float(loss(np.array([1]), np.array([[0.8]]))), 5)
    0.36177

    Args:
        smoothing: Share of the target that is spread evenly over yes and no.
        from_logits: Whether predictions are logits, or else probabilities.
        axis: The axis of the labels.
        reduction, name, dtype: As in `SmoothedCrossentropy`.
    """

    def __init__(
        self,
        smoothing: float = 0.1,
        *,
        from_logits: bool,
        axis: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str = "smoothed_binary_crossentropy",
        dtype: Any = "float32",
    ) -> None:
        super().__init__(smoothing, from_logits, reduction, name, dtype)
        self.axis = checks.feature_axis(axis)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        shapes = tuple(y_true.shape), tuple(y_pred.shape)
        # One label may come with or without its axis.
        rank = max(2, *map(len, shapes))
        axis = checks.feature_axis(self.axis, max(*shapes, (None, 1), key=len))
        y_true, y_pred = (
            ops.expand_dims(y, axis) if len(y.shape) == rank - 1 else y for y in (y_true, y_pred)
        )
        if not same_shape(y_true.shape, y_pred.shape):
            raise ValueError(
                "Targets must have a value for each prediction; for class ids use "
                f"SmoothedCrossentropy. Received: y_true of shape {shapes[0]}, y_pred of shape "
                f"{shapes[1]}."
            )
        floor = None if self.from_logits else keras.config.epsilon()
        return crossentropy.smoothed_binary(
            y_true, y_pred, smoothing=self.smoothing, floor=floor, axis=axis
        )

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("smoothing", "from_logits", "axis")}
        return {**super().get_config(), **own}
