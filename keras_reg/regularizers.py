"""Penalties, for layer constructors and for `regularize(penalties=...)`.

Under `regularize`, each strength may be a Keras `LearningRateSchedule`.
"""

from typing import Any, ClassVar

import keras

from keras_reg import checks, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.maths import norms
from keras_reg.maths.tensors import as_float
from keras_reg.schedules import Strength

__all__ = ["L1", "L1L2", "L2", "ActivityL1", "GroupLasso", "JacobianPenalty", "KLSparsity"]

_register = keras.saving.register_keras_serializable("keras_reg")
_GROUP_AXES = {"inputs": -2, "units": -1, "filters": -1}


class Penalty(keras.Regularizer):
    """Abstract."""

    #: Constructor arguments that are kept as attributes and saved in the config.
    arguments: ClassVar[tuple[str, ...]] = ()

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.arguments}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.get_config().items())
        return f"{type(self).__name__}({arguments})"


class _Absolute(Penalty):
    """Abstract. l1·Σ|x|."""

    arguments = ("l1",)

    def __init__(self, l1: Strength = 0.01) -> None:
        self.l1 = schedules.check("l1", l1)

    def __call__(self, x: Tensor) -> Tensor:
        return _scaled(self.l1, norms.l1(ops.convert_to_tensor(x)))


@_register
class L1(_Absolute):
    """l1·Σ|w|. Under `kr.optimizers.SGD` or `AdamW` it gives exact zeros.

    >>> float(L1(0.5)([1.0, -3.0]))
    2.0
    """


@_register
class L2(Penalty):
    """l2·Σw², as in Keras."""

    arguments = ("l2",)

    def __init__(self, l2: Strength = 0.01) -> None:
        self.l2 = schedules.check("l2", l2)

    @classmethod
    def from_weight_decay(cls, weight_decay: Strength) -> "L2":
        """(weight_decay / 2)·Σw², which equals that decay under plain SGD.

        >>> L2.from_weight_decay(0.1)
        L2(l2=0.05)
        """
        return cls(schedules.scale(schedules.check("weight_decay", weight_decay), 0.5))

    def __call__(self, x: Tensor) -> Tensor:
        return _scaled(self.l2, norms.squared(ops.convert_to_tensor(x)))


@_register
class L1L2(Penalty):
    """l1·Σ|w| + l2·Σw², the elastic net. It needs one strength at least; the other is then 0."""

    arguments = ("l1", "l2")

    def __init__(self, l1: Strength | None = None, l2: Strength | None = None) -> None:
        if l1 is None and l2 is None:
            raise ValueError("L1L2 needs `l1`, `l2` or both. Received: l1=None, l2=None.")
        self.l1 = schedules.check("l1", 0.0 if l1 is None else l1)
        self.l2 = schedules.check("l2", 0.0 if l2 is None else l2)

    def __call__(self, x: Tensor) -> Tensor:
        x = ops.convert_to_tensor(x)
        return _scaled(self.l1, norms.l1(x)) + _scaled(self.l2, norms.squared(x))


@_register
class GroupLasso(Penalty):
    """strength·Σ‖w_g‖₂ over the groups g of a kernel. Our optimizers zero whole groups.

    >>> float(GroupLasso(1.0, groups="inputs")([[3.0, 4.0], [0.0, 1.0]]))
    6.0

    Args:
        strength: The factor.
        groups: `"inputs"` makes a group of the weights that read each input
            feature or channel (axis −2). `"units"` or `"filters"` makes one of
            those that produce each output (axis −1). For a kernel with another
            layout, such as a transposed convolution's, give the axis or axes
            that count the groups.
    """

    arguments = ("strength", "groups")

    def __init__(self, strength: Strength, groups: str | int | tuple[int, ...]) -> None:
        self.strength = schedules.check("strength", strength)
        self.groups: str | tuple[int, ...] = (
            checks.choice("groups", groups, _GROUP_AXES)
            if isinstance(groups, str)
            else checks.axes("groups", groups)
        )

    def spanned_axes(self, shape: Any) -> tuple[int, ...]:
        """The axes along which each group of a kernel extends."""
        axes = (_GROUP_AXES[self.groups],) if isinstance(self.groups, str) else self.groups
        checks.axes_fit("groups", self.groups, axes, shape)
        return norms.other_axes(axes, len(shape))

    def __call__(self, x: Tensor) -> Tensor:
        x = ops.convert_to_tensor(x)
        return _scaled(self.strength, ops.sum(norms.lengths(x, self.spanned_axes(x.shape))))


@_register
class ActivityL1(_Absolute):
    """For `activity_regularizer=`: l1·Σ|h| of each sample's output h, averaged over the batch."""


@_register
class KLSparsity(Penalty):
    """For `activity_regularizer=`: strength·Σ KL(target ‖ rate) over the units.

    A unit's rate is its mean output over the batch and all positions. Outputs
    count as clipped to [0, 1], the range of a sigmoid.

    Args:
        strength: The factor.
        target: The firing rate to aim for, in (0, 1).
        axis: The axis of the units.
    """

    arguments = ("strength", "target", "axis")

    def __init__(self, strength: Strength, target: float = 0.05, *, axis: int = -1) -> None:
        self.strength = schedules.check("strength", strength)
        self.target = checks.number("target", target, "(0, 1)")
        self.axis = checks.feature_axis(axis)

    def __call__(self, x: Tensor) -> Tensor:
        x = ops.convert_to_tensor(x)
        checks.feature_axis(self.axis, x.shape)
        total = norms.rate_divergence(x, self.target, norms.other_axes((self.axis,), len(x.shape)))
        # Keras divides an activity penalty by the batch size, and this one is a mean already.
        return _scaled(self.strength, _times(total, as_float(ops.shape(x)[0])))


@_register
class JacobianPenalty(Penalty):
    """For `regularize(penalties=...)`: strength·‖∂output/∂input‖², averaged over the batch.

    The squared Frobenius norm is estimated without bias from projections on
    random signs. With one output value for each sample, one projection is exact.

    Args:
        strength: The factor. For a squared error summed over the outputs, input
            noise of variance σ² acts as a strength of σ².
        projections: How many are averaged. Each costs a backward pass and its gradient.
        seed: Integer that makes the draws repeatable.
    """

    arguments = ("strength", "projections", "seed")

    def __init__(
        self, strength: Strength, *, projections: int = 1, seed: int | None = None
    ) -> None:
        self.strength = schedules.check("strength", strength)
        self.projections = checks.integer("projections", projections, 1)
        self.seed = None if seed is None else checks.integer("seed", seed)

    def __call__(self, x: Tensor) -> Tensor:
        raise ValueError(
            "JacobianPenalty needs the whole model, so it cannot be a layer's regularizer. Use "
            "`kr.regularize(model, penalties=JacobianPenalty(...))`."
        )


def _scaled(strength: Strength, total: Tensor) -> Tensor:
    return _times(total, schedules.read(strength))


def _times(total: Tensor, factor: Tensor) -> Tensor:
    return total * (ops.cast(factor, total.dtype) if ops.is_tensor(factor) else factor)
