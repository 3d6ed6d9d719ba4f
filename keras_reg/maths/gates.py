"""Hard-concrete gates (Louizos, Welling and Kingma, 2018), each with a location log α.

A gate is a relaxed coin flip, stretched to (−0.1, 1.1) and clipped to [0, 1],
so that it is exactly 0 or 1 with a probability that has a gradient.
"""

import math

from keras_reg.backend import Tensor, ops

_LOW, _HIGH = -0.1, 1.1


def fixed(log_alpha: Tensor) -> Tensor:
    """The gates at inference: 0 below log α = −log 11, and 1 above log 11."""
    return ops.clip(ops.sigmoid(log_alpha) * (_HIGH - _LOW) + _LOW, 0.0, 1.0)


def sample(log_alpha: Tensor, u: Tensor, temperature: float) -> Tensor:
    """The gates in training, given uniform values."""
    return fixed((ops.log(u / (1.0 - u)) + log_alpha) / temperature)


def expected_count(log_alpha: Tensor, temperature: float) -> Tensor:
    """How many gates `sample` leaves above zero, on average."""
    return ops.sum(ops.sigmoid(log_alpha - temperature * math.log(-_LOW / _HIGH)))
