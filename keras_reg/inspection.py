"""Reads the structure of a model through public attributes."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras


class Place(NamedTuple):
    """A layer, with the way to it from the root."""

    layer: keras.Layer
    #: The names that lead to it, joined by "/".
    path: str
    #: The positions in `children` that lead to it. Unlike automatic names, they survive saving.
    address: tuple[int, ...]


def children(layer: keras.Layer) -> list[keras.Layer]:
    """The layers directly inside a layer, in Keras's order and without input layers."""
    # Keras offers this list on models only, but keeps it for every layer.
    inner = keras.Model.layers.fget(layer)
    return [part for part in inner if not isinstance(part, keras.layers.InputLayer)]


def places(root: keras.Layer) -> Iterator[Place]:
    """Yields `root` and every layer inside it, once each, parents first."""
    seen: set[int] = set()
    pending = [Place(root, "", ())]
    while pending:
        place = pending.pop()
        if id(place.layer) not in seen:
            seen.add(id(place.layer))
            yield place
            pending += [
                Place(part, f"{place.path}/{part.name}".lstrip("/"), (*place.address, i))
                for i, part in enumerate(children(place.layer))
            ][::-1]


def at_address(root: keras.Layer, address: Sequence[int]) -> keras.Layer:
    """The layer that a `Place.address` leads to."""
    return functools.reduce(lambda layer, i: children(layer)[i], address, root)


def walk(root: keras.Layer) -> Iterator[keras.Layer]:
    """The layers of `places`."""
    return (place.layer for place in places(root))


def is_graph(layer: keras.Layer) -> bool:
    """Whether a layer is a Sequential or Functional model, whose calls can be replayed."""
    kinds = keras.Sequential | keras.Function
    return isinstance(layer, keras.Model) and isinstance(layer, kinds) and has_stock_call(layer)


def has_graph(layer: keras.Layer) -> bool:
    """`is_graph`, and built on symbolic inputs, which a Sequential model need not be."""
    return is_graph(layer) and hasattr(layer, "inputs")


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
