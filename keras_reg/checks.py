"""Argument checks. Each returns the value in its plain Python form, or raises."""

import difflib
import math
import numbers
from collections.abc import Collection
from typing import Any

import keras
import numpy as np


def invalid(name: str, expected: str, value: object) -> ValueError:
    """The error for an argument that is not what it must be."""
    return ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}.")


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, (np.generic, np.ndarray)) and not value.ndim else value


def number(name: str, value: Any, interval: str = "(-inf, inf)", alternative: str = "") -> float:
    """A real number in an interval written as in mathematics, such as `"[0, 1)"`."""
    low, high = map(float, interval[1:-1].split(","))
    x = _plain(value)
    if (
        isinstance(x, bool)
        or not isinstance(x, numbers.Real)
        or not (low <= float(x) if interval[0] == "[" else low < float(x))
        or not (float(x) <= high if interval[-1] == "]" else float(x) < high)
    ):
        raise invalid(name, f"a number in {interval}{alternative and ', or '}{alternative}", value)
    return float(x)


def integer(name: str, value: Any, minimum: float = -math.inf) -> int:
    """A whole number of at least `minimum`."""
    x = _plain(value)
    if isinstance(x, float) and x.is_integer():
        x = int(x)
    if isinstance(x, bool) or not isinstance(x, int) or x < minimum:
        bound = f" of at least {minimum}" if minimum > -math.inf else ""
        raise invalid(name, f"an integer{bound}", value)
    return x


def boolean(name: str, value: Any) -> bool:
    """`True` or `False`."""
    x = _plain(value)
    if not isinstance(x, bool):
        raise invalid(name, "True or False", value)
    return x


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """One of `options`."""
    if not isinstance(value, str) or value not in options:
        raise invalid(name, "one of " + ", ".join(map(repr, options)), value)
    return value


def known(kind: str, name: Any, options: Collection[str]) -> str:
    """One of `options`, which are names. The error suggests the nearest."""
    if isinstance(name, str) and name in options:
        return name
    spelled = str(name)[:80].lower()
    near = difflib.get_close_matches(spelled, options, 1)
    near = near or [option for option in options if spelled in option or option in spelled]
    hint = f" Did you mean {near[0]!r}?" if near else ""
    raise ValueError(f"{name!r:.80} is not a {kind}.{hint} There are: {', '.join(options)}.")


def sequence(value: Any) -> tuple[Any, ...]:
    """The items of a list, tuple or array; anything else is one item."""
    value = _plain(value)
    return tuple(value) if isinstance(value, (list, tuple, np.ndarray)) else (value,)


def bounds(name: str, value: Any, interval: str, centre: float | None = None) -> tuple[float, ...]:
    """(low, high) within an interval. With a `centre`, one number is the distance to either."""
    given = sequence(value)
    if centre is not None and len(given) == 1:
        lowest, reach = float(interval[1:].split(",")[0]), number(name, given[0], "[0, inf)")
        return max(centre - reach, lowest), number(name, centre + reach, interval)
    found = tuple(number(name, v, interval) for v in given)
    if len(found) != 2 or found[0] > found[1]:
        raise invalid(name, f"(low, high) in {interval}, with low ≤ high", value)
    return found


def axes(name: str, value: Any) -> tuple[int, ...]:
    """One or more axes."""
    found = tuple(integer(name, axis) for axis in sequence(value))
    if not found:
        raise invalid(name, "one or more axes", value)
    return found


def axes_fit(name: str, value: Any, found: tuple[int, ...], shape: Any) -> None:
    """Raises unless the axes that `value` stands for are distinct axes of `shape`."""
    rank = len(shape)
    if len({axis % rank for axis in found if -rank <= axis < rank}) != len(found):
        raise invalid(name, f"distinct axes of shape {tuple(shape)}", value)


def feature_axis(value: Any, shape: Any = None) -> int:
    """An axis other than the batch's, of `shape` if that is known."""
    axis = integer("axis", value)
    if axis == 0 or (shape is not None and abs(axis) >= len(shape)):
        of = "" if shape is None else f" of shape {tuple(shape)}"
        raise invalid("axis", f"an axis{of} other than the batch axis", value)
    return axis


def layer(name: str, value: Any) -> keras.Layer:
    """An instance of a Keras layer or model."""
    if not isinstance(value, keras.Layer):
        raise invalid(name, "a Keras layer", value)
    return value


def data_format(value: Any) -> str:
    """A channel order; `None` is the one in Keras's configuration."""
    if value is None:
        return str(keras.config.image_data_format())
    return choice("data_format", value, ("channels_last", "channels_first"))
