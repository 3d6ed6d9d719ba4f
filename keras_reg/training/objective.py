"""The loss of a regularized model, in its two parts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from keras_reg import backend, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.training import batch
from keras_reg.training.penalties import Penalties


@dataclasses.dataclass
class _Objective:
    penalty: Tensor | None = None
    other_losses: list[Tensor] | None = None
    penalized: bool = False
    evaluating: bool = False


class PenalizedModel(keras.Model):
    """Abstract. Trains on data loss + penalty, logs both, and evaluates the data loss alone."""

    def __init__(self, penalties: Penalties, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model, self.penalties = penalties.model, penalties
        self.gates = list(penalties.gates)
        self.projections = list(penalties.projections)
        self.data_loss_tracker = keras.metrics.Mean(name="data_loss")
        self.penalty_tracker = keras.metrics.Mean(name="penalty")
        self._objective = _Objective()

    def test_step(self, *args: Any) -> Any:
        with schedules.at(0):
            return self._evaluating(super().test_step, *args)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`. The loss is the data loss, without penalties."""
        return self._evaluating(super().evaluate, *args, **kwargs)

    def _evaluating(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before, self._objective.evaluating = self._objective.evaluating, True
        try:
            return function(*args, **kwargs)
        finally:
            self._objective.evaluating = before

    @property
    def losses(self) -> list[Tensor]:
        """The terms from `add_loss`, and then, if there are penalties, their sum."""
        if self._objective.other_losses is not None:
            return list(self._objective.other_losses)
        if (self.projections or self.penalties.constrained) and not schedules.running():
            raise ValueError(
                "Added constraints and JacobianPenalty act in `fit` and `train_on_batch` alone, so "
                "a training loop that reads `losses` would go without them. Use one of those."
            )
        others, penalty = self._split_losses()
        return others if penalty is None else [*others, penalty]

    def _split_losses(self) -> tuple[list[Tensor], Tensor | None]:
        terms = list(keras.Model.losses.fget(self))  # `torch.compile` cannot read it on `super()`.
        # On JAX, Keras reads `losses` after the forward pass and hands the result back here.
        if terms and terms[-1] is self._objective.penalty:
            return terms[:-1], terms[-1]
        others, self._objective.penalty = self.penalties.split(terms, self)
        return others, self._objective.penalty

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        """The data loss, plus the penalties in training."""
        state = self._objective
        with schedules.at(None if training else 0):
            state.other_losses, penalty = self._split_losses()
        try:
            loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        finally:
            state.other_losses = state.penalty = None
        terms = [] if penalty is None else [penalty]
        state.penalized = bool(terms or self.projections)
        if not (training and state.penalized):
            return loss
        terms += [projection.penalty(self, x) for projection in self.projections]
        penalty = sum(ops.cast(term, loss.dtype) for term in terms)
        size, replicas = batch.size(x), backend.replicas()
        self.data_loss_tracker.update_state(ops.stop_gradient(loss) * replicas, size)
        self.penalty_tracker.update_state(ops.stop_gradient(penalty), size)
        return loss + penalty / replicas

    def get_metrics_result(self) -> dict[str, Any]:
        results = dict(super().get_metrics_result())
        # `evaluate` returns what it returns for the plain model, so that it unpacks the same.
        if self._objective.evaluating or not self._objective.penalized:
            del results["data_loss"], results["penalty"]
        return results
