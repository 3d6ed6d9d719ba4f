"""Losses and metrics on a batch with mixed or noisy labels.

The training step replaces each target by a `MixedTarget`. Keras treats that as
a leaf, matches it with its output, loss, metrics and sample weight as it would
a tensor, and hands it to the wrappers here, which score both of its sides.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

import keras

from keras_reg import backend
from keras_reg.backend import Tensor, ops
from keras_reg.maths import mixing
from keras_reg.maths.tensors import per_sample, same_shape
from keras_reg.training.labels import Noise


@dataclass
class MixedTarget:
    """An unmixed target, with the mix that its inputs went through, and its label noise."""

    y: Tensor
    mix: mixing.Mix | None
    start: int | None
    noise: Noise | None

    @property
    def shape(self) -> Any:
        """The shape of the target."""
        return self.y.shape

    def sides(self, weight: Tensor | None) -> list[mixing.Side]:
        """See `mixing.sides`."""
        if self.mix is None:
            return [mixing.Side(self.y, weight, None)]
        return mixing.sides(self.y, weight, self.mix, self.start)


def _task(y_true: Any, y_pred: Tensor) -> str:
    """What Keras takes "accuracy" or "crossentropy" to mean for these shapes."""
    shape = y_true.shape
    if y_pred.shape[-1] == 1:
        return "binary"
    return (
        "sparse_categorical" if len(shape) < len(y_pred.shape) or shape[-1] == 1 else "categorical"
    )


def _name(identifier: Any) -> str:
    """The name that Keras gives a loss or metric in the logs."""
    if isinstance(identifier, str) or hasattr(identifier, "name"):
        return str(getattr(identifier, "name", identifier))
    name = re.sub(r"\W", "", getattr(identifier, "__name__", type(identifier).__name__))
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", name).lower()


class _FunctionLoss(keras.Loss):
    """A loss function as a `Loss`, with the shapes lined up as `compile` would."""

    def __init__(self, function: Any, name: str) -> None:
        super().__init__(name=name)
        self.function = function

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        gap = len(y_true.shape) - len(y_pred.shape)
        longer, shorter = (y_true, y_pred) if gap > 0 else (y_pred, y_true)
        if abs(gap) == 1 and longer.shape[-1] == 1:
            if len(shorter.shape) == 1:
                shorter = shorter[:, None]
            else:
                longer = longer[..., 0]
        return self.function(*((longer, shorter) if gap > 0 else (shorter, longer)))


class MixedLoss(keras.Loss):
    """The user's loss, weighted by λ on a `MixedTarget` and unchanged on a tensor."""

    def __init__(self, identifier: Any) -> None:
        by_shape = str(identifier).lower() in ("crossentropy", "ce")
        loss = None if by_shape else keras.losses.get(identifier)
        is_object = isinstance(loss, keras.Loss)
        super().__init__(name=_name(loss if is_object else identifier))
        self.loss: Any = loss if is_object or by_shape else _FunctionLoss(loss, self.name)
        self._rank: int | None = None

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        if self.loss is None:
            function = keras.losses.get(f"{_task(y_true, y_pred)}_crossentropy")
            self.loss = _FunctionLoss(function, self.name)
        if keras.tree.is_nested(y_true):
            raise ValueError(
                f"Mixing and label noise need a loss for each output, but {self.name!r} takes "
                "several at once."
            )
        if not isinstance(y_true, MixedTarget):
            return self.loss(y_true, y_pred, sample_weight)
        if y_true.noise is not None:
            y_true = replace(y_true, y=y_true.noise(self.loss, y_true.y, y_pred))
        sides = y_true.sides(sample_weight)
        if len(sides) == 1:
            return self.loss(sides[0].target, y_pred, sides[0].weight)
        # Read while compiling, a remembered rank would make the second step compile again.
        if backend.torch_compiling() or self._rank is None:
            self._rank = len(self._reduced_by(None)(y_true.y, y_pred).shape)
        if self._rank == 0:
            return self._on_blended_targets(y_true, sides, y_pred)
        if self.loss.reduction != "mean_with_sample_weight":
            return self._weighted(self.loss, sides, y_pred)
        # Each side would be divided by its own weights. Use the unmixed batch's divisor.
        total, unmixed = self._reduced_by("sum"), (y_true.y, y_pred, sample_weight)
        per_unit = ops.stop_gradient(ops.divide_no_nan(self.loss(*unmixed), total(*unmixed)))
        return self._weighted(total, sides, y_pred) * per_unit

    def _reduced_by(self, reduction: str | None) -> keras.Loss:
        # `copy.copy` would serialize the loss, which fails for an unregistered class.
        loss = object.__new__(type(self.loss))
        vars(loss).update(vars(self.loss), reduction=reduction)
        return loss

    def _weighted(self, loss: keras.Loss, sides: list[mixing.Side], y_pred: Tensor) -> Tensor:
        own, other = (
            loss(side.target, y_pred, per_sample(mixing.side_weight(side), self._rank or 1))
            for side in sides
        )
        return own + other

    def _on_blended_targets(
        self, y: MixedTarget, sides: list[mixing.Side], y_pred: Tensor
    ) -> Tensor:
        """For a loss over the whole batch, such as Dice, which cannot weigh single samples."""
        sizes = ([n for n in tensor.shape[1:] if n != 1] for tensor in (y.y, y_pred))
        if not same_shape(*sizes):
            raise ValueError(
                f"The loss {self.name!r} gives one value for the whole batch, so mixing must blend "
                f"its targets, which needs them in the predictions' shape {tuple(y_pred.shape)}. "
                f"Pass one-hot targets, or return a value for each sample. Received: targets of "
                f"shape {tuple(y.y.shape)}."
            )
        target, weight = mixing.merge(sides, y.start)
        return self.loss(target, y_pred, weight)


