"""Strengths that are a number, or a Keras `LearningRateSchedule` of the training step."""

import contextlib
import math
import threading
from typing import Any, TypeAlias

import keras
from keras.optimizers.schedules import LearningRateSchedule

from keras_reg import backend, checks
from keras_reg.backend import Tensor, ops

Strength: TypeAlias = float | LearningRateSchedule

#: The most that a scheduled drop rate is read as, since survivors are scaled by 1 / (1 − rate).
MAX_RATE = 0.999

_clock = threading.local()


class at(contextlib.AbstractContextManager[None]):
    """Within it, schedules are read at `step`. With `None`, or inside another, it does nothing."""

    def __init__(self, step: Tensor | None) -> None:
        self.step = step

    def __enter__(self) -> None:
        self.outer = getattr(_clock, "step", None)
        _clock.step = self.step if self.outer is None else self.outer

    def __exit__(self, *exception: object) -> None:
        _clock.step = self.outer


def running() -> bool:
    """Whether this is a step of a regularized model."""
    return getattr(_clock, "step", None) is not None


@keras.saving.register_keras_serializable("keras_reg")
class Scaled(LearningRateSchedule):
    """A schedule times a number."""

    def __init__(self, schedule: Any, factor: float) -> None:
        self.schedule: Any = check("schedule", schedule)
        self.factor = factor

    def __call__(self, step: Tensor) -> Tensor:
        return self.schedule(step) * self.factor

    def get_config(self) -> dict[str, Any]:
        return {"schedule": self.schedule, "factor": self.factor}


def scale(strength: Strength, factor: float) -> Strength:
    """`strength · factor`."""
    return strength * factor if isinstance(strength, float) else Scaled(strength, factor)


def check(name: str, value: Any, interval: str = "[0, inf)") -> Strength:
    """A number in `interval`, or a schedule that is inside it at each step that it names."""
    if isinstance(value, dict) and "class_name" in value:
        value = keras.saving.deserialize_keras_object(value)
    if not isinstance(value, LearningRateSchedule):
        return checks.number(name, value, interval, alternative="a LearningRateSchedule")
    named = [n for n in keras.tree.flatten(list(vars(value).values())) if type(n) is int and n > 0]
    for step in sorted({0, *(min(n + 1, 2**31 - 1) for n in named)}):
        number = value_at(value, step)
        try:
            checks.number(name, round(number, 6), interval)
        except ValueError:
            raise ValueError(
                f"`{name}` must stay in {interval}. Received: {name}={type(value).__name__}, "
                f"which gives {number:.6g} at step {step}."
            ) from None
    return value


def value_at(schedule: LearningRateSchedule, step: int) -> float:
    """A schedule's value as a Python number."""
    with backend.outside_traces():
        return float(schedule(ops.convert_to_tensor(step, "int32")))


def read(strength: Strength, high: float = math.inf, step: Tensor | None = None) -> Tensor:
    """A number as it is, or a schedule's present value within [0, high].

    `step` serves outside the training step of a regularized model.
    """
    if not isinstance(strength, LearningRateSchedule):
        return strength
    with at(step):
        step = _clock.step
    if step is None:
        raise ValueError(
            f"A penalty follows a schedule ({type(strength).__name__}), which cannot advance here. "
            "Use the model that `kr.regularize(model)` returns, and train it with `fit`; or give "
            "the penalty a number."
        )
    value = ops.convert_to_tensor(strength(ops.convert_to_tensor(step)))
    return ops.clip(ops.cast(value, "float32"), 0.0, high)
