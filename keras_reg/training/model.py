"""`regularize`, and the model that it returns."""

import contextlib
import types
import warnings
from typing import Any

import keras

from keras_reg import backend, checks, inspection
from keras_reg.backend import Tensor, ops
from keras_reg.layers import base
from keras_reg.layers.mixing import MixingLayer, is_blendable
from keras_reg.maths import random
from keras_reg.maths.tensors import dtype_of, is_float
from keras_reg.training import augment as augmenting
from keras_reg.training.mixed import MixedLoss, MixedMetric, MixedTarget

# The wrapper runs Keras's own versions of these, so a model's overrides would be lost.
_REPLACED_METHODS = (
    "train_step",
    "test_step",
    "predict_step",
    "compute_loss",
    "compute_metrics",
    "make_train_function",
    "fit",
    "evaluate",
    "predict",
)


def regularize(
    model: keras.Model,
    *,
    augment: Any = None,
    mix: MixingLayer | None = None,
    seed: int | None = None,
) -> "RegularizedModel":
    """Returns a model that augments and mixes each batch inside its compiled training step.

    It shares its weights with `model`. `evaluate`, `predict` and direct calls
    see the data unchanged. If `model` is compiled, so is the result.

    Args:
        model: A Sequential, Functional or subclassed model.
        augment: A layer or a list of layers, ours or Keras's, applied in order. For a
            model with several images, a dict from the input's key or position to those.
        mix: `MixUp`, `CutMix` or `MixUpCutMix`, applied after `augment`. The loss is
            weighted by λ, so targets need no encoding.
        seed: Seeds each layer of `augment` and `mix` that has no seed of its own.
    """
    regularized = RegularizedModel(model, augment=augment, mix=mix, seed=seed)
    if model.compiled:
        _compile_like(regularized, model)
    return regularized


def _compile_like(regularized: keras.Model, model: keras.Model) -> None:
    # Keras shows `metrics` only in serialized form, from which unregistered functions
    # cannot be rebuilt. The result then stays uncompiled, and `fit` asks for `compile`.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(TypeError, ValueError):
        config = {**model.get_compile_config(), "optimizer": None, "loss": None}
        config = keras.saving.deserialize_keras_object(config)
        scaled = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        config.update(optimizer=model.optimizer, loss=model.loss, auto_scale_loss=scaled)
        regularized.compile(**config)


def _check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise checks.invalid("model", "a Keras model", model)
    if isinstance(model, RegularizedModel):
        raise ValueError(
            "`model` is regularized already. Pass its `.model` attribute, with all the "
            f"arguments in one call. Received: model={model!r}."
        )
    for name in _REPLACED_METHODS:
        if getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name):
            raise ValueError(
                f"`model` must use Keras's own `{name}`, but {type(model).__name__} overrides it, "
                "and `regularize` would skip that code. Call the augmentation and mixing layers "
                "in the model's own step, or express an extra loss with `add_loss`."
            )


def _random_states(layer: keras.Layer) -> list[keras.Variable]:
    """The state of each seed generator in a layer: its variables that are not weights."""
    weights = {id(weight) for weight in layer.weights}
    return [variable for variable in layer.variables if id(variable) not in weights]


def _from_model(name: str) -> property:
    return property(lambda self: getattr(self.model, name), doc="That of the wrapped model.")


