"""Layers that add noise to activations or weights, or drop parts of a feature map."""

from typing import Any

import keras

from keras_reg import checks, inspection, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.layers.base import RandomLayer, register
from keras_reg.layers.wrapping import WrappingLayer
from keras_reg.maths import noise, norms, random
from keras_reg.maths.tensors import dtype_of, is_float, widen


def _shared(axes: tuple[int, ...] | None, shape: Any) -> tuple[int, ...]:
    checks.axes_fit("shared_axes", axes, axes or (), shape)
    return tuple(axis % len(shape) for axis in axes or ())


@register
class GaussianNoise(RandomLayer):
    """Adds noise from N(0, stddev²) to each value in training; the identity at inference.

    Args:
        stddev: Standard deviation, in the units of the input. It may exceed 1.
        seed: Integer that makes the draws repeatable.
        relative: Whether `stddev` is in units of each feature's standard
            deviation, over the batch and all positions.
        axis: The axis of the features, for `relative`.
        shared_axes: Axes along which one draw serves all values.
    """

    arguments = ("stddev", "relative", "axis", "shared_axes")

    def __init__(
        self,
        stddev: schedules.Strength,
        seed: int | None = None,
        *,
        relative: bool = False,
        axis: int = -1,
        shared_axes: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, **kwargs)
        self.stddev = schedules.check("stddev", stddev)
        self.relative = checks.boolean("relative", relative)
        self.axis = checks.feature_axis(axis)
        self.shared_axes = None if shared_axes is None else checks.axes("shared_axes", shared_axes)

    def _pooled_axes(self, shape: Any) -> tuple[int, ...]:
        if len(shape) == 1:
            return (0,)
        return norms.other_axes((checks.feature_axis(self.axis, shape),), len(shape))

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        inputs = ops.cast(inputs, self.compute_dtype)
        if not training or self.stddev == 0:
            return inputs
        stddev, shared = self.read(self.stddev), _shared(self.shared_axes, inputs.shape)
        draws = noise.normal(
            self.next_key(), ops.stop_gradient(inputs), stddev=stddev, shared=shared
        )
        if self.relative:
            # With its gradient, or a model would grow its activations to outrun the noise.
            spread = noise.spread(inputs, self._pooled_axes(inputs.shape))
            draws = draws * ops.cast(spread, inputs.dtype)
        return inputs + draws

    def compute_output_shape(self, input_shape: Any) -> Any:
        _shared(self.shared_axes, input_shape)
        self._pooled_axes(input_shape)
        return input_shape


@register
class GaussianDropout(RandomLayer):
    """Multiplies each value by a draw from N(1, rate / (1 − rate)) in training.

    That is the mean and variance of dropout at `rate`. It is the identity at inference.

    Args:
        rate: In [0, 1).
        seed: Integer that makes the draws repeatable.
        shared_axes: Axes along which one draw serves all values.
    """

    arguments = ("rate", "shared_axes")

    def __init__(
        self,
        rate: schedules.Strength,
        seed: int | None = None,
        *,
        shared_axes: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, **kwargs)
        self.rate = schedules.check("rate", rate, "[0, 1)")
        self.shared_axes = None if shared_axes is None else checks.axes("shared_axes", shared_axes)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        inputs = ops.cast(inputs, self.compute_dtype)
        if not training or self.rate == 0:
            return inputs
        rate, shared = (
            self.read(self.rate, schedules.MAX_RATE),
            _shared(self.shared_axes, inputs.shape),
        )
        stddev, like = (rate / (1.0 - rate)) ** 0.5, ops.stop_gradient(inputs)
        return inputs * (noise.normal(self.next_key(), like, stddev=stddev, shared=shared) + 1.0)

    def compute_output_shape(self, input_shape: Any) -> Any:
        _shared(self.shared_axes, input_shape)
        return input_shape


