"""Applies the rounds that a policy drew, by the route that is fastest where it runs.

Images are `(batch, height, width, channels)` on a scale of 0 to 255, as
`uint8` or `float32`. All routes give the same result.
"""

import functools
import math
from collections.abc import Iterator, Sequence

from keras_reg import backend
from keras_reg.backend import Tensor, ops
from keras_reg.backend.eager import Job
from keras_reg.maths import geometry, groups, operations, random
from keras_reg.maths.geometry import Sampling
from keras_reg.maths.policy import Entries, Round, draw, names
from keras_reg.maths.tensors import dtype_of, is_float, least, per_sample, to_dtype, widen

#: The values in an image from which they go faster apart than in one array of groups.
_LARGE = 2**13


def apply(
    images: Tensor,
    tables: Sequence[Entries],
    rounds: Sequence[Round],
    how: Sampling,
    skips: bool = False,
    rows: Tensor | None = None,
) -> Tensor:
    """Applies each round, drawn from its table. `skips` says that `draw` was given a `prob`.

    With `rows` it works on `images[rows]`, and later rounds may cover fewer, leading, rows.
    """
    shrinks = rows is not None
    rows = ops.arange(ops.shape(images)[0], dtype="int32") if rows is None else rows
    batch, *sides = images.shape
    # Groups would be mostly empty slots in a tiny batch, and large images would leave the cache.
    sparse = (batch or 5) <= 4 or (None not in sides and math.prod(sides) >= _LARGE)
    exact = backend.shapes_are_free(images)
    if sparse and exact:
        return backend.update_rows(images, rows, _exact_jobs(images, tables, rounds, how))
    may_loop = backend.LOOPS_HAVE_GRADIENTS or not is_float(images)
    if sparse and may_loop and backend.branches_are_free(images):
        return _one_by_one(images, rows, tables, rounds, how)
    finished = []
    for entries, drawn in zip(tables, rounds, strict=True):
        if shrinks:
            count = ops.shape(drawn.choice)[0]
            finished.append(ops.take_rows(images, rows[count:]))
            rows = rows[:count]
        # The images stay in the order of their groups between rounds, which saves a copy.
        if exact:
            slots, homes = groups.split_exactly(drawn.choice, len(names(entries)))
        else:
            capacities = _capacities(entries, ops.shape(rows)[0], skips)
            slots, homes = groups.split(drawn.choice, capacities)
        images, rows = groups.run(*_jobs(images, entries, drawn, how, slots), images, rows), homes
    last = ops.take_rows(images, rows)
    return ops.concatenate([last, *finished[::-1]]) if shrinks else last


def _capacities(entries: Entries, batch: Tensor, may_skip: bool) -> list[Tensor]:
    size, found = groups.ceil_div(batch, len(entries)), dict.fromkeys(names(entries), 0)
    for entry in entries:
        found[entry.name] += groups.capacity(size, entry.prob)
        found["identity"] += groups.capacity(size, 1.0 if may_skip else 1.0 - entry.prob)
    return [least(n, batch) for n in found.values()]


def _warp_each(
    images: Tensor, drawn: Round, order: Sequence[str], how: Sampling, frame: geometry.Size | None
) -> Tensor:
    """Gives each image the warp that it drew, if any, in one pass."""
    warps = list(filter(operations.moves, order))
    chosen = per_sample(drawn.choice == ops.arange(len(warps), dtype="int32")[:, None], 5)
    amounts = ops.unstack(ops.where(chosen, drawn.amount, 0.0), len(warps), 0)
    return geometry.warp(images, how, frame, **dict(zip(warps, amounts, strict=True)))


def _jobs(
    images: Tensor, entries: Entries, drawn: Round, how: Sampling, slots: Sequence[Tensor]
) -> tuple[list[Job], list[Tensor]]:
    """A function of (images, samples) for each group, and the samples that each takes."""
    order, slots = names(entries), list(slots)

    def job(name: str, x: Tensor, slot: Tensor) -> Tensor:
        return operations.apply(name, x, ops.take_rows(drawn.amount, slot), how)

    def warp(x: Tensor, slot: Tensor) -> Tensor:
        return _warp_each(x, Round(*(ops.take_rows(v, slot) for v in drawn)), order, how, None)

    jobs: list[Job] = [functools.partial(job, name) for name in order]
    warps = sum(map(operations.moves, order))
    if warps > 1 and backend.calls_dominate(images):
        jobs[:warps], slots[:warps] = [warp], [ops.concatenate(slots[:warps])]
    return jobs, slots


