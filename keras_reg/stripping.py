"""`strip`: the user's model in stock Keras layers."""

from typing import Any

import keras

from keras_reg import checks, inspection
from keras_reg.layers.base import RandomLayer
from keras_reg.layers.depth import StochasticBlock
from keras_reg.layers.mixing import MixingLayer
from keras_reg.training.model import RegularizedModel


def strip(model: keras.Model) -> keras.Model:
    """Returns an uncompiled model with the same predictions that loads without keras_reg.

    The wrapper from `regularize` is removed, and each of our layers is replaced
    by the stock layers that do the same at inference. The other layers are shared
    with `model`, weights included, and `model` itself is not changed. A compiled
    subclassed model is copied, since its compile state cannot be removed.

    Raises:
        ValueError: Naming each layer that cannot be replaced.
    """
    if not isinstance(model, keras.Model):
        raise checks.invalid("model", "a Keras model", model)
    return _Stripper().layer(model)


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
            return self.layer(layer.model)
        ours = _ours(layer)
        if not ours and not any(
            getattr(part, "compiled", False) for part in inspection.walk(layer)
        ):
            return layer
        editable = isinstance(layer, keras.Model) and inspection.has_stock_call(layer)
        if editable and isinstance(layer, keras.Sequential):
            return self._sequential(layer)
        if editable and isinstance(layer, keras.Function):
            return self._functional(layer)
        if ours:
            raise _cannot_replace(
                ours,
                f"the code of {layer.name} ({type(layer).__name__}) calls them. Only Sequential "
                "and Functional models can be edited.",
            )
        return _uncompiled_copy(layer) if getattr(layer, "compiled", False) else layer

    def _call(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        """Replays one call of the graph, in stock layers."""
        if not isinstance(layer, keras.Layer):
            return layer(*args, **kwargs)
        if not isinstance(layer, RandomLayer):
            return self.layer(layer)(*args, **kwargs)
        if isinstance(layer, MixingLayer):
            raise _cannot_replace([layer], "it takes targets, which inference does not have.")
        if kwargs.pop("training", False):
            raise _cannot_replace(
                [layer], "it is called with `training=True`, so it is always random."
            )
        # A layer that is called twice gets a stand-in for each call, and names must differ.
        count = self._calls[id(layer)] = self._calls.get(id(layer), 0) + 1
        name = layer.name if count == 1 else f"{layer.name}_call_{count}"
        inputs = args[0] if args else kwargs.pop("inputs" if "inputs" in kwargs else "images")
        if isinstance(layer, StochasticBlock):
            terms = layer.terms(self._call, inputs, **kwargs)
            return keras.layers.Add(name=name, dtype=layer.dtype_policy)(terms)
        return layer.stock_call(inputs, name)

    def _functional(self, model: keras.Model) -> keras.Model:
        # `clone_model` would copy the compile state, so it is given a view that has none.
        view = keras.Model(model.input, model.output, name=model.name)
        return keras.models.clone_model(
            view, clone_function=lambda layer: layer, call_function=self._call
        )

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


def _input_like(x: keras.KerasTensor, name: str | None = None) -> keras.KerasTensor:
    return keras.Input(batch_shape=(None, *x.shape[1:]), dtype=x.dtype, sparse=x.sparse, name=name)


def _uncompiled_copy(model: keras.Model) -> keras.Model:
    classes = {type(part).__name__: type(part) for part in inspection.walk(model)}
    with keras.saving.custom_object_scope(classes):
        copy = type(model).from_config(model.get_config())
    if model.built:
        copy.build_from_config(model.get_build_config())
        copy.set_weights(model.get_weights())
    return copy
