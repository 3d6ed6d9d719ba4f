"""Finds inputs that look like real numbers, but hold ids in some of their columns."""

import keras

from keras_reg import inspection
from keras_reg.maths.tensors import is_float
from keras_reg.surgery.graph import Call, Graph

_READERS = (
    keras.layers.Embedding,
    keras.layers.IntegerLookup,
    keras.layers.CategoryEncoding,
    keras.layers.Hashing,
)
_SELECTORS = {"Cast", "ExpandDims", "Flatten", "GetItem", "Identity", "Reshape", "Slice", "Split"}
_SELECTORS |= {"Squeeze", "Take", "Unstack", "cast"}


def _selects(call: Call) -> bool:
    return getattr(call.op, "__name__", type(call.op).__name__) in _SELECTORS


def refuse_hidden(model: keras.Model, method: str) -> None:
    """Raises if a float input reaches an embedding by slices and casts; `method` would spoil it."""
    if not inspection.has_graph(model):
        return
    if not any(isinstance(layer, _READERS) for layer in inspection.walk(model)):
        return
    graph = Graph(model)
    for reader in (call for call in graph.calls if isinstance(call.op, _READERS) and call.inputs):
        value = reader.inputs[0]
        while value.call is not None and value.call.inputs and _selects(value.call):
            value = value.call.inputs[0]
        x = None if value.call else model.inputs[graph.inputs.index(value)]
        if x is not None and is_float(x) and not inspection.holds_ids(model, x):
            raise ValueError(
                f"{method} would change the ids that {reader.path} reads from the input {x.name}. "
                'Give them an input of their own, with `dtype="int32"`. Received: one of '
                f"dtype {x.dtype} and shape {x.shape}."
            )
