"""Stochastic depth: layers that drop residual branches in training."""

from collections.abc import Callable
from typing import Any

import keras

from keras_reg import backend, checks, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.layers.base import RandomLayer, register
from keras_reg.layers.wrapping import WrappingLayer
from keras_reg.maths import depth
from keras_reg.maths.tensors import per_sample, same_shape

# Below this rate, gathering a subset costs more than a typical branch saves on the rest.
_LEAST_TO_SKIP = 0.03


def _check_joinable(shortcut: Any, branch: Any) -> None:
    if not same_shape(shortcut[1:], branch[1:]):
        raise ValueError(
            "The branch and the shortcut must have the same shape. "
            f"Received: shortcut shape {tuple(shortcut)}, branch shape {tuple(branch)}."
        )


def _joined_mask(masks: Any) -> Tensor:
    """As in `keras.layers.Add`, a sum has a mask only if both its terms have one."""
    return None if masks is None or masks[1] is None else masks[0]


@register
class StochasticDepth(RandomLayer):
    """Joins `[shortcut, branch]`, dropping the branch for the whole batch by chance.

    In training the output is `shortcut + b · branch`, with one b ~ Bernoulli(1 − rate)
    for the batch. At inference it is `shortcut + (1 − rate) · branch`.

    Args:
        rate: Chance of dropping the branch, in [0, 1).
        seed: Integer that makes the draws repeatable.
    """

    arguments = ("rate",)

    def __init__(self, rate: schedules.Strength, *, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(seed, **kwargs)
        self.rate = schedules.check("rate", rate, "[0, 1)")
        # Inference scales by the rate that training reached.
        self.last_rate = None
        if not isinstance(self.rate, float):
            start = keras.initializers.Constant(schedules.value_at(self.rate, 0))
            self.last_rate = self.add_weight(
                (), start, "float32", trainable=False, autocast=False, name="last_rate"
            )

    def saved_weights(self) -> list[keras.Variable]:
        return [] if self.last_rate is None else [self.last_rate]

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        self.compute_output_shape(keras.tree.map_structure(lambda x: tuple(x.shape), inputs))
        shortcut, branch = (ops.cast(x, self.compute_dtype) for x in inputs)
        if not training:
            if self.last_rate is None:
                return shortcut + branch * (1.0 - self.rate)
            return shortcut + branch * ops.cast(1.0 - self.last_rate.value, branch.dtype)
        rate = self.read(self.rate, schedules.MAX_RATE)
        if self.last_rate is not None:
            self.last_rate.assign(rate)
        key = self.next_key()
        gate = depth.draw_gates(key, key[:1], rate=rate)
        return shortcut + branch * ops.cast(gate, branch.dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        if len(input_shape) != 2 or not all(isinstance(s, list | tuple) for s in input_shape):
            raise ValueError(
                f"StochasticDepth takes a list `[shortcut, branch]`. Received: shape {input_shape}."
            )
        _check_joinable(*input_shape)
        return input_shape[0]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Tensor:
        return _joined_mask(previous_mask)

    def stock_call(self, inputs: Any, name: str) -> Any:
        policy = self.dtype_policy
        rate = self.rate if self.last_rate is None else float(self.last_rate.numpy())
        scale = keras.layers.Rescaling(1.0 - rate, name=f"{name}_scale", dtype=policy)
        return keras.layers.Add(name=name, dtype=policy)([inputs[0], scale(inputs[1])])


@register
class DropPath(RandomLayer):
    """Zeroes whole samples by chance in training, and scales the rest by 1 / (1 − rate).

    Put it at the end of a residual branch. It is the identity at inference.
    `StochasticBlock` does the same without computing the dropped samples.

    Args:
        rate: Chance of dropping each sample, in [0, 1).
        seed: Integer that makes the draws repeatable.
    """

    arguments = ("rate",)

    def __init__(self, rate: schedules.Strength, *, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(seed, **kwargs)
        self.rate = schedules.check("rate", rate, "[0, 1)")

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        inputs = ops.cast(inputs, self.compute_dtype)
        if not training or self.rate == 0:
            return inputs
        rate = self.read(self.rate, schedules.MAX_RATE)
        gates = depth.draw_gates(self.next_key(), ops.stop_gradient(inputs), rate=rate)
        gates = ops.cast(gates / (1.0 - rate), inputs.dtype)
        return inputs * per_sample(gates, len(inputs.shape))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


def _is_per_sample(x: Tensor, batch: int | None) -> bool:
    if x is None or not len(x.shape) or x.shape[0] == 1:
        return False
    if x.shape[0] not in (None, batch):
        raise ValueError(
            "A tensor passed to StochasticBlock must have the batch as its first axis, or a "
            f"first axis of size 1 if all samples share it. Received: shape {tuple(x.shape)} "
            f"with a batch size of {batch}."
        )
    return True


class _TakeRows(keras.Layer):
    """`[x, rows]` → `x[rows]`. A layer, since only a layer can read and attach a mask."""

    def call(self, inputs: Any) -> Tensor:
        return backend.by_shard(ops.take_subset, *inputs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Tensor:
        mask = previous_mask[0]
        return None if mask is None else backend.by_shard(ops.take_rows, mask, inputs[1])


def _join(terms: Any, dtype: str, rows: Tensor, gates: Tensor) -> Tensor:
    """`[shortcut, branch]` → their sum, with the gated branch at `rows` of the shortcut."""
    shortcut, branch = (ops.cast(x, dtype) for x in terms)
    _check_joinable(shortcut.shape, branch.shape)
    if gates is not None:
        branch = branch * per_sample(ops.cast(gates, dtype), len(branch.shape))
    return (
        shortcut + branch
        if rows is None
        else backend.by_shard(ops.add_rows, shortcut, rows, branch)
    )


class _Join(keras.Layer):
    """`_join`, with the mask."""

    def call(self, inputs: Any, rows: Tensor = None, gates: Tensor = None) -> Tensor:
        return _join(inputs, self.compute_dtype, rows, gates)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Tensor:
        return _joined_mask(previous_mask)


@register
class StochasticBlock(WrappingLayer):
    """A residual block, `shortcut(x) + branch(x)`, whose branch skips the dropped samples.

    In training each sample keeps its branch, scaled by 1 / (1 − rate), with
    probability 1 − rate. The branch runs on ⌈batch · (1 − rate)⌉ samples (two
    at least), so BatchNormalization inside it sees that subset alone. Below a rate
    of 0.03, or under a schedule, it runs on all samples.

    Further call arguments go to the branch. Tensors among them, and masks, follow
    their samples; a tensor shared by all samples needs a first axis of size 1.

    Args:
        branch: The layer or model that computes the residual.
        rate: Chance of dropping the branch for each sample, in [0, 1).
        shortcut: A layer that projects the input to the branch's shape, if they differ.
        seed: Integer that makes the draws repeatable.
    """

    arguments = ("rate",)
    wrapped = ("branch", "shortcut")

    def __init__(
        self,
        branch: keras.Layer,
        rate: schedules.Strength,
        shortcut: keras.Layer | None = None,
        *,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, **kwargs)
        self.branch = checks.layer("branch", branch)
        self.rate = schedules.check("rate", rate, "[0, 1)")
        self.shortcut = None if shortcut is None else checks.layer("shortcut", shortcut)
        self._take = _TakeRows(autocast=False, name="take_rows")
        self._join = _Join(dtype=self.dtype_policy, name="join")
        self._take.built = self._join.built = True

    def call(
        self,
        inputs: Tensor,
        more_args: Any = (),
        tensors: Any = None,
        options: Any = None,
        training: bool = False,
        mask: Tensor = None,
    ) -> Tensor:
        shortcut = inputs if self.shortcut is None else self.shortcut(inputs)
        options, rows, gates = options or {}, None, None
        if training and self.rate != 0:
            rate = self.read(self.rate, schedules.MAX_RATE)
            key, like = self.next_key(), ops.stop_gradient(inputs)
            # A schedule cannot set a shape.
            if isinstance(rate, float) and rate >= _LEAST_TO_SKIP:
                rows, gates = depth.draw_subset(key, like, rate=rate)
            else:
                gates = depth.draw_gates(key, like, rate=rate) / (1.0 - rate)
        if mask is None and not more_args and not tensors:
            # There is no mask, which spares the layer calls that would carry one.
            subset = inputs if rows is None else backend.by_shard(ops.take_subset, inputs, rows)
            terms = [shortcut, self.branch(subset, **options)]
            return _join(terms, self.compute_dtype, rows, gates)

        def follow(x: Tensor) -> Tensor:
            follows = _is_per_sample(x, inputs.shape[0]) and rows is not None
            return self._take([x, rows]) if follows else x

        given = ([inputs, *more_args], tensors or {})
        args, tensors = keras.tree.map_structure(follow, given)
        terms = [shortcut, self.branch(*args, **tensors, **options)]
        return self._join(terms, rows=rows, gates=gates)

    def compute_output_spec(self, inputs: Any, **kwargs: Any) -> Any:
        shortcut = inputs if self.shortcut is None else self.shortcut(inputs)
        _check_joinable(shortcut.shape, self.call_wrapped(inputs, **kwargs).shape)
        return keras.KerasTensor(shortcut.shape, self.compute_dtype)

    def stock_calls(self, call: Callable[..., Any], inputs: Any, name: str, **kwargs: Any) -> Any:
        branch = self.call_wrapped(inputs, **kwargs, call=call)
        shortcut = inputs if self.shortcut is None else call(self.shortcut, inputs)
        return keras.layers.Add(name=name, dtype=self.dtype_policy)([shortcut, branch])

    def compute_output_shape(self, input_shape: Any) -> Any:
        if self.shortcut is None:
            return input_shape
        return self.shortcut.compute_output_shape(input_shape)