class MixedMetric(keras.Metric):
    """The user's metric, crediting λ for one side of a `MixedTarget` and 1 − λ for the other."""

    def __init__(self, identifier: Any) -> None:
        by_shape = str(identifier).lower() in ("accuracy", "acc")
        metric = None if by_shape else keras.metrics.get(identifier)
        super().__init__(name=_name(identifier if isinstance(identifier, str) else metric))
        self._function = None if isinstance(metric, keras.Metric) else metric
        self.metric: Any = keras.metrics.MeanMetricWrapper(metric) if self._function else metric

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        if self.metric is None:
            task = _task(y_true, y_pred).title().replace("_", "")
            self.metric = keras.metrics.get(f"{task}Accuracy")
        if not isinstance(y_true, MixedTarget):
            self.metric.update_state(y_true, y_pred, sample_weight=sample_weight)
            return
        sides = y_true.sides(sample_weight)
        if len(sides) == 2 and not self._takes_shares(y_true.y, y_pred):
            sides = [mixing.larger_side(*sides)]
        rank = len(y_pred.shape) - 1
        if isinstance(self.metric, keras.metrics.Mean):
            rank = min(rank, 2)  # It averages over any further axes by itself.
        for side in sides:
            weight = (
                side.weight if side.share is None else per_sample(mixing.side_weight(side), rank)
            )
            self.metric.update_state(side.target, y_pred, sample_weight=weight)

    def _takes_shares(self, y_true: Tensor, y_pred: Tensor) -> bool:
        """IoU counts in integers, and a function may give one value for the whole batch."""
        if self._function is not None:
            return len(self._function(y_true, y_pred).shape) > 0
        return not isinstance(self.metric, keras.metrics.IoU)

    def result(self) -> Any:
        return self.metric.result()

    def reset_state(self) -> None:
        if self.metric is not None:
            self.metric.reset_state()

    def __getattr__(self, name: str) -> Any:
        # Callbacks read the metric itself, as to learn whether higher is better.
        if vars(self).get("metric") is None:
            raise AttributeError(name)
        return getattr(self.metric, name)
