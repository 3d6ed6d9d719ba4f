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


def paste_partners(out: Tensor, x: Tensor, partner: Tensor, box: Tensor) -> Tensor:
    """`where(box, x[partner], out)`, in place, for a mask of one box in each row."""
    axes, sides = range(1, box.ndim), []
    for axis in axes:
        line = box.view(torch.uint8).amax([a for a in axes if a != axis])
        first, length = line.argmax(1), line.sum(1) * (x.shape[axis] // box.shape[axis])
        sides.append(map(slice, first.tolist(), (first + length).tolist()))
    for i, (j, *where) in enumerate(zip(partner.tolist(), *sides, strict=True)):
        out[(i, *where)] = x[(j, *where)]
    return out