def _exact_jobs(
    images: Tensor, tables: Sequence[Entries], rounds: Sequence[Round], how: Sampling
) -> Iterator[tuple[Job, Tensor]]:
    """The jobs of all rounds, in groups without spare slots, and none for the identity."""
    for entries, drawn in zip(tables, rounds, strict=True):
        order = names(entries)
        slots, _ = groups.split_exactly(drawn.choice, len(order))
        slots[order.index("identity")] = slots[0][:0]
        yield from zip(*_jobs(images, entries, drawn, how, slots), strict=True)


def _padded(rows: Tensor, entries: Entries, drawn: Round) -> Round:
    """A round for all `rows`, in which those that it does not cover stay as they are."""
    more = (0, ops.shape(rows)[0] - ops.shape(drawn.choice)[0])
    choice = ops.pad_with(drawn.choice, (more,), names(entries).index("identity"))
    return Round(choice, ops.pad_with(drawn.amount, (more, *[(0, 0)] * 3), 0))


def _one_by_one(
    images: Tensor, rows: Tensor, tables: Sequence[Entries], rounds: Sequence[Round], how: Sampling
) -> Tensor:
    """Takes each of `images[rows]` through all rounds, with a switch for each."""
    order, rounds = (
        names(sum(tables, ())),
        list(map(functools.partial(_padded, rows), tables, rounds)),
    )
    choices = [
        ops.take_rows(ops.constant(tuple(map(order.index, names(entries))), "int32"), drawn.choice)
        for entries, drawn in zip(tables, rounds, strict=True)
    ]

    def step(image: Tensor, drawn: Sequence[Tensor]) -> Tensor:
        jobs = [functools.partial(operations.apply, op, image, drawn[1][None], how) for op in order]
        return ops.switch(drawn[0], jobs)

    def augment(sample: Sequence[Tensor]) -> Tensor:
        return ops.fold(step, ops.take_rows(images, sample[0][None]), sample[1:])[0]

    amounts = ops.stack([drawn.amount for drawn in rounds], 1)
    return ops.map_rows(augment, (rows, ops.stack(choices, 1), amounts), images.dtype)


@backend.compiled
def follow(
    masks: Tensor,
    images: Tensor,
    rounds: Sequence[Round],
    *,
    tables: Sequence[Entries],
    fill: float,
) -> Tensor:
    """Moves masks as `apply` moves their images."""
    frame, how = tuple(ops.shape(images)[1:3]), Sampling(fill=(fill,))
    for entries, drawn in zip(tables, rounds, strict=True):
        if operations.moves(names(entries)[0]):
            masks = _warp_each(masks, drawn, names(entries), how, frame)
    return masks


def augmix(
    key: Tensor,
    images: Tensor,
    entries: Entries,
    how: Sampling,
    severity: Tensor,
    chains: int,
    depths: tuple[int, int],
    alpha: float,
) -> Tensor:
    """m·x + (1 − m)·Σ wᵢ·chainᵢ(x), with m ~ Beta(α, α) and w ~ Dirichlet(α).

    A chain's depth is uniform over `depths`, and each magnitude uniform up to `severity`.
    """
    batch, kinds = ops.shape(images)[0], depths[1] - depths[0] + 1
    # The chains lie in random slots, deepest first, so each round runs on the leading rows.
    size = groups.ceil_div(batch * chains, kinds)
    slots = ops.argsort(random.bits(random.child_key(key, 0), (size * kinds,)))
    counts = [size * min(kinds, depths[1] - depth) for depth in range(depths[1])]
    rounds = [
        draw(random.child_key(key, i + 1), count, [entries], magnitude=severity, bins=math.inf)[0]
        for i, count in enumerate(counts)
    ]
    results = apply(images, [entries] * len(rounds), rounds, how, rows=slots % batch)
    homes = ops.argsort(slots)

    u = random.uniform(key, (random.GAMMA_ROWS, chains + 2, batch))
    gammas = random.to_log_gamma(u, alpha)
    own = ops.sigmoid(gammas[0] - gammas[1])
    weights = ops.transpose(ops.softmax(gammas[2:], axis=0) * (1.0 - own))
    homes = ops.transpose(ops.reshape(homes[: batch * chains], (chains, batch)))

    def blend(x: Tensor, own: Tensor, weights: Tensor, homes: Tensor) -> Tensor:
        total, weights = widen(x) * per_sample(own, 4), per_sample(weights, 5)
        for i in range(chains):
            total = total + widen(ops.take_rows(results, homes[:, i])) * weights[:, i]
        return to_dtype(total, dtype_of(images))

    return backend.in_blocks(blend, images, own, weights, homes)
