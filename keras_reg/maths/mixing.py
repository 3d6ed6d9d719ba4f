"""Mixup and CutMix: one draw for a batch, applied to its inputs, targets and weights.

The *grid* is the run of spatial axes of the input that CutMix cuts. A tensor
that lies on the grid is passed with `start`, the axis at which its grid
begins; `start` is `None` for any other tensor.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from keras_reg import backend
from keras_reg.backend import Tensor, ops
from keras_reg.maths import random
from keras_reg.maths.tensors import as_float, dtype_of, is_float, per_sample, to_dtype, widen

#: The values in a sample from which pasting each box is faster than masking them all.
_LARGE = 2**14


class Mix(NamedTuple):
    """What was drawn for each sample."""

    #: The row it is mixed with. A permutation, without fixed points in a batch of two or more.
    partner: Tensor
    #: λ, the share of the result that is the sample's own.
    share: Tensor
    #: Its weight in the blend outside the box, or `None` if nothing is blended.
    blend: Tensor | None
    #: For each axis that is cut, where the box lies along it. They broadcast to `box`.
    lines: tuple[Tensor, ...]

    @property
    def box(self) -> Tensor:
        """`(batch, *grid)`, true where the partner is pasted, if there are `lines`."""
        return functools.reduce(operator.and_, self.lines)


class Side(NamedTuple):
    """One of the two targets of a mixed sample, with its sample weight and its share."""

    target: Tensor
    weight: Tensor | None
    share: Tensor | None


def draw(
    key: Tensor,
    batch: Tensor,
    grid: Sequence[Tensor | None],
    *,
    mixup_alpha: float | None,
    cutmix_alpha: float | None,
    prob: Tensor,
    switch_prob: float,
) -> Mix:
    """Draws a partner, λ and a box for each sample.

    `grid` has the size of each axis to cut, and `None` for one that the box
    spans whole. A method whose alpha is `None` is off.
    """
    u = random.uniform(key, (3 + len(grid) + random.BETA_ROWS, batch))
    local = batch // backend.shards(batch)
    rows = ops.arange(batch, dtype="int32") % local
    partner = (rows + 1 + random.to_integer(u[0, :1], local - 1)) % local
    cut = u[1] < switch_prob
    alpha = mixup_alpha or cutmix_alpha
    if mixup_alpha and cutmix_alpha:
        alpha = ops.where(cut, cutmix_alpha, mixup_alpha)
    share = random.to_beta(u[-random.BETA_ROWS :], alpha)
    share = ops.where((u[2] < prob) & (partner != rows), share, 1.0)
    if not cutmix_alpha:
        return Mix(partner, share, share, ())
    if not mixup_alpha:
        lines, area = _draw_box(u[3:], 1.0 - share, grid)
        return Mix(partner, 1.0 - area, None, lines)
    lines, area = _draw_box(u[3:], ops.where(cut, 1.0 - share, 0.0), grid)
    blend = ops.where(cut, 1.0, share)
    return Mix(partner, blend - area, blend, lines)


def _draw_box(u: Tensor, wanted: Tensor, grid: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
    """A box of about the `wanted` area, centred anywhere, and its area within the borders."""
    side = wanted ** (1.0 / sum(size is not None for size in grid))
    lines, area = [], 1.0
    for axis, size in enumerate(grid):
        if size is None:
            continue
        length = ops.round(side * as_float(size))
        first = ops.round(u[axis] * as_float(size) - length / 2.0)
        offset = ops.arange(size, dtype="float32") - first[:, None]
        inside = (offset >= 0) & (offset < length[:, None])
        area = area * ops.mean(ops.cast(inside, "float32"), 1)
        lines.append(per_sample(inside[(slice(None), *[None] * axis)], len(grid) + 1))
    return tuple(lines), area


def partners(x: Tensor, partner: Tensor) -> Tensor:
    """The partner's row for each row. Partners lie, and are numbered, within a shard."""
    return backend.by_shard(ops.take_rows, x, partner)


def on_grid(values: Tensor, start: int, rank: int) -> Tensor:
    """Lines up `(batch, *grid)` values with a tensor of `rank` axes."""
    return per_sample(values[(slice(None), *[None] * (start - 1))], rank)


