"""The spellings of a batch that image and mixing layers take, and give back."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras

MASKS = "segmentation_masks"
_TARGETS = ("labels", MASKS)


class Batch(NamedTuple):
    """Inputs, targets and sample weights. Each is a nest of tensors; the last two may be `None`."""

    x: Any
    y: Any = None
    weight: Any = None


def read(taker: str, x: Any, y: Any = None, weight: Any = None) -> tuple[Batch, Callable[..., Any]]:
    """A batch from call arguments, and a function that spells a batch as they did."""
    if y is not None or weight is not None:
        return Batch(x, y, weight), lambda out: tuple(out)[: 2 if weight is None else 3]
    if isinstance(x, list | tuple) and 1 <= len(x) <= 3:
        kind = list if isinstance(x, list) else tuple
        return Batch(*x), lambda out: kind(out[: len(x)])
    if not isinstance(x, Mapping):
        return Batch(x), lambda out: out.x
    if "images" not in x or not x.keys() <= {"images", *_TARGETS}:
        raise ValueError(
            f'{taker} takes a dict with the key "images", and any of "labels" and "{MASKS}". '
            f"Pass other data as a tuple `(inputs, targets)`. Received: keys {list(x)}."
        )
    if MASKS not in x:
        return Batch(x["images"], x.get("labels")), lambda out: _spell(x, out.x, {"labels": out.y})
    targets = {key: x[key] for key in _TARGETS if key in x}
    return Batch(x["images"], targets), lambda out: _spell(x, out.x, out.y)


def _spell(like: Mapping[str, Any], images: Any, targets: Mapping[str, Any]) -> dict[str, Any]:
    return {key: images if key == "images" else targets[key] for key in like}


def check_rows(batch: Batch) -> None:
    """Raises unless every tensor has one row for each sample."""
    leaves = [v for v in keras.tree.flatten(tuple(batch)) if v is not None]
    if len({v.shape[0] if len(v.shape) else () for v in leaves} - {None}) > 1 or not all(
        len(v.shape) for v in leaves
    ):
        raise ValueError(
            "Inputs, targets and weights must have one row for each sample of a batch. "
            f"Received: shapes {shapes(batch)}."
        )


def shapes(batch: Batch) -> Any:
    """The shapes in a batch, for a message."""
    return keras.tree.map_structure(lambda v: v if v is None else str(tuple(v.shape)), tuple(batch))
