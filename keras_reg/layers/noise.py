"""Layers that add noise."""

from typing import Any

from keras_reg import backend, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.layers.base import RandomLayer, register
from keras_reg.maths import random


@backend.compiled
def _draw_noise(key: Tensor, like: Tensor, *, stddev: Tensor) -> Tensor:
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

    def __init__(self, stddev: schedules.Strength, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(seed, **kwargs)
        self.stddev = schedules.check("stddev", stddev)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        inputs = ops.cast(inputs, self.compute_dtype)
        if not training or self.stddev == 0:
            return inputs
        stddev = self.read(self.stddev)
        return inputs + _draw_noise(self.next_key(), ops.stop_gradient(inputs), stddev=stddev)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
