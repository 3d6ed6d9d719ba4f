"""Layers that add noise."""

from typing import Any

from keras_reg import backend, checks
from keras_reg.backend import Tensor, ops
from keras_reg.layers.base import RandomLayer, register
from keras_reg.maths import random


@backend.compiled
def _draw_noise(key: Tensor, like: Tensor, *, stddev: float) -> Tensor:
    def draw(block: Tensor, rows: Tensor) -> Tensor:
        u = random.to_uniform(random.bits(key, ops.shape(block), rows[:1]))
        return ops.cast(random.to_normal(u) * stddev, like.dtype)

    return backend.in_blocks(draw, like, ops.arange(ops.shape(like)[0], dtype="int32"))


@register
class GaussianNoise(RandomLayer):
    """Adds noise from N(0, stddev²) to each value in training; the identity at inference.

    Args:
        stddev: Standard deviation, in the units of the input. It may exceed 1.
        seed: Integer that makes the draws repeatable.
    """

    arguments = ("stddev",)

    def __init__(self, stddev: float, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(seed, **kwargs)
        self.stddev = checks.number("stddev", stddev, "[0, inf)")

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        inputs = ops.cast(inputs, self.compute_dtype)
        if not training or self.stddev == 0:
            return inputs
        return inputs + _draw_noise(self.next_key(), ops.stop_gradient(inputs), stddev=self.stddev)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
