"""Builds a second graph over the layers of a model, which is left as it is."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from keras_reg import inspection

#: Before 3.16, a graph records each layer's `training` and `mask` whether or not they were
#: given, and overrides `training` when it runs.
KEEPS_ARGUMENTS = tuple(map(int, keras.version().split(".")[:2])) >= (3, 16)


def replay(model: keras.Model, call: Callable[..., Any], inputs: Any = None) -> keras.Model:
    """A Functional model that runs `call(layer, *args, **kwargs)` for each call in `model`."""

    def given(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not KEEPS_ARGUMENTS:
            kwargs.pop("training", None)
        return call(layer, *args, **kwargs)

    # `clone_model` would copy the compile state, so it is given a view that has none.
    with _room_for(model):
        view = keras.Model(*ends(model), name=model.name)
        return keras.models.clone_model(view, inputs, lambda layer: layer, given)


@contextlib.contextmanager
def _room_for(model: keras.Model) -> Iterator[None]:
    """Raises the recursion limit, since Keras maps a graph with a frame for each call in a row."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 4 * len(getattr(model, "operations", model.layers)))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def ends(model: keras.Model) -> tuple[Any, Any]:
    """The symbolic inputs and outputs of a Sequential or Functional model, as it nests them."""
    if isinstance(model, keras.Sequential):
        return tuple(part[0] if len(part) == 1 else part for part in (model.inputs, model.outputs))
    return model.input, model.output


def insert(
    model: keras.Model, after: Mapping[int, keras.Layer], on_inputs: Mapping[int, keras.Layer]
) -> keras.Model:
    """`model`, with further layers after those of a given `id`, and on inputs by position."""
    inputs = keras.tree.map_structure(
        lambda x: keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name), ends(model)[0]
    )
    leaves = keras.tree.flatten(inputs)
    changed = {id(leaves[i]): layer(leaves[i]) for i, layer in on_inputs.items()}
    nested: dict[int, keras.Model] = {}

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = keras.tree.map_structure(lambda x: changed.get(id(x), x), (args, kwargs))
        if (
            id(layer) not in nested
            and isinstance(layer, keras.Model)
            and any(id(part) in after for part in inspection.walk(layer) if part is not layer)
        ):
            nested[id(layer)] = insert(layer, after, {})
        outputs = nested.get(id(layer), layer)(*args, **kwargs)
        if id(layer) not in after:
            return outputs
        if keras.tree.is_nested(outputs):
            raise ValueError(
                f"{type(after[id(layer)]).__name__} takes one tensor, but {layer.name} has several "
                f"outputs. Received: {outputs}."
            )
        return after[id(layer)](outputs)

    return replay(model, call, inputs)
