"""Policies: rounds in which each image gets one operation of the table.

Images are `(batch, height, width, channels)` on a scale of 0 to 255, as
`uint8` or `float32`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras_reg import backend
from keras_reg.backend import Tensor, ops
from keras_reg.maths import geometry, groups, operations, random
from keras_reg.maths.geometry import Sampling
from keras_reg.maths.tensors import dtype_of, least, per_sample, to_dtype, widen


class Entry(NamedTuple):
    """An operation in a policy: its amounts from just above magnitude 0 to 1, and its chance."""

    name: str
    least: float
    most: float
    prob: float = 1.0


class Round(NamedTuple):
    """What was drawn for each image: an index into `names(entries)`, and an amount."""

    choice: Tensor
    amount: Tensor


Entries = tuple[Entry, ...]
#: The values in an image from which a switch for each is faster than groups.
_LARGE = 2**13


def names(entries: Entries) -> list[str]:
    """The operations that a round can draw, those that move pixels first."""
    found = dict.fromkeys([*(entry.name for entry in entries), "identity"])
    return sorted(found, key=lambda name: not operations.moves(name))


def _table(tables: Sequence[Entries]) -> Tensor:
    rows = []
    for entries in tables:
        index = {name: i for i, name in enumerate(names(entries))}
        rows += [
            (
                index[name],
                index["identity"],
                low,
                high - low,
                p,
                operations.OPERATIONS[name].signed * 1,
            )
            for name, low, high, p in entries
        ]
    return ops.constant(tuple(rows), "float32")


def draw(
    key: Tensor,
    batch: Tensor,
    tables: Sequence[Entries],
    *,
    magnitude: Tensor,
    stddev: float = 0.0,
    bins: float = 0,
    prob: Tensor | None = None,
    dealt_once: bool = False,
) -> list[Round]:
    """Draws a round from each table. They are equally long, and each entry is equally likely.

    Magnitudes have normal noise of `stddev`, or take one of `bins` even steps up from 0.
    `prob` multiplies each entry's chance. With `dealt_once`, an image gets the entry at the
    same index in every table.
    """
    rounds, count = len(tables), len(tables[0])
    bits = random.bits(key, (3, rounds, count + batch))
    u = random.to_uniform(bits[1])
    skips = prob is not None or any(entry.prob < 1 for entries in tables for entry in entries)
    hand = groups.deal(
        bits[0, : 1 if dealt_once else rounds], count, u[:, :count] if skips else None
    )
    rows = hand.group + ops.arange(0, rounds * count, count, dtype="int32")[:, None]
    table = ops.reshape(ops.take_rows(_table(tables), ops.reshape(rows, (-1,))), (rounds, -1, 6))
    choice, identity, low, span, chance, signed = ops.unstack(table, 6, 2)
    if skips:
        applied = hand.position < (chance if prob is None else chance * prob)
        choice = ops.where(applied, choice, identity)

    u, level = u[:, count:], magnitude
    if bins:
        level = (u if bins == math.inf else ops.floor(u * bins) / (bins - 1)) * magnitude
    if stddev:
        level = ops.clip(random.to_normal(u) * stddev + level, 0.0, 1.0)
    amount = low * ops.sign(span * 0.0 + level) + span * level
    amount = ops.where(bits[2, :, count:] < 0, amount, amount * (1.0 - 2.0 * signed))
    parts = (ops.cast(choice, "int32"), per_sample(amount, 5))
    return list(map(Round, *(ops.unstack(part, rounds, 0) for part in parts)))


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


def _round(
    images: Tensor, rows: Tensor | None, entries: Entries, drawn: Round, how: Sampling, skips: bool
) -> tuple[Tensor, Tensor]:
    """One round on samples that lie at `rows`. Returns the results, and the rows they lie at."""
    order, batch = names(entries), ops.shape(drawn.choice)[0]

    def job(name: str, x: Tensor, slot: Tensor) -> Tensor:
        return operations.apply(name, x, ops.take_rows(drawn.amount, slot), how)

    def warp(x: Tensor, slot: Tensor) -> Tensor:
        return _warp_each(x, Round(*(ops.take_rows(v, slot) for v in drawn)), order, how, None)

    jobs: list[Callable[..., Tensor]] = [functools.partial(job, name) for name in order]
    slots, homes = groups.split(drawn.choice, _capacities(entries, batch, skips), exact=True)
    warps = sum(map(operations.moves, order))
    if warps > 1 and backend.calls_dominate(images):
        jobs[:warps], slots[:warps] = [warp], [ops.concatenate(slots[:warps])]
    return groups.run(jobs, slots, images, rows), homes


def _goes_one_by_one(images: Tensor) -> bool:
    """Groups would be mostly empty slots in a tiny batch, and large images would leave the cache."""
    batch, *sides = images.shape
    large = None not in sides and math.prod(sides) >= _LARGE
    return backend.FUSES and backend.branches_are_free(images) and (large or (batch or 5) <= 4)


def _one_by_one(
    images: Tensor, rows: Tensor, tables: Sequence[Entries], rounds: Sequence[Round], how: Sampling
) -> Tensor:
    """Takes each of `images[rows]` through all rounds, with a switch for each."""
    order = names(sum(tables, ()))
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


def apply(
    images: Tensor,
    tables: Sequence[Entries],
    rounds: Sequence[Round],
    how: Sampling,
    skips: bool = False,
) -> Tensor:
    """Applies each round, drawn from its table. `skips` says that `draw` was given a `prob`."""
    if _goes_one_by_one(images):
        rows = ops.arange(ops.shape(images)[0], dtype="int32")
        return _one_by_one(images, rows, tables, rounds, how)
    rows = None
    for entries, drawn in zip(tables, rounds, strict=True):
        # The images stay in the order of their groups between rounds, which saves a copy.
        images, rows = _round(images, rows, entries, drawn, how, skips)
    return ops.take_rows(images, rows)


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


def _chains(
    images: Tensor, rows: Tensor, entries: Entries, rounds: Sequence[Round], how: Sampling
) -> Tensor:
    """Takes `images[rows]` through rounds, each of which is drawn for some leading rows."""
    counts = [ops.shape(drawn.choice)[0] for drawn in rounds]
    if _goes_one_by_one(images):
        identity = names(entries).index("identity")
        padded = [
            Round(
                *(
                    ops.pad_with(v, ((0, counts[0] - n), *[(0, 0)] * (len(v.shape) - 1)), identity)
                    for v in drawn
                )
            )
            for drawn, n in zip(rounds, counts, strict=True)
        ]
        return _one_by_one(images, rows, [entries] * len(rounds), padded, how)
    finished = []
    for drawn, going_on in zip(rounds, [*counts[1:], 0], strict=True):
        images, rows = _round(images, rows, entries, drawn, how, False)
        finished.append(ops.take_rows(images, rows[going_on:]))
        rows = rows[:going_on]
    return ops.concatenate(finished[::-1])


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
    results, homes = _chains(images, slots % batch, entries, rounds, how), ops.argsort(slots)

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
