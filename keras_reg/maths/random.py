"""Random numbers as a hash of (seed, step, position).

`keras.random` accepts a tensor seed on JAX only, reads the seed back to the
host on PyTorch, and there gives seed n+1 the draws of seed n one step later.
An integer hash has none of these faults, and draws the same numbers on every
backend and device.
"""

import functools
import hashlib
import math
import operator
from collections.abc import Sequence

from keras_reg import backend
from keras_reg.backend import Tensor, ops
from keras_reg.maths.tensors import as_float

# Odd multipliers as signed 32-bit integers: 2^32/φ and MurmurHash3's two.
_GOLDEN, _MIX_1, _MIX_2 = -0x61C88647, -0x7A143595, -0x3D4D51CB
_GAMMA_TRIES = 5
#: Rows of uniform numbers that `to_log_gamma` and `to_beta` consume.
GAMMA_ROWS = 2 * _GAMMA_TRIES + 1
BETA_ROWS = 2 * GAMMA_ROWS


def child_seed(seed: int, label: object) -> int:
    """Derives a seed in [0, 2^31) that is unrelated to that of any other label."""
    digest = hashlib.blake2b(f"{seed}/{label}".encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1


def child_key(key: Tensor, index: int) -> Tensor:
    """A key for the same step, whose draws are unrelated to those of `key` or any other index."""
    # Multiplied, so that the child of a child is not the key itself.
    factor = ops.constant((_GOLDEN, 1), "int32")
    return (key ^ ops.constant(((index + 1) * _MIX_1 % 2**31, 0), "int32")) * factor


def replica_key(key: Tensor) -> Tensor:
    """The key of this replica or shard. That of the first is `key` itself."""
    replica = backend.replica()
    if replica is None:
        return key
    mixed = ops.constant((_MIX_2, 0), "int32") * ops.cast(ops.convert_to_tensor(replica), "int32")
    return key ^ _fold(mixed, 15)


def _fold(x: Tensor, shift: int) -> Tensor:
    # The mask undoes the sign extension; not every backend has unsigned integers.
    high = ops.right_shift(x, shift)
    high &= (1 << (32 - shift)) - 1
    high ^= x
    return high


def _hash(x: Tensor, key: Tensor) -> Tensor:
    seed, step = key[:1], key[1:]
    # Eager PyTorch does these in place.
    x ^= seed
    x *= _GOLDEN
    x = _fold(x, 16)
    x += seed + step * _MIX_2
    for factor, shift in ((_MIX_1, 13), (_MIX_2, 16)):
        x *= factor
        x = _fold(x, shift)
    x *= _MIX_1
    return x


def bits(key: Tensor, shape: Sequence[Tensor], first_row: Tensor | None = None) -> Tensor:
    """Random `int32` values, all distinct, from the `int32` pair (seed, step).

    With `first_row`, they are the rows from there on of a larger draw.
    """
    row = functools.reduce(operator.mul, shape[1:], 1)
    x = ops.arange(shape[0] * row, dtype="int32")
    if first_row is not None:
        x += first_row * row
    return ops.reshape(backend.with_operators(_hash, x, key), tuple(shape))


def to_uniform(random_bits: Tensor) -> Tensor:
    """Maps `bits` to `float32` in (0, 1), with neither end."""
    return ops.cast(ops.right_shift(random_bits, 9), "float32") * 2.0**-23 + (0.5 + 2.0**-24)


def uniform(key: Tensor, shape: Sequence[Tensor]) -> Tensor:
    """Uniform `float32` values in (0, 1)."""
    return to_uniform(bits(key, shape))


def to_normal(u: Tensor) -> Tensor:
    """Maps uniform values to standard normal ones."""
    return ops.erfinv(2.0 * u - 1.0) * math.sqrt(2.0)


def to_integer(u: Tensor, count: Tensor) -> Tensor:
    """Maps uniform values to `int32` in [0, count)."""
    return ops.cast(u * as_float(count), "int32")


def to_interval(u: Tensor, interval: Sequence[float]) -> Tensor:
    """Maps uniform values to uniform ones between two bounds."""
    return u * (interval[1] - interval[0]) + interval[0]


def first_true(accepted: Tensor) -> Tensor:
    """1.0 at the first true value along axis 0, and 0.0 elsewhere."""
    return ops.cast(accepted & (ops.cumsum(ops.cast(accepted, "int32"), axis=0) == 1), "float32")


def to_log_gamma(u: Tensor, alpha: Tensor) -> Tensor:
    """Maps uniform values of shape `(GAMMA_ROWS, ...)` to log Gamma(α) draws, plus a constant.

    It uses Marsaglia and Tsang's method for shape α+1, times U^(1/α). A try succeeds 95% of
    the time or more, so five fixed tries stand in for the loop, which would not compile
    everywhere. The draws stay logarithms since at small alpha they underflow, even in float32.
    """
    d = alpha + 2.0 / 3.0
    z = to_normal(u[:_GAMMA_TRIES])
    log_v = 3.0 * ops.log(ops.clip(1.0 + z * (9.0 * d) ** -0.5, 1e-30, 1e30))
    log_u = ops.log(u[_GAMMA_TRIES:])
    accepted = log_u[1:] < 0.5 * z * z + d * (1.0 - ops.exp(log_v) + log_v)
    return ops.sum(first_true(accepted) * log_v, axis=0) + log_u[0] / alpha


def to_beta(u: Tensor, alpha: Tensor) -> Tensor:
    """Maps uniform values of shape `(BETA_ROWS, n)` to n draws from Beta(α, α)."""
    log_gamma = to_log_gamma(ops.reshape(u, (GAMMA_ROWS, 2, -1)), alpha)
    return ops.sigmoid(log_gamma[0] - log_gamma[1])
