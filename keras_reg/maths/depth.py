"""Which samples go through a residual branch."""

import math
from typing import Any

from keras_reg import backend, checks
from keras_reg.backend import Tensor, ops
from keras_reg.maths import random
from keras_reg.maths.tensors import as_float


def linear_drop_rates(n: int, final_rate: float) -> list[float]:
    """Drop rates that grow with depth: block l of n gets `final_rate · l / n`.

    >>> linear_drop_rates(4, 0.5)
    [0.125, 0.25, 0.375, 0.5]
    """
    n = checks.integer("n", n, 1)
    final_rate = checks.number("final_rate", final_rate, "[0, 1)")
    return [final_rate * (block / n) for block in range(1, n + 1)]


@backend.compiled
def draw_gates(key: Tensor, x: Tensor, *, rate: Tensor) -> Tensor:
    """One independent gate for each row of `x`: 0 with chance `rate`, else 1."""
    return ops.cast(random.uniform(key, ops.shape(x)[:1]) >= rate, "float32")


def draw_subset(key: Tensor, x: Tensor, *, rate: float) -> Any:
    """Chooses the rows of `x` on which a branch runs, and a gate for each.

    With p = 1 − rate there are ⌈batch·p⌉ rows, and at least two where the batch
    has them, since BatchNormalization needs a spread. Gates are 1/p, but the
    last ones close by chance so that each sample is kept with probability p
    exactly, whatever the batch size. Each shard chooses, and numbers, its own rows.
    """
    if backend.shards(x.shape[0]) == 1:
        return _draw_subset(key, x, rate=rate)
    return backend.by_shard(lambda x: _draw_subset(random.replica_key(key), x, rate=rate), x)


@backend.compiled
def _draw_subset(key: Tensor, x: Tensor, *, rate: float) -> tuple[Tensor, Tensor]:
    batch = ops.shape(x)[0]
    if ops.is_tensor(batch):
        dropped = ops.cast(ops.floor(ops.cast(batch, "float64") * rate), "int32")
        size = ops.maximum(batch - dropped, ops.minimum(batch, 2))
    else:
        size = max(batch - math.floor(batch * rate), min(batch, 2))
    bits = random.bits(key, (batch + 1,))
    room = as_float(batch) * (1.0 - rate) - ops.arange(size, dtype="float32")
    gates = ops.cast(random.to_uniform(bits[:1]) < room, "float32") / (1.0 - rate)
    return ops.argsort(bits[1:])[:size], gates