@register
class DropBlock(RandomLayer):
    """Zeroes random blocks of each channel in training, and scales the rest by 1 / (1 − rate).

    It takes signals, images and volumes, and is the identity at inference.

    Args:
        rate: Chance that a value is dropped, in [0, 1). It is the same at the borders.
        block_size: The side of a block, or one for each spatial axis. 1 is plain dropout.
        data_format: `"channels_last"` or `"channels_first"`.
        seed: Integer that makes the draws repeatable.
    """

    arguments = ("rate", "block_size", "data_format")

    def __init__(
        self,
        rate: schedules.Strength,
        block_size: int | tuple[int, ...],
        *,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, **kwargs)
        self.rate = schedules.check("rate", rate, "[0, 1)")
        sides = checks.sequence(block_size) or [block_size]
        self.block_size = tuple(checks.integer("block_size", side, 1) for side in sides)
        self.data_format = checks.data_format(data_format)

    def _sizes(self, shape: Any) -> tuple[int, ...]:
        """The block's extent on each axis of the inputs."""
        if self.block_size == (1,):
            return (1,) * len(shape)
        last, count = self.data_format == "channels_last", len(shape) - 2
        if count < 1:
            raise ValueError(
                f"DropBlock needs a spatial axis, but the inputs have shape {tuple(shape)}. For "
                "tabular data use Dropout."
            )
        if len(self.block_size) not in (1, count):
            expected = f"one size, or one for each spatial axis of shape {tuple(shape)}"
            raise checks.invalid("block_size", expected, self.block_size)
        sides = tuple(self.block_size) * (count // len(self.block_size))
        spatial = shape[1:-1] if last else shape[2:]
        sides = tuple(min(side, size or side) for side, size in zip(sides, spatial, strict=True))
        return (1, *sides, 1) if last else (1, 1, *sides)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        inputs, sizes = ops.cast(inputs, self.compute_dtype), self._sizes(inputs.shape)
        if not training or self.rate == 0:
            return inputs
        rate, like = self.read(self.rate, schedules.MAX_RATE), ops.stop_gradient(inputs)
        return inputs * noise.block_gates(self.next_key(), like, rate=rate, sizes=sizes)

    def compute_output_shape(self, input_shape: Any) -> Any:
        self._sizes(input_shape)
        return input_shape


class _Kept:
    """Holds tensors where Keras does not track them."""

    losses: Any = None


@register
class WeightNoise(WrappingLayer):
    """Runs `layer` in training with N(0, stddev²) added to each of its trainable weights.

    One draw serves the whole batch. The stored weights never change, and at
    inference it is `layer`. Further call arguments go to `layer`.

    Args:
        layer: Any layer or model.
        stddev: Standard deviation, in the units of the weights.
        seed: Integer that makes the draws repeatable.
    """

    arguments = ("stddev",)
    wrapped = ("layer",)

    def __init__(
        self,
        layer: keras.Layer,
        stddev: schedules.Strength,
        *,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        # Under a mixed policy it would read the weights in half precision, and lose the noise.
        super().__init__(seed, **{**kwargs, "dtype": "float32", "autocast": False})
        self.layer = checks.layer("layer", layer)
        self._last = _Kept()
        self.stddev = schedules.check("stddev", stddev)
        if any(
            isinstance(part, keras.layers.TorchModuleWrapper) for part in inspection.walk(layer)
        ):
            raise checks.invalid(
                "layer", "free of torch modules, which read their own weights", layer
            )

    def call(
        self,
        inputs: Any,
        more_args: Any = (),
        tensors: Any = None,
        options: Any = None,
        training: bool = False,
    ) -> Any:
        arguments = (inputs, more_args, tensors, options)
        if not training or self.stddev == 0:
            return self.call_wrapped(*arguments)
        if not self.layer.built:
            self.compute_output_spec(*keras.tree.map_structure(_symbolic, arguments))
        stddev, key = self.read(self.stddev), self.next_key()
        variables = self.layer.variables
        values = [variable.value for variable in variables]
        for i, variable in enumerate(variables):
            if variable.trainable and is_float(variable):
                like = ops.stop_gradient(ops.convert_to_tensor(values[i]))
                values[i] = values[i] + noise.normal(random.child_key(key, i), like, stddev=stddev)
        mapping = list(zip(variables, values, strict=True))
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            given = list(map(scope.get_current_value, variables))
            outputs = self.call_wrapped(*arguments)
        for variable, before in zip(variables, given, strict=True):
            after = scope.get_current_value(variable)
            if after is not before and not variable.trainable:
                variable.assign(after)
        # Keras knows a layer's losses by `id`. These get new ones, and the old stay taken.
        self._last.losses = scope.losses
        self.add_loss([widen(term) * 1 for term in scope.losses])
        return outputs

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.call_wrapped(*args, **kwargs)
        if not self.layer.weights:
            raise checks.invalid("layer", "a layer with weights", self.layer)
        return keras.tree.map_structure(lambda y: keras.KerasTensor(y.shape, y.dtype), outputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)


def _symbolic(x: Any) -> Any:
    return keras.KerasTensor(tuple(x.shape), dtype_of(x)) if ops.is_tensor(x) else x
