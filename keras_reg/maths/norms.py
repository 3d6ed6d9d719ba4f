"""Penalties at strength 1. Sums are in `float32` at least, and gradients are 0 at zero."""

from keras_reg.backend import Tensor, ops
from keras_reg.maths.tensors import widen

_RATE_MARGIN = 1e-6


def l1(x: Tensor) -> Tensor:
    """Σ|x|."""
    x = widen(x)
    # Not `abs`, whose slope at zero is 1 on JAX.
    return ops.sum(x * ops.stop_gradient(ops.sign(x)))


def squared(x: Tensor) -> Tensor:
    """Σx²."""
    x = widen(x)
    return ops.sum(x * x)


def lengths(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The Euclidean norms over `axes`, which are kept with size 1."""
    x = widen(x)
    squares = ops.sum(x * x, axes, keepdims=True) if axes else x * x
    # The inner `where` keeps the infinite slope of the root at zero out of the gradient.
    return ops.where(squares == 0, 0.0, ops.sqrt(ops.where(squares == 0, 1.0, squares)))


def other_axes(axes: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """The axes of a tensor that are not among `axes`, which may count from the end."""
    return tuple(a for a in range(rank) if a not in axes and a - rank not in axes)


def rate_divergence(x: Tensor, target: float, axes: tuple[int, ...]) -> Tensor:
    """Σ KL(Bernoulli(target) ‖ Bernoulli(rate)), where the rates are means of `x` over `axes`."""
    rate = _bounded(ops.mean(_bounded(widen(x), 0.0), axes), _RATE_MARGIN)
    rest = 1.0 - target
    return ops.sum(target * ops.log(target / rate) + rest * ops.log(rest / (1.0 - rate)))


def _bounded(x: Tensor, margin: float) -> Tensor:
    """Clips to [margin, 1 − margin] but keeps the gradient, so that a saturated unit returns."""
    return ops.stop_gradient(ops.clip(x, margin, 1.0 - margin)) + (x - ops.stop_gradient(x))
