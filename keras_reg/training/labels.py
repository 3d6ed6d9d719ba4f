"""The `label_noise` argument. The loss applies it, since only the loss says what a target is."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_reg import checks, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.layers.base import RandomLayer
from keras_reg.maths import noise, random
from keras_reg.maths.tensors import is_float, widen

_ARGUMENT = "label_noise"
#: The kinds of noise, each with the names of Keras's losses and ours that imply it.
_KINDS = {
    "binary": "(smoothed)?binary(focal)?crossentropy",
    "classes": "(sparse)?categorical.*|smoothedcrossentropy|kldivergence",
    "gaussian": "mean(squared|absolute)(logarithmic|percentage)?error|huber|logcosh",
}

#: Turns a target into a noisy one, given the loss and the predictions.
Noise = Callable[[Any, Tensor, Tensor], Tensor]


def _entry(value: Any) -> tuple[str | None, schedules.Strength]:
    kind = None
    if isinstance(value, list | tuple) and len(value) == 2:
        kind = None if value[0] is None else checks.choice(_ARGUMENT, value[0], _KINDS)
        value = value[1]
    flips = kind in ("binary", "classes")
    return kind, schedules.check(_ARGUMENT, value, "[0, 1]" if flips else "[0, inf)")


def _kind(loss: Any, y: Tensor, y_pred: Tensor) -> str:
    function = getattr(loss, "function", None)
    for owner in [function] if function else type(loss).__mro__:
        name = getattr(owner, "__name__", "").replace("_", "").lower()
        if re.match(r"keras(_reg)?\.", getattr(owner, "__module__", "")):
            for kind, pattern in _KINDS.items():
                if re.fullmatch(pattern, name):
                    return kind
    raise ValueError(
        f"`{_ARGUMENT}` cannot tell from the loss {loss.name!r} what its targets are. Pass "
        f'`("classes", rate)`, `("binary", rate)` or `("gaussian", stddev)`. Received: targets of '
        f"shape {tuple(y.shape)} for predictions of shape {tuple(y_pred.shape)}."
    )


class LabelNoise(RandomLayer):
    """Holds the argument, and the random state."""

    def __init__(self, argument: Any) -> None:
        super().__init__()
        keyed = argument.items() if isinstance(argument, Mapping) else [(None, argument)]
        entries = {key: _entry(value) for key, value in keyed}
        # Behind a function, since Keras tracks a dict and TensorFlow wants its keys to be text.
        self.entries = entries.items
        self.built = True

    def draw(self, y: Any) -> list[Noise | None]:
        """The noise for each leaf of the targets."""
        paths = [path for path, _ in keras.tree.flatten_with_path(y)]
        entries = {key: (kind, self.read(value), value) for key, (kind, value) in self.entries()}
        if not all(key is None or (key,) in paths for key in entries):
            keys = [path[0] for path in paths if path]
            expected = f"keyed like the targets, {keys}" if keys else "a number for one target"
            raise checks.invalid(_ARGUMENT, expected, list(entries))
        key = self.next_key()
        chosen = [entries.get(path[0] if path else None, entries.get(None)) for path in paths]
        return [
            entry and _noise(random.child_key(key, i), *entry) for i, entry in enumerate(chosen)
        ]


def _noise(key: Tensor, given: str | None, strength: Tensor, argument: Any) -> Noise:
    def apply(loss: Any, y: Tensor, y_pred: Tensor) -> Tensor:
        kind = given or _kind(loss, y, y_pred)
        if kind == "gaussian":
            y = widen(y)
            return y + noise.normal(key, y, stddev=strength)
        if isinstance(argument, float):
            checks.number(_ARGUMENT, argument, "[0, 1]")
        if kind == "binary":
            return noise.flip_bits(key, y, strength)
        settings = loss.get_config() if type(loss).__module__.startswith("keras") else {}
        axis = settings.get("axis", -1)
        if len(y.shape) == len(y_pred.shape) and y.shape[axis] != 1:
            rows = ops.moveaxis(y if is_float(y) else widen(y), axis, -1)
            return ops.moveaxis(noise.flip_rows(key, rows, strength), -1, axis)
        classes = ops.shape(y_pred)[axis]
        return noise.flip_ids(key, y, classes, strength, settings.get("ignore_class"))

    return apply