@base.register
class RegularizedModel(keras.Model):
    """What `regularize` returns. The user's model stays intact as `model`."""

    def __init__(
        self,
        model: keras.Model,
        *,
        augment: Any = None,
        mix: MixingLayer | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        _check_model(model)
        steps = augmenting.parse(augment)
        if mix is not None and not isinstance(mix, MixingLayer):
            expected = "an instance of MixUp, CutMix or MixUpCutMix from keras_reg, not from Keras"
            raise checks.invalid("mix", expected, mix)
        seed = None if seed is None else checks.integer("seed", seed)
        # The policy decides whether `compile` scales the loss; casting is left to the model.
        super().__init__(
            name=name or f"regularized_{model.name}", dtype=model.dtype_policy, autocast=False
        )
        self.model = model
        self.augment = [layer for _, layer in steps]
        self.mix = mix
        self.seed = seed
        # A namespace, since Keras would track metrics in a list, and log them twice.
        self._untracked = types.SimpleNamespace(keys=[key for key, _ in steps], compiled_with={})
        self.supports_masking = True
        if hasattr(model, "output_names"):
            self.output_names = model.output_names
        for index, layer in enumerate([*self.augment, mix]):
            if seed is not None and layer is not None and getattr(layer, "seed", None) is None:
                for part, state in enumerate(_random_states(layer)):
                    base.import_state(state, [random.child_seed(seed, (index, part)), 0])

    # Keras also saves by `layers`, so a weights file fits the wrapper and the model alike.
    layers = _from_model("layers")
    input = _from_model("input")
    output = _from_model("output")
    inputs = _from_model("inputs")
    outputs = _from_model("outputs")
    input_shape = _from_model("input_shape")
    output_shape = _from_model("output_shape")

    @property
    def built(self) -> bool:
        """Whether the wrapped model is built, which can happen without a call to this one."""
        return bool(self.model.built)

    @built.setter
    def built(self, value: bool) -> None:
        pass

    @property
    def active_optimizer(self) -> keras.Optimizer:
        """`optimizer`, under a name that Keras reaches before `model` when it saves.

        It stores an object at the first path that leads to it, and the wrapped
        model may hold the same optimizer.
        """
        return self.optimizer

    @property
    def _steps(self) -> list[tuple[augmenting.InputKey, keras.Layer]]:
        return list(zip(self._untracked.keys, self.augment, strict=True))

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        # Keras builds a model by calling it, and on JAX no state can be made in the step.
        for key, layer in self._steps:
            if not layer.built:
                x = self._with_channels(inputs)
                leaf = keras.tree.flatten(x)[augmenting.locate(key, x)]
                layer(keras.KerasTensor((None, *leaf.shape[1:]), dtype_of(leaf)))
        # An explicit False, since image layers inside the model augment by default.
        return self.model(inputs, training=bool(training))

    def symbolic_call(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(
            f"{self.name} augments and mixes only in its own `fit`, so it would do nothing as a "
            "part of another model. Build on its `.model`, and regularize the outermost model."
        )

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            super().make_train_function(force)
            self.train_function: Any = backend.recoverable(self, self.train_function)

    def train_step(self, *args: Any) -> Any:
        return backend.train_step(
            super().train_step, self._prepare, lambda: self.non_trainable_variables, *args
        )

    def _with_channels(self, x: Any) -> Any:
        """Adds the channel axis that the model would add, so that width is not taken for it."""
        leaves = [
            v[..., None]
            if v is not None and spec is not None and spec.shape[len(v.shape) :] == (1,)
            else v
            for v, spec in zip(
                keras.tree.flatten(x), inspection.declared_inputs(self.model, x), strict=True
            )
        ]
        return keras.tree.pack_sequence_as(x, leaves)

    def _prepare(self, data: Any) -> Any:
        x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
        # On PyTorch, batches from a DataLoader are still on the host.
        x, y, weight = keras.tree.map_structure(
            lambda v: v if v is None else ops.convert_to_tensor(v), (x, y, weight)
        )
        x = augmenting.apply(self._steps, self._with_channels(x), y)
        if self.mix is None:
            return x, y, weight
        if y is None:
            raise ValueError("`mix` needs targets. Received: a batch of inputs alone.")
        specs = inspection.declared_inputs(self.model, x)
        blendable = list(map(self._is_blendable, keras.tree.flatten(x), specs))
        x, mix, grid = self.mix.mix_inputs(x, blendable)
        layer = self.mix

        def mark(target: Tensor) -> MixedTarget | None:
            if target is None:
                return None
            return MixedTarget(target, mix, layer.target_start(target, grid, not is_float(target)))

        return x, keras.tree.map_structure(mark, y), weight

    def _is_blendable(self, x: Tensor, spec: keras.KerasTensor | None) -> bool:
        if x is None or spec is None:
            return x is not None and is_blendable(x)
        if inspection.holds_ids(self.model, spec):
            return False
        if is_float(spec):
            return is_blendable(x) or dtype_of(x) == "uint8"
        return is_blendable(spec)

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """As `keras.Model.compile`."""
        given = {"loss": loss, "metrics": metrics, "weighted_metrics": weighted_metrics}
        if self.mix is not None:
            loss = _wrap(MixedLoss, loss)
            metrics, weighted_metrics = (
                _wrap(MixedMetric, m) if keras.tree.is_nested(m) else m
                for m in (metrics, weighted_metrics)
            )
        super().compile(optimizer, loss, loss_weights, metrics, weighted_metrics, *args, **kwargs)
        self._untracked.compiled_with = given
        self.loss = given["loss"]

    def get_compile_config(self) -> dict[str, Any]:
        given = keras.saving.serialize_keras_object(self._untracked.compiled_with)
        return {**super().get_compile_config(), **given}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None and self.built:
            self.optimizer.build(self.trainable_variables)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> Any:
        """As `keras.Model.export`, with the input signature of the wrapped model."""
        if input_signature is None and not hasattr(self.model, "inputs"):
            return self.model.export(filepath, format, verbose, **kwargs)
        if input_signature is None:
            sequential = isinstance(self.model, keras.Sequential)
            input_signature = self.model.inputs if sequential else [self.model.input]
        return super().export(filepath, format, verbose, input_signature, **kwargs)

    def _stock_states(self) -> dict[str, keras.Variable]:
        """The random states that Keras's own layers in `augment` do not save."""
        return {
            f"random_state_{index}_{part}": state
            for index, layer in enumerate(self.augment)
            if not isinstance(layer, base.RandomLayer)
            for part, state in enumerate(_random_states(layer))
        }

    def save_own_variables(self, store: Any) -> None:
        for name, state in self._stock_states().items():
            store[name] = base.export_state(state)

    def load_own_variables(self, store: Any) -> None:
        for name, state in self._stock_states().items():
            base.load_state(state, store, name)

    def get_config(self) -> dict[str, Any]:
        parts = {"model": self.model, "augment": list(map(list, self._steps)), "mix": self.mix}
        config = keras.saving.serialize_keras_object(parts)
        config["model"].pop("compile_config", None)
        return {"name": self.name, "seed": self.seed, **config}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "RegularizedModel":
        config = keras.saving.deserialize_keras_object(config, custom_objects)
        augment: dict[augmenting.InputKey, list[keras.Layer]] = {}
        for key, layer in config["augment"]:
            augment.setdefault(key, []).append(layer)
        return cls(**{**config, "augment": augment})


def _wrap(wrapper: type, identifiers: Any) -> Any:
    return keras.tree.map_structure(lambda v: v if v is None else wrapper(v), identifiers)
