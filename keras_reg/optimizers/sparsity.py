"""What an optimizer does around its update for one weight under L1, groups or a projection."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_reg import backend, constraints, regularizers, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.maths import proximal
from keras_reg.maths.tensors import widen

# Keras's by exact type, since a subclass may compute something else.
_STOCK_L1 = (keras.regularizers.L1, keras.regularizers.L1L2)


class SparseWeight:
    """A variable, with its own regularizer and constraint and those that `regularize` adds."""

    def __init__(self, variable: keras.Variable, added: Sequence[Any]) -> None:
        self.variable, self.added = variable, added
        #: The optimizer's variables for this one, by the name that Keras gives their kind.
        self.slots: dict[str, keras.Variable] = {}

    def _in_force(self) -> Sequence[Any]:
        """The added ones, unless the optimizer is now training the plain model."""
        return self.added if schedules.running() else ()

    def _penalties(self, added: Sequence[Any]) -> tuple[list[Any], list[regularizers.GroupLasso]]:
        each: list[Any] = [getattr(self.variable, "regularizer", None), *added]
        ours = (regularizers.L1, regularizers.L1L2)
        return (
            [
                p
                for p in each
                if (isinstance(p, ours) or type(p) in _STOCK_L1) and not _is_zero(p.l1)
            ],
            [p for p in each if isinstance(p, regularizers.GroupLasso) and p.strength != 0],
        )

    def needs_dual(self) -> bool:
        """Whether the weight gets a proximal step."""
        lassos, groups = self._penalties(self.added)
        if len({group.spanned_axes(self.variable.shape) for group in groups}) > 1:
            raise ValueError(
                f"{self.variable.path} is under GroupLasso with two kinds of group, whose overlap "
                "has no exact proximal step. Keep one, or use a stock optimizer, under which both "
                f"are ordinary penalties. Received: {groups}."
            )
        return bool(lassos or groups)

    def constraints(self) -> list[keras.constraints.Constraint]:
        """Its constraints, in the order in which they are applied."""
        added = [c for c in self._in_force() if isinstance(c, keras.constraints.Constraint)]
        return [c for c in (self.variable.constraint, *added) if c is not None]

    def has_zeros(self) -> bool:
        """Whether a penalty or constraint gives the weight exact zeros."""
        sparse = (constraints.L1Ball, constraints.TopK)
        return "dual" in self.slots or any(isinstance(c, sparse) for c in self.constraints())

    def _value(self, slot: str | None = None) -> Tensor:
        variable = self.variable if slot is None else self.slots[slot]
        return widen(ops.stop_gradient(ops.convert_to_tensor(variable.value)))

    def before(self, gradient: Tensor, scale: float) -> tuple[Tensor, dict[str, Any]]:
        """Returns the gradient for the update, and what `after` needs to know."""
        w = self._value()
        lassos, groups = self._penalties(self._in_force())

        def total(strengths: Sequence[Any]) -> Tensor:
            values = map(schedules.read, strengths)
            return sum((ops.cast(v, w.dtype) if ops.is_tensor(v) else v for v in values), 0.0)

        terms = {
            "l1": total([p.l1 for p in lassos]),
            "group": total([p.strength for p in groups]),
            "axes": groups[0].spanned_axes(w.shape) if groups else None,
        }
        stock = [p.l1 for p in lassos if type(p) in _STOCK_L1]
        slope = total(stock) if stock and backend.ABS_RISES_AT_ZERO else None
        dense = widen(backend.dense(gradient))
        dense, dual = proximal.before(
            dense, w, self._value("dual"), slope_at_zero=slope, scale=scale, **terms
        )
        return ops.cast(dense, self.variable.dtype), {"dual": dual, **terms}

    def after(self, size: Tensor, dual: Tensor, **terms: Any) -> None:
        """Takes the proximal step."""
        w = self._value()
        slot = next((name for name in ("velocity_hat", "velocity") if name in self.slots), None)
        squares = None if slot is None else self._value(slot)
        w, dual = proximal.after(w, dual, squares, size=ops.cast(size, w.dtype), **terms)
        self.variable.assign(ops.cast(w, self.variable.dtype))
        self.slots["dual"].assign(ops.cast(dual, self.variable.dtype))

    def project(self) -> None:
        """Applies the constraints, and carries them and the zeros into the moving average."""
        each = self.constraints()
        for constraint in each:
            self.variable.assign(constraint(self.variable))
        if "average" in self.slots:
            average = self.slots["average"].value
            if self.has_zeros():
                average = ops.where(self._value() == 0, 0.0, average)
            for constraint in each:
                average = constraint(average)
            self.slots["average"].assign(average)


def _is_zero(strength: Any) -> bool:
    return isinstance(strength, float) and strength == 0
