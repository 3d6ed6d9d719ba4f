"""The proximal step for l1·‖w‖₁ + group·Σ‖w_g‖₂, around the update of any optimizer.

At a weight of zero the penalty has a range of slopes. One of them, the *dual*,
is kept from step to step and added to the gradient. The optimizer then takes
its ordinary step from w to v, and

    w ← prox(v + size·dual)        dual ← (v + size·dual − w) / size

This is descent on Robinson's normal map. Nothing moves exactly when the dual is
a subgradient that cancels the data gradient, which is the minimizer, whatever
the optimizer did to the gradient and whatever `size` is. Under plain SGD with
`size` equal to the learning rate it is ISTA. A larger `size` makes the dual an
average of more gradients, so that minibatch noise does not wake a zero.
"""

import math

from keras_reg import backend
from keras_reg.backend import Tensor, ops
from keras_reg.maths import norms

#: The axes that each group spans, or `None` without a group penalty.
Axes = tuple[int, ...] | None


@backend.compiled
def before(
    gradient: Tensor,
    w: Tensor,
    dual: Tensor,
    *,
    l1: Tensor,
    group: Tensor,
    axes: Axes,
    slope_at_zero: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Returns the gradient with the dual added at the zeros, and the subgradient now in it.

    `gradient` is `scale` times that of the whole objective, in which the penalty
    had no slope at zero, or else `slope_at_zero`.
    """
    sign = ops.sign(w)
    # A factor and not a mask, since selecting by an irregular mask is slow on eager PyTorch.
    zero = 1.0 - sign * sign
    # Bounded anew, or a strength that has just fallen would fling the weight by size · excess.
    kept = ops.clip(dual, -l1, l1) * zero
    if axes is not None:
        rest = dual * zero - kept
        length = norms.lengths(rest, axes)
        kept = kept + rest * ops.where(length <= group, 1.0, group / length)
    slope = kept + l1 * sign
    if axes is not None:
        length = norms.lengths(w, axes)
        slope = slope + w * (group / ops.where(length == 0, 1.0, length))
    if slope_at_zero is not None:
        kept = kept - slope_at_zero * zero
    return gradient + (kept if scale == 1 else kept * scale), slope


@backend.compiled
def after(
    w: Tensor,
    dual: Tensor,
    squares: Tensor | None,
    *,
    size: Tensor,
    l1: Tensor,
    group: Tensor,
    axes: Axes,
) -> tuple[Tensor, Tensor]:
    """Returns the new weights and dual, given the weights that the optimizer's step left.

    `squares` is Adam's mean squared gradient, by whose root it divided that step.
    """
    if squares is not None:
        floor = l1 + 1e-12
        if axes is not None:
            # The proximal map of a group has a closed form only if the group shares one size.
            squares = ops.mean(squares, axes, keepdims=True) if axes else squares
            floor = floor + group / math.sqrt(math.prod(w.shape[axis] for axis in axes))
        size = size / ops.maximum(ops.sqrt(squares), floor)
    # A soft threshold of w + size·dual, in a form that is exact while w keeps its sign.
    new = ops.relu(w + size * (dual - l1)) - ops.relu(-w - size * (dual + l1))
    if axes is not None:
        length = norms.lengths(new, axes)
        new = new * ops.where(length <= size * group, 0.0, 1.0 - size * group / length)
    return new, dual + (w - new) / size
