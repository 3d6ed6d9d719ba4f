"""Policies: tables of operations, from which each image draws one in each round."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from keras_reg.backend import Tensor, ops
from keras_reg.maths import groups, operations, random
from keras_reg.maths.tensors import per_sample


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
