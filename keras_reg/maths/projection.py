"""Euclidean projections of each row of a matrix."""

from keras_reg import backend
from keras_reg.backend import Tensor, ops
from keras_reg.maths.tensors import dtype_of


@backend.compiled
def l2_ball(rows: Tensor, *, radius: float) -> Tensor:
    """The nearest rows with ‖row‖₂ ≤ radius."""
    length = ops.sqrt(ops.sum(rows * rows, 1, keepdims=True))
    return rows * ops.where(length > radius, radius / length, 1.0)


@backend.compiled
def l1_ball(rows: Tensor, *, radius: float) -> Tensor:
    """The nearest rows with ‖row‖₁ ≤ radius: a soft threshold at the level that spends it all.

    Newton's method on that level (Michelot, 1986) rises to it exactly, in about
    ten passes. On a CPU, a sort takes far longer.
    """
    size = ops.abs(rows)
    if not backend.branches_are_free(rows):
        spent = ops.cumsum(-ops.sort(-size), 1) - radius
        levels = spent / ops.arange(1, rows.shape[1] + 1, dtype=dtype_of(rows))
        return ops.sign(rows) * ops.relu(size - ops.relu(ops.max(levels, 1, True)))

    def refine(level: Tensor, moved: Tensor) -> tuple[Tensor, Tensor]:
        count = ops.sum(ops.cast(size > level, rows.dtype), 1, keepdims=True)
        excess = ops.sum(ops.relu(size - level), 1, keepdims=True) - radius
        higher = level + ops.relu(excess) / ops.maximum(count, 1.0)
        return higher, ops.any(higher > level)

    start = (ops.zeros_like(size[:, :1]), ops.convert_to_tensor(True))
    level, _ = ops.while_loop(lambda level, moved: moved, refine, start)
    return ops.sign(rows) * ops.relu(size - level)


@backend.compiled
def top_k(rows: Tensor, *, k: int) -> Tensor:
    """The nearest rows with at most k non-zeros. Of equal entries, the first are kept."""
    if k >= rows.shape[1]:
        return rows
    size = ops.abs(rows)
    level = backend.kth_largest(size, k)
    above, tied = size > level, size == level
    room = k - ops.sum(ops.cast(above, "int32"), 1, keepdims=True)
    late = tied & (ops.cumsum(ops.cast(tied, "int32"), 1) > room)
    return ops.where((size < level) | late, 0.0, rows)
