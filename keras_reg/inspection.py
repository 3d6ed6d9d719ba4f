"""Reads the structure of a model through public attributes."""

from collections.abc import Iterator
from typing import Any

import keras


def walk(root: keras.Layer) -> Iterator[keras.Layer]:
    """Yields `root` and every layer inside it, once each."""
    seen: set[int] = set()
    pending: list[Any] = [root]
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, keras.Layer):
            yield item
            pending += vars(item).values()
        elif isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item


def has_stock_call(layer: keras.Layer) -> bool:
    """Whether the layer computes with Keras's own code, and not with that of a subclass."""
    owner = next(cls for cls in type(layer).__mro__ if "call" in vars(cls))
    return owner.__module__.startswith("keras.") and not isinstance(layer, keras.layers.Lambda)


def declared_inputs(model: keras.Model, x: Any) -> list[keras.KerasTensor | None]:
    """The model's symbolic input for each leaf of the data `x`, where it declares one."""
    inputs = getattr(model, "inputs", None) or []
    paths = [path for path, _ in keras.tree.flatten_with_path(x)]
    by_name = {(tensor.name,): tensor for tensor in inputs}
    if by_name.keys() <= set(paths):
        return [by_name.get(path) for path in paths]
    return list(inputs) if len(inputs) == len(paths) else [None] * len(paths)


def holds_ids(model: keras.Model, tensor: keras.KerasTensor) -> bool:
    """Whether an embedding reads this input, whatever dtype its data comes in."""
    return any(
        isinstance(layer, keras.layers.Embedding) and getattr(layer, "input", None) is tensor
        for layer in model.layers
    )