def mix_input(x: Tensor, mix: Mix, start: int | None) -> Tensor:
    """Pastes the box into an input on the grid, and blends any other by λ. Keeps the dtype."""
    # Integers are blended through several float copies.
    rank, parts = len(x.shape), 1 if is_float(x) else 3

    def paste(own: Tensor, partner: Tensor, box: Tensor) -> Tensor:
        return ops.where(box, partners(x, partner), own)

    def blend(own: Tensor, partner: Tensor, share: Tensor, box: Tensor | None = None) -> Tensor:
        own, other = widen(own), widen(partners(x, partner))
        share = ops.cast(share if box is None else ops.where(box, 0.0, share), own.dtype)
        return to_dtype(ops.blend(own, other, share), dtype_of(x))

    if start is None or not mix.lines:
        return backend.in_blocks(blend, x, mix.partner, per_sample(mix.share, rank), parts=parts)
    if backend.shapes_are_free(x) and rank > 2 and x[0].numel() >= _LARGE:
        out = x.clone() if mix.blend is None else mix_input(x, mix._replace(share=mix.blend), None)
        lines = [on_grid(line, start, rank) for line in mix.lines]
        return backend.paste_partners(out, x, mix.partner, lines)
    box = on_grid(mix.box, start, rank)
    if mix.blend is None:
        return backend.in_blocks(paste, x, mix.partner, box)
    return backend.in_blocks(blend, x, mix.partner, per_sample(mix.blend, rank), box, parts=parts)


def sides(y: Tensor, weight: Tensor | None, mix: Mix, start: int | None) -> list[Side]:
    """The targets of the mixed samples. The loss is Σ share · weight · L(target).

    A target on the grid has the box pasted in, as has its weight. Where that
    is all the mixing there is, one side is left, and its share is `None`.
    """
    other = partners(y, mix.partner)
    other_weight = None if weight is None else partners(weight, mix.partner)
    share = mix.share
    if start is not None and mix.lines:
        box = mix.box
        y, share = ops.where(on_grid(box, start, len(y.shape)), other, y), mix.blend
        if weight is not None:
            rank = max(len(weight.shape), len(box.shape))
            other_weight = per_sample(other_weight, rank)
            weight = ops.where(per_sample(box, rank), other_weight, per_sample(weight, rank))
    if share is None:
        return [Side(y, weight, None)]
    return [Side(y, weight, share), Side(other, other_weight, 1.0 - share)]


def side_weight(side: Side) -> Tensor | None:
    """share · weight, in the shape of the weight."""
    if side.weight is None or side.share is None:
        return side.share if side.weight is None else side.weight
    return per_sample(side.share, len(side.weight.shape)) * ops.cast(side.weight, "float32")


def larger_side(own: Side, other: Side) -> Side:
    """For each sample, the side with the larger share, as if nothing were mixed."""
    assert own.share is not None
    keep = own.share >= 0.5
    target, weight = (
        a if a is None else ops.where(per_sample(keep, len(a.shape)), a, b)
        for a, b in ((own.target, other.target), (own.weight, other.weight))
    )
    return Side(target, weight, None)


def merge(both: Sequence[Side], start: int | None) -> tuple[Tensor, Tensor | None]:
    """One target and weight that stand for both sides.

    The weight is Σ share · weight, and the targets are averaged by their parts
    of it. Any loss that is linear in its target then keeps its value.
    """
    if len(both) == 1:
        return both[0].target, both[0].weight
    own, other = both
    rank, total = len(own.target.shape), None
    if own.weight is None:
        part = per_sample(own.share, rank)
    else:
        mine, theirs = side_weight(own), side_weight(other)
        assert mine is not None
        total = mine + theirs
        # Where both weights are 0, the target no longer matters.
        part = ops.where(total == 0, 1.0, ops.divide_no_nan(mine, total))
        part = on_grid(part, start if start and len(part.shape) < rank else 1, rank)
    a, b = widen(own.target), widen(other.target)
    part = ops.cast(part, a.dtype)
    return part * a + (1.0 - part) * b, total
