"""Work on some rows or on boxes alone, which eager PyTorch can do where `shapes_are_free`."""

import functools
from collections.abc import Callable, Iterable, Sequence

from keras_reg.backend.execution import BLOCK_VALUES
from keras_reg.backend.primitives import NAME, Tensor

if NAME == "torch":
    import torch


Job = Callable[[Tensor, Tensor], Tensor]


def update_rows(x: Tensor, rows: Tensor, jobs: Iterable[tuple[Job, Tensor]]) -> Tensor:
    """`y = x[rows]` after `y[chosen] = job(y[chosen], chosen)` for each job and its choice.

    A row stays where it was computed until the end, and a job runs in blocks that fit the cache.
    """
    each = x.unbind()
    found = [each[i] for i in rows.tolist()]
    for job, chosen in jobs:
        for block in chosen.split(max(1, BLOCK_VALUES // each[0].numel())) if len(chosen) else ():
            where = block.tolist()
            results = job(torch.stack([found[i] for i in where]), block).unbind()
            for i, result in zip(where, results, strict=True):
                found[i] = result
    return torch.stack(found)


def flip_chosen(images: Tensor, axis: int, flags: Tensor) -> Tensor:
    """Reverses an axis in the images whose flag is true."""
    flags = flags.flatten().tolist()
    if images[0].numel() >= BLOCK_VALUES // 64:
        return torch.stack(
            [x.flip(axis - 1) if f else x for x, f in zip(images, flags, strict=True)]
        )
    rows = torch.tensor([i + len(flags) * flag for i, flag in enumerate(flags)])
    return torch.cat([images, images.flip(axis)]).index_select(0, rows)


def _slices(box: Sequence[Tensor]) -> list[tuple[int, slice, slice]]:
    sides = torch.stack(list(box), -1).reshape(-1, 4).int().tolist()
    return [(i, slice(y, y + h), slice(x, x + w)) for i, (y, x, h, w) in enumerate(sides) if h]


def resize_boxes(images: Tensor, box: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    """`geometry.resize` of `uint8` or float images, where `shapes_are_free`."""
    resize = functools.partial(torch.nn.functional.interpolate, mode="bilinear", antialias=True)
    planes = images.permute(0, 3, 1, 2)
    parts = [resize(planes[i : i + 1, :, y, x], tuple(size)) for i, y, x in _slices(box)]
    return torch.cat(parts).permute(0, 2, 3, 1).contiguous()


def paste_boxes(images: Tensor, box: Sequence[Tensor], values: Tensor) -> Tensor:
    """`geometry.paste`, where `shapes_are_free`."""
    out, values = images.clone(), values.expand_as(images)
    for where in _slices(box):
        out[where] = values[where]
    return out


def paste_partners(out: Tensor, x: Tensor, partner: Tensor, lines: Sequence[Tensor]) -> Tensor:
    """Copies `x[partner]` into `out` where all `lines` are true. Each is one run along an axis."""
    boxes, empty = [[slice(None)] * x.ndim for _ in range(len(x))], set()
    for line in lines:
        axis, run = max(range(1, x.ndim), key=line.size), line.flatten(1).int()
        for i, (first, length) in enumerate(torch.stack([run.argmax(1), run.sum(1)], 1).tolist()):
            if not length:
                empty.add(i)
            elif length < run.shape[1]:
                boxes[i][axis] = slice(first, first + length)
    for i, j in enumerate(partner.tolist()):
        if i not in empty:
            out[(i, *boxes[i][1:])] = x[(j, *boxes[i][1:])]
    return out
