"""Constraints that move weights to the nearest allowed point after each step."""

import math
from typing import Any

import keras
import numpy as np

from keras_reg import checks
from keras_reg.backend import Tensor, ops
from keras_reg.maths import norms, projection
from keras_reg.maths.tensors import dtype_of, widen

__all__ = ["L1Ball", "L2Ball", "TopK"]

_register = keras.saving.register_keras_serializable("keras_reg")


class Projection(keras.constraints.Constraint):
    """Abstract. Projects the whole weight, or each of its slices along `axis`."""

    def __init__(self, axis: Any) -> None:
        self.axis = None if axis is None else checks.axes("axis", axis)

    def project(self, rows: Tensor) -> Tensor:
        """Projects each row of a matrix."""
        raise NotImplementedError

    def spanned_axes(self, shape: Any) -> tuple[int, ...]:
        """The axes along which each slice of a weight extends."""
        if self.axis is None:
            return tuple(range(len(shape)))
        checks.axes_fit("axis", self.axis, self.axis, shape)
        return tuple(sorted(axis % len(shape) for axis in self.axis))

    def __call__(self, w: Tensor) -> Tensor:
        w = ops.convert_to_tensor(w)
        spanned = self.spanned_axes(w.shape)
        if len(spanned) == len(w.shape):
            whole = self.project(ops.reshape(widen(w), (1, -1)))
            return ops.cast(ops.reshape(whole, tuple(w.shape)), dtype_of(w))
        order = (*norms.other_axes(spanned, len(w.shape)), *spanned)
        moved = ops.transpose(widen(w), order)
        rows = ops.reshape(moved, (-1, math.prod(w.shape[axis] for axis in spanned)))
        moved = ops.reshape(self.project(rows), tuple(moved.shape))
        return ops.cast(ops.transpose(moved, tuple(np.argsort(order).tolist())), dtype_of(w))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.get_config().items())
        return f"{type(self).__name__}({arguments})"


class _Ball(Projection):
    """Abstract."""

    def __init__(self, radius: float, axis: Any = None) -> None:
        super().__init__(axis)
        self.radius = checks.number("radius", radius, "(0, inf)")

    def get_config(self) -> dict[str, Any]:
        return {"radius": self.radius, "axis": self.axis}


@_register
class L1Ball(_Ball):
    """Keeps Σ|w| ≤ radius. The projection sets the smallest weights to exactly zero.

    >>> keras.ops.convert_to_numpy(L1Ball(2.0)([3.0, 0.5, -2.0]))
    array([ 1.5,  0. , -0.5], dtype=float32)

    Args:
        radius: The largest norm.
        axis: The axis or axes over which the norm is taken, as in Keras's `MaxNorm`:
            0 bounds each unit of a `Dense` layer. By default, the whole weight.
    """

    def project(self, rows: Tensor) -> Tensor:
        return projection.l1_ball(rows, radius=self.radius)


@_register
class L2Ball(_Ball):
    """Keeps √Σw² ≤ radius, and leaves weights inside the ball untouched. Arguments as `L1Ball`."""

    def project(self, rows: Tensor) -> Tensor:
        return projection.l2_ball(rows, radius=self.radius)


@_register
class TopK(Projection):
    """Keeps the k weights of largest magnitude, and sets the others to zero.

    Args:
        k: The budget of non-zeros.
        axis: As in `L1Ball`. Each slice has its own budget.
    """

    def __init__(self, k: int, axis: Any = None) -> None:
        super().__init__(axis)
        self.k = checks.integer("k", k, 1)

    def project(self, rows: Tensor) -> Tensor:
        return projection.top_k(rows, k=self.k)

    def get_config(self) -> dict[str, Any]:
        return {"k": self.k, "axis": self.axis}
