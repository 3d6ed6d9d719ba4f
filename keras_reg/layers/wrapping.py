"""What layers share that pass their call arguments on to another layer."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import keras

from keras_reg.backend import Tensor
from keras_reg.layers.base import RandomLayer

_SORTED = ("more_args", "tensors", "options", "training")


class WrappingLayer(RandomLayer):
    """Abstract. Its `call` gets further arguments as `more_args`, `tensors` and `options`."""

    #: Constructor arguments that are layers. The first gets the further arguments.
    wrapped: ClassVar[tuple[str, ...]] = ()
    _takes_extras = False

    def __call__(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Keras refuses a call argument that holds both tensors and other values, as
        # `**kwargs` would. A replayed graph passes arguments that are sorted already.
        extras = {k: kwargs.pop(k) for k in list(kwargs) if k not in _SORTED}
        # A Sequential parent passes `mask`, whether or not the wrapped layer takes one.
        mask, inner = extras.pop("mask", None), getattr(self, self.wrapped[0])
        if mask is not None and "mask" in inspect.signature(inner.call).parameters:
            extras["mask"] = mask
        if args:
            kwargs["more_args"] = list(args)
        for name, value in extras.items():
            tensors = any(hasattr(leaf, "shape") for leaf in keras.tree.flatten(value))
            kwargs.setdefault("tensors" if tensors else "options", {})[name] = value
        if not self.built:
            self._takes_extras = bool(kwargs.keys() - {"training"})
        return super().__call__(inputs, **kwargs)

    def build(self, input_shape: Any) -> None:
        # A layer with more arguments is built by its first call, which has them.
        parts = [getattr(self, name) for name in self.wrapped]
        if not (self._takes_extras or all(layer is None or layer.built for layer in parts)):
            self.compute_output_spec(
                keras.tree.map_shape_structure(
                    lambda shape: keras.KerasTensor((None, *shape[1:]), self.compute_dtype),
                    input_shape,
                )
            )

    def call_wrapped(
        self,
        inputs: Any,
        more_args: Any = (),
        tensors: Any = None,
        options: Any = None,
        training: Any = None,
        mask: Any = None,
        call: Callable[..., Any] = lambda layer, /, *args, **kwargs: layer(*args, **kwargs),
    ) -> Any:
        """`call(layer, *arguments)` for the wrapped layer, with the arguments as given."""
        keywords = {**(tensors or {}), **(options or {})}
        return call(getattr(self, self.wrapped[0]), inputs, *more_args, **keywords)

    def stock_calls(self, call: Callable[..., Any], inputs: Any, name: str, **kwargs: Any) -> Any:
        """As `stock_call`, with each wrapped layer applied by `call`."""
        return self.call_wrapped(inputs, **kwargs, call=call)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # The layers inside have attached the mask, if there is one.

    def get_config(self) -> dict[str, Any]:
        parts = {name: getattr(self, name) for name in self.wrapped}
        return {**super().get_config(), **keras.saving.serialize_keras_object(parts)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(**{k: keras.saving.deserialize_keras_object(v) for k, v in config.items()})
