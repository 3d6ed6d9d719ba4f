"""Gives each sample one of several jobs, at the cost of that job alone.

Compiled code needs static shapes, so each job's group has a fixed capacity. The draws
here give every sample its exact chances and still never fill a group past that.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras_reg.backend import Tensor, ops
from keras_reg.maths import random
from keras_reg.maths.tensors import as_float, least, whole


class Hand(NamedTuple):
    """Where `deal` put each sample, as `(rounds, batch)`."""

    group: Tensor
    #: Uniform in [0, 1), and evenly spaced within a group. `None` unless asked for.
    position: Tensor | None


def ceil_div(a: Tensor, b: int) -> Tensor:
    """⌈a / b⌉."""
    return (a + b - 1) // b


def deal(bits: Tensor, count: int, u: Tensor | None = None) -> Hand:
    """Deals shuffled samples to `count` shuffled groups, so none gets over ⌈batch / count⌉.

    `bits` are random, as `(rounds, count + batch)`; with one row, all rounds share their
    groups. `u` is uniform, as `(rounds, count)`, and asks for positions.
    """
    ranks = ops.argsort(bits[:, count:], axis=-1)
    batch, seats = ops.shape(ranks)[1], ranks % count

    def by_seat(values: Tensor) -> Tensor:
        first = ops.arange(0, values.shape[0] * count, count, dtype="int32")[:, None]
        found = ops.take_rows(ops.reshape(values, (-1,)), ops.reshape(seats + first, (-1,)))
        return ops.reshape(found, (values.shape[0], -1))

    group = by_seat(ops.argsort(bits[:, :count], axis=-1))
    if u is None:
        return Hand(group, None)
    spread = as_float(ranks // count) / as_float(ceil_div(batch - seats, count)) + by_seat(u)
    return Hand(group, spread - ops.floor(spread))


def capacity(size: Tensor, chance: float) -> Tensor:
    """The most samples, of a group of up to `size`, with a `position` in an interval that long."""
    if chance in (0, 1):
        return size * int(chance)
    # The margin covers rounding in `position`.
    return least(whole(as_float(size) * (chance + 1e-6)) + 1, size)


def choose(key: Tensor, batch: Tensor, chances: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Each sample's job, drawn with `chances`, and the capacity that each job needs."""
    bits = random.bits(key, (1, 1 + batch))
    positions: Tensor = deal(bits, 1, random.to_uniform(bits[:, :1])).position
    where = positions[0]
    choice = ops.zeros((batch,), "int32")
    for edge in itertools.accumulate(chances[:-1]):
        choice = choice + ops.cast(where >= edge, "int32")
    return choice, [batch if ops.is_tensor(p) else capacity(batch, p) for p in chances]


def split_exactly(choice: Tensor, jobs: int) -> tuple[list[Tensor], Tensor]:
    """`split` without spare slots, where `shapes_are_free`."""
    order = ops.argsort(choice)
    return list(order.split(ops.count(choice, jobs).tolist())), ops.argsort(order)


def split(choice: Tensor, capacities: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """The samples for each job, and each sample's row once their results are joined.

    Spare slots hold other samples, whose results are never read.
    """
    batch, jobs = ops.shape(choice)[0], len(capacities)
    # Ties are broken, since spare slots must be the same on every backend.
    order = ops.argsort(choice * batch + ops.arange(batch, dtype="int32"))
    ahead = choice < ops.arange(jobs, dtype="int32")[:, None]
    starts = ops.cast(ops.sum(ops.cast(ahead, "int32"), 1), "int32")
    slots = [
        ops.take_rows(order, (starts[job : job + 1] + ops.arange(size, dtype="int32")) % batch)
        for job, size in enumerate(capacities)
    ]
    bases = ops.constant((0, *itertools.accumulate(capacities[:-1])), "int32")
    return slots, ops.argsort(order) + ops.take_rows(bases - starts, choice)


def run(
    jobs: Sequence[Callable[..., Tensor]], slots: Sequence[Tensor], x: Tensor, rows: Tensor | None
) -> Tensor:
    """Joins `job(x[samples], samples)` over the jobs. Sample i lies at `x[rows[i]]`, or `x[i]`."""
    return ops.concatenate(
        [
            job(ops.take_rows(x, slot if rows is None else ops.take_rows(rows, slot)), slot)
            for job, slot in zip(jobs, slots, strict=True)
            if slot.shape[0] != 0
        ]
    )
