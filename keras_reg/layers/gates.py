"""L0 regularization: learned gates on features or channels."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_reg import checks, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.layers.base import RandomLayer, register
from keras_reg.maths import gates, random

# The weight is log α / 10. Adam moves a weight by about the learning rate a step, so at 1e-3
# log α itself would need 5,000 steps to go from open to closed.
_GAIN = 10.0
_START, _LIMIT = 2.5, 5.0


class _StayResponsive(keras.constraints.Constraint):
    """Bounds log α, so that a gate is still sampled on both sides and can change its mind."""

    def __call__(self, w: Tensor) -> Tensor:
        return ops.clip(ops.convert_to_tensor(w), -_LIMIT / _GAIN, _LIMIT / _GAIN)


@register
class L0Gate(RandomLayer):
    """Multiplies each feature or channel by a learned gate, and pays for each gate that is open.

    In training each sample draws hard-concrete gates in [0, 1], and the layer
    adds `strength` times the expected number of non-zero gates to the loss. At
    inference the gates are fixed, and the closed ones are exactly zero. They
    start fully open.

    Args:
        strength: The loss that one open gate is worth.
        axis: The axis of the features. All positions share their gates.
        temperature: Lower values draw gates closer to 0 and 1.
        seed: Integer that makes the draws repeatable.
    """

    arguments = ("strength", "axis", "temperature")

    def __init__(
        self,
        strength: schedules.Strength,
        *,
        axis: int = -1,
        temperature: float = 2 / 3,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, **kwargs)
        self.strength = schedules.check("strength", strength)
        self.axis = checks.feature_axis(axis)
        self.temperature = checks.number("temperature", temperature, "(0, 1]")

    def build(self, input_shape: Any) -> None:
        size = input_shape[checks.feature_axis(self.axis, input_shape)]
        if size is None:
            raise checks.invalid("axis", f"an axis of known size in {input_shape}", self.axis)
        self.input_spec = keras.InputSpec(axes={self.axis: size})
        self.location = self.add_weight(
            name="location",
            shape=(size,),
            initializer=keras.initializers.Constant(_START / _GAIN),
            constraint=_StayResponsive(),
            autocast=False,
        )

    @property
    def log_alpha(self) -> Tensor:
        """The log-odds of each gate."""
        if not self.built:
            raise ValueError(
                f"{self.name} has no gates yet, since it was never called. Where `regularize` "
                "gates several layers, their gates are in the `gates` of the model it returns."
            )
        return ops.cast(self.location.value, "float32") * _GAIN

    def values(self) -> np.ndarray[Any, Any]:
        """The gates at inference."""
        return np.asarray(ops.convert_to_numpy(gates.fixed(self.log_alpha)))

    def kept(self, names: Sequence[Any] | None = None) -> list[Any]:
        """The indices of the features whose gate is not zero at inference, or their `names`."""
        values = self.values()
        items = list(range(len(values)) if names is None else names)
        if len(items) != len(values):
            raise checks.invalid("names", f"one name for each of {len(values)} features", names)
        return [item for item, value in zip(items, values, strict=True) if value > 0]

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        log_alpha = self.log_alpha
        self.add_loss(self.read(self.strength) * gates.expected_count(log_alpha, self.temperature))
        if training and self.trainable:
            u = random.uniform(self.next_key(), (ops.shape(inputs)[0], log_alpha.shape[0]))
            drawn = gates.sample(log_alpha, u, self.temperature)
        else:
            drawn = gates.fixed(log_alpha)[None]
        rank = len(inputs.shape)
        index = [slice(None) if axis in (0, self.axis % rank) else None for axis in range(rank)]
        dtype = self.compute_dtype
        return ops.cast(inputs, dtype) * ops.cast(drawn, dtype)[tuple(index)]

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def saved_weights(self) -> list[keras.Variable]:
        return [self.location]

    def stock_call(self, inputs: Any, name: str) -> Any:
        # A frozen BatchNormalization at its initial statistics is a scale along one axis.
        scale = keras.layers.BatchNormalization(
            self.axis,
            epsilon=1e-12,
            center=False,
            trainable=False,
            name=name,
            dtype=self.dtype_policy.name,
        )
        outputs = scale(inputs)
        scale.gamma.assign(self.values())
        return outputs
