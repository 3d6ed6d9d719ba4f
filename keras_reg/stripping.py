"""`strip`: the user's model in stock Keras layers."""

from typing import Any

import keras

from keras_reg import checks, inspection
from keras_reg.constraints import Projection
from keras_reg.layers.base import RandomLayer
from keras_reg.layers.images import ImageLayer
from keras_reg.layers.mixing import MixingLayer
from keras_reg.layers.wrapping import WrappingLayer
from keras_reg.regularizers import Penalty
from keras_reg.surgery import replay
from keras_reg.training.model import RegularizedModel


def strip(model: keras.Model) -> keras.Model:
    """Returns an uncompiled model with the same predictions that loads without keras_reg.

    The wrapper from `regularize` is removed, and each of our layers is replaced
    by the stock layers that do the same at inference. The other layers are shared
    with `model`, weights included, and `model` itself is not changed. A layer that
    holds our regularizers or constraints is copied without them, and a compiled
    subclassed model is copied without its compile state.

    Raises:
        ValueError: Naming each layer that cannot be replaced.
    """
    if not isinstance(model, keras.Model):
        raise checks.invalid("model", "a Keras model", model)
    stripped = _Stripper().layer(model)
    return exportable(stripped) if inspection.has_graph(stripped) else stripped


def exportable(model: keras.Model) -> keras.Model:
    """Calls a graph on its own symbols, since Keras exports none to ONNX that was never called."""
    model(replay.ends(model)[0])
    return model


def _ours(layer: keras.Layer) -> list[keras.Layer]:
    return [
        part for part in inspection.walk(layer) if isinstance(part, RandomLayer | RegularizedModel)
    ]


def _cannot_replace(layers: list[keras.Layer], reason: str) -> ValueError:
    names = ", ".join(sorted(f"{layer.name} ({type(layer).__name__})" for layer in layers))
    return ValueError(f"`strip` cannot replace {names}: {reason}")


class _Stripper:
    def __init__(self) -> None:
        self._done: dict[int, keras.Layer] = {}
        self._calls: dict[int, int] = {}

    def layer(self, layer: keras.Layer) -> keras.Layer:
        """A layer or model without ours, stripped once however often it is used."""
        if id(layer) not in self._done:
            self._done[id(layer)] = self._strip(layer)
        return self._done[id(layer)]

    def _strip(self, layer: keras.Layer) -> keras.Layer:
        if isinstance(layer, RegularizedModel):
            return self.layer(layer.penalties.network)
        ours = _ours(layer)
        compiled = any(getattr(part, "compiled", False) for part in inspection.walk(layer))
        penalized = _holds_penalties(layer)
        if not (ours or compiled or penalized):
            return layer
        if inspection.is_graph(layer):
            sequential = isinstance(layer, keras.Sequential)
            return self._sequential(layer) if sequential else replay.replay(layer, self._call)
        if ours:
            raise _cannot_replace(
                ours,
                f"the code of {layer.name} ({type(layer).__name__}) calls them. Only Sequential "
                "and Functional models can be edited.",
            )
        return _plain_copy(layer) if penalized or getattr(layer, "compiled", False) else layer

    def _call(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        """Replays one call of the graph, in stock layers."""
        if not isinstance(layer, keras.Layer):
            return layer(*args, **kwargs)
        if not isinstance(layer, RandomLayer):
            return self.layer(layer)(*args, **kwargs)
        if isinstance(layer, MixingLayer) or (
            isinstance(layer, ImageLayer) and not _takes_one_tensor(args, kwargs)
        ):
            raise _cannot_replace([layer], "it takes targets, which inference does not have.")
        if kwargs.pop("training", False):
            raise _cannot_replace(
                [layer], "it is called with `training=True`, so it is always random."
            )
        # A layer that is called twice gets a stand-in for each call, and names must differ.
        count = self._calls[id(layer)] = self._calls.get(id(layer), 0) + 1
        name = layer.name if count == 1 else f"{layer.name}_call_{count}"
        inputs = args[0] if args else kwargs.pop("inputs" if "inputs" in kwargs else "images")
        if isinstance(layer, WrappingLayer):
            return layer.stock_calls(self._call, inputs, name, **kwargs)
        return layer.stock_call(inputs, name)

    def _sequential(self, model: keras.Sequential) -> keras.Sequential:
        if not hasattr(model, "inputs"):
            if ours := _ours(model):
                raise _cannot_replace(ours, f"{model.name} is not built. Give it a `keras.Input`.")
            return keras.Sequential(list(map(self.layer, model.layers)), name=model.name)
        first = x = _input_like(model.inputs[0], model.inputs[0].name)
        layers = []
        for layer in model.layers:
            x = keras.tree.map_structure(_input_like, x)
            out = self._call(layer, x)
            if isinstance(layer, RandomLayer):
                part = keras.Model(x, out, name=layer.name)
                steps = [
                    op for op in part.operations if not isinstance(op, keras.layers.InputLayer)
                ]
                layers.append(steps[0] if len(steps) == 1 else part)
            else:
                layers.append(self.layer(layer))
            x = out
        return keras.Sequential([first, *layers], name=model.name)


def _takes_one_tensor(args: Any, kwargs: Any) -> bool:
    given = [*args, *(v for k, v in kwargs.items() if k != "training" and v is not None)]
    return len(given) == 1 and not keras.tree.is_nested(given[0])


def _input_like(x: keras.KerasTensor, name: str | None = None) -> keras.KerasTensor:
    return keras.Input(batch_shape=(None, *x.shape[1:]), dtype=x.dtype, sparse=x.sparse, name=name)


def _is_penalty(value: Any) -> bool:
    return isinstance(value, Penalty | Projection)


def _holds_penalties(layer: keras.Layer) -> bool:
    """Whether our regularizers or constraints are in the layer's config or on its weights."""
    values = [value for part in inspection.walk(layer) for value in vars(part).values()]
    values += [value for w in layer.weights for value in (w.regularizer, w.constraint)]
    return any(map(_is_penalty, values))


def _without_penalties(config: Any) -> Any:
    if isinstance(config, list | tuple):
        return type(config)(map(_without_penalties, config))
    if not isinstance(config, dict):
        return config
    cls = keras.saving.get_registered_object(str(config.get("registered_name")))
    if isinstance(cls, type) and issubclass(cls, Penalty | Projection):
        return None
    return {k: _without_penalties(v) for k, v in config.items() if k != "compile_config"}


def _plain_copy(layer: keras.Layer) -> keras.Layer:
    """A copy with the same weights, and without compile state or our penalties."""
    classes = {type(part).__name__: type(part) for part in inspection.walk(layer)}
    config = _without_penalties(keras.saving.serialize_keras_object(layer))
    try:
        # The config comes from the live layer, and not from a file.
        copy = keras.saving.deserialize_keras_object(config, classes, safe_mode=False)
    except TypeError as error:
        if not _holds_penalties(layer):
            return layer  # No file of it would load, so its compile state does no harm.
        reason = "Keras cannot rebuild it from its config. Pass `**kwargs` on in its `__init__`."
        raise _cannot_replace([layer], reason) from error
    if _holds_penalties(copy):
        raise _cannot_replace([layer], "its own code creates regularizers or constraints of ours.")
    copy.set_weights(layer.get_weights())
    return copy
