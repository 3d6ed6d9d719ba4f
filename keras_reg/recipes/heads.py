"""Finds out whether each output of a model holds logits or probabilities."""

import functools
import math
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
from keras import activations, layers

from keras_reg import inspection
from keras_reg.data.held_out import Array, to_numpy
from keras_reg.maths.calibration import SUM_TOLERANCE
from keras_reg.maths.tensors import is_float
from keras_reg.surgery import replay
from keras_reg.surgery.graph import Graph, Value
from keras_reg.training.network import Overrides

#: "bounded" outputs lay in [0, 1] when tried, as a sigmoid's do, and as small logits may.
Kind = Literal["logits", "softmax", "sigmoid", "bounded", "unknown"]

_ACTIVATIONS: dict[Any, Kind] = {
    activations.softmax: "softmax",
    activations.sigmoid: "sigmoid",
    activations.hard_sigmoid: "sigmoid",
    activations.log_softmax: "logits",
    activations.linear: "logits",
}
_ACTIVATING = (layers.Activation, layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)
_KEEP_THE_KIND = (
    *(layers.Dropout, layers.Identity, layers.Flatten, layers.Reshape),
    *(layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D),
)


class Head(NamedTuple):
    """One output."""

    kind: Kind
    #: The axis of the classes, and its size if that is known.
    axis: int = -1
    width: int | None = None


def find(model: keras.Model) -> tuple[list[Head], Any]:
    """A list of heads, and the structure of the outputs. Layers tell first, and else a trial."""
    if inspection.has_graph(model):
        structure = replay.ends(model)[1]
        heads = list(map(_from_graph, Graph(model).exit.inputs))
    else:
        structure, heads = 0, [Head("unknown")]
        if inspection.is_graph(model) and model.layers:
            heads = [_from_layer(model.layers[-1]) or Head("unknown")]
    if any(head.kind == "unknown" for head in heads):
        outputs, activated = _tried(model)
        if outputs is not None:
            tried = [_from_values(_as_array(y), activated) for y in keras.tree.flatten(outputs)]
            if not inspection.has_graph(model):
                return tried, outputs
            heads = [b if a.kind == "unknown" else a for a, b in zip(heads, tried, strict=True)]
    return heads, structure


def _from_layer(op: Any) -> Head | None:
    """`None` if the layer passes on what it is given."""
    if isinstance(op, layers.TimeDistributed):
        return _from_layer(op.layer)
    if not (isinstance(op, keras.Layer) and inspection.has_stock_call(op)):
        return Head("unknown")
    if isinstance(op, layers.Softmax):
        return Head("softmax", op.axis) if isinstance(op.axis, int) else Head("unknown")
    kind = _ACTIVATIONS.get(getattr(op, "activation", None), "unknown")
    idle = isinstance(op, layers.Activation) and op.activation is activations.linear
    if idle or isinstance(op, _KEEP_THE_KIND):
        return None
    first = getattr(op, "data_format", None) == "channels_first" and kind != "softmax"
    return Head(kind, 1 if first else -1, getattr(op, "units", None))


def _from_graph(output: Value) -> Head:
    value, head = output, None
    while head is None and value.call is not None and value.call.inputs:
        head, value = _from_layer(value.call.op), value.call.inputs[0]
    head = head or Head("unknown")
    return head._replace(width=output.shape[head.axis] if len(output.shape) > 1 else 1)


def _as_array(y: Any) -> Array:
    values = to_numpy(keras.ops.cast(y, "float32"))
    return values if values.ndim > 1 else values[:, None]


def _from_values(y: Array, activated: list[tuple[Any, Any]]) -> Head:
    """By the layer whose result `y` is, or is the sigmoid of, and else by its values."""
    for layer, result in reversed(activated):
        if math.prod(result.shape) == y.size:
            z, head = _as_array(result).reshape(y.shape), _from_layer(layer)
            if head is not None and head.kind != "unknown" and np.array_equal(y, z):
                return head._replace(width=y.shape[head.axis])
            if np.allclose(y, (1 + np.tanh(z / 2)) / 2, atol=0.005):
                return Head("sigmoid", -1, y.shape[-1])
    if y.min() < 0 or y.max() > 1:
        return Head("logits", -1, y.shape[-1])
    for axis in (-1, 1):
        if y.shape[axis] > 1 and np.abs(y.sum(axis) - 1).max() < SUM_TOLERANCE:
            return Head("softmax", axis, y.shape[axis])
    return Head("bounded", -1, y.shape[-1])


def _tried(model: keras.Model) -> tuple[Any, list[tuple[Any, Any]]]:
    """The outputs for random inputs, if it takes them, and each activation's layer and result."""
    rng = np.random.default_rng(0)

    def example(x: keras.KerasTensor) -> Any:
        shape = [x.shape[0] or 8, *(size or 32 for size in x.shape[1:])]
        # Below 1, so that they serve as ids too.
        values = rng.random(shape) if is_float(x) else np.ones(shape)
        return keras.ops.convert_to_tensor(values, x.dtype)

    if inspection.has_graph(model):
        inputs = replay.ends(model)[0]
    elif model.built and (config := model.get_build_config()) and "input_shape" in config:
        inputs = keras.tree.map_shape_structure(keras.KerasTensor, config["input_shape"])
    else:
        return None, []
    activated: list[tuple[Any, Any]] = []

    def noting(layer: keras.Layer, activation: Any, x: Any) -> Any:
        activated.append((layer, activation(x)))
        return activated[-1][1]

    watched = [part for part in inspection.walk(model) if isinstance(part, _ACTIVATING)]
    overrides = Overrides()
    overrides.enter(
        [(x, "activation", functools.partial(noting, x, x.activation)) for x in watched]
    )
    try:
        return model(keras.tree.map_structure(example, inputs), training=False), activated
    except Exception:  # The inputs are made up, so a model's own code may refuse them in any way.
        return None, []
    finally:
        overrides.leave()
