"""`regularize`, and the model that it returns."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import keras

from keras_reg import backend, checks, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.layers import base
from keras_reg.layers.mixing import MixingLayer
from keras_reg.maths import random
from keras_reg.maths.tensors import dtype_of
from keras_reg.optimizers.stock import Regularizing, step_count, unwrapped
from keras_reg.training import augment as augmenting
from keras_reg.training import batch, compiling
from keras_reg.training.mixed import MixedLoss, MixedMetric
from keras_reg.training.penalties import Penalties, Rule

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
    penalties: Any = None,
    seed: int | None = None,
) -> "RegularizedModel":
    """Returns a model that augments, mixes and penalizes inside its compiled training step.

    It shares its weights with `model`. `evaluate`, `predict` and direct calls
    see the data unchanged. If `model` is compiled, so is the result.

    Args:
        model: A Sequential, Functional or subclassed model.
        augment: A layer or a list of layers, ours or Keras's, applied in order. For a
            model with several images, a dict from the input's key or position to those.
        mix: `MixUp`, `CutMix` or `MixUpCutMix`, applied after `augment`. The loss is
            weighted by λ, so targets need no encoding.
        penalties: A regularizer, constraint or `L0Gate`; a dict from layers, layer
            classes or path patterns to those; or a list of any of these.
        seed: Seeds each part of the other arguments that has no seed of its own.
    """
    regularized = RegularizedModel(model, augment=augment, mix=mix, penalties=penalties, seed=seed)
    if model.compiled:
        compiling.take_over(regularized, model)
    return regularized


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
        penalties: Any = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        _check_model(model)
        steps = augmenting.parse(augment)
        if mix is not None and not isinstance(mix, MixingLayer):
            expected = "an instance of MixUp, CutMix or MixUpCutMix from keras_reg, not from Keras"
            raise checks.invalid("mix", expected, mix)
        seed = None if seed is None else checks.integer("seed", seed)
        table = Penalties(model, penalties)
        # The policy decides whether `compile` scales the loss; casting is left to the model.
        super().__init__(
            name=name or f"regularized_{model.name}", dtype=model.dtype_policy, autocast=False
        )
        self.model = model
        self.augment = [layer for _, layer in steps]
        self.mix = mix
        self.penalties = table
        self.gates = list(table.gates)
        self.projections = list(table.projections)
        self.data_loss_tracker = keras.metrics.Mean(name="data_loss")
        self.penalty_tracker = keras.metrics.Mean(name="penalty")
        self.seed = seed
        # A namespace, since Keras would track metrics in a list, and log them twice.
        self._untracked = types.SimpleNamespace(
            keys=[key for key, _ in steps],
            compiled_with={},
            penalty=None,
            other_losses=None,
            penalized=False,
            evaluating=False,
        )
        self.supports_masking = True
        if hasattr(model, "output_names"):
            self.output_names = model.output_names
        for index, layer in enumerate([*self.augment, mix, *self.gates, *self.projections]):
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
                x = batch.with_channels(self.model, inputs)
                leaf = keras.tree.flatten(x)[augmenting.locate(key, x)]
                layer(keras.KerasTensor((None, *leaf.shape[1:]), dtype_of(leaf)))
        # Keras calls activity regularizers at inference too, where nothing reads their values.
        with schedules.at(None if training else 0):
            # An explicit False, since image layers inside the model augment by default.
            return self.penalties.forward(inputs, training=bool(training))

    def symbolic_call(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(
            f"{self.name} regularizes only in its own `fit`, so it would do nothing as a "
            "part of another model. Build on its `.model`, and regularize the outermost model."
        )

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            super().make_train_function(force)
            self.train_function: Any = backend.recoverable(self, self.train_function)

    def train_step(self, *args: Any) -> Any:
        prepare = functools.partial(batch.prepare, self.model, self._steps, self.mix)
        # Our optimizers apply the constraints themselves, ahead of their moving average.
        ours = isinstance(unwrapped(self.optimizer), Regularizing)
        after = None if ours or not self.penalties.constrained else self.penalties.constrain
        with schedules.at(backend.optimizer_value(self, step_count(self.optimizer), *args)):
            return backend.run_step(self, super().train_step, prepare, after, *args)

    def test_step(self, *args: Any) -> Any:
        with schedules.at(0), self._evaluating():
            return super().test_step(*args)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`. The loss is the data loss, without penalties."""
        with self._evaluating():
            return super().evaluate(*args, **kwargs)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        before, self._untracked.evaluating = self._untracked.evaluating, True
        try:
            yield
        finally:
            self._untracked.evaluating = before

    @property
    def losses(self) -> list[Tensor]:
        """The terms from `add_loss`, and then, if there are penalties, their sum."""
        if self._untracked.other_losses is not None:
            return list(self._untracked.other_losses)
        others, penalty = self._split_losses()
        return others if penalty is None else [*others, penalty]

    def _split_losses(self) -> tuple[list[Tensor], Tensor | None]:
        terms = list(super().losses)
        # On JAX, Keras reads `losses` after the forward pass and hands the result back here.
        if terms and terms[-1] is self._untracked.penalty:
            return terms[:-1], terms[-1]
        others, self._untracked.penalty = self.penalties.split(terms, self)
        return others, self._untracked.penalty

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        """The data loss, plus the penalties in training."""
        state = self._untracked
        with schedules.at(None if training else 0):
            state.other_losses, penalty = self._split_losses()
        try:
            loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        finally:
            state.other_losses = state.penalty = None
        terms = [] if penalty is None else [penalty]
        state.penalized = bool(terms or self.projections)
        if not (training and state.penalized):
            return loss
        terms += [projection.penalty(self, x) for projection in self.projections]
        penalty = sum(ops.cast(term, loss.dtype) for term in terms)
        size, replicas = batch.size(x), backend.replicas()
        self.data_loss_tracker.update_state(ops.stop_gradient(loss) * replicas, size)
        self.penalty_tracker.update_state(ops.stop_gradient(penalty), size)
        return loss + penalty / replicas

    def get_metrics_result(self) -> dict[str, Any]:
        results = dict(super().get_metrics_result())
        # `evaluate` returns what it returns for the plain model, so that it unpacks the same.
        if self._untracked.evaluating or not self._untracked.penalized:
            del results["data_loss"], results["penalty"]
        return results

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
        optimizer = keras.optimizers.get(optimizer)
        compiling.attach(optimizer, self.model, self.penalties)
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
        parts["penalties"] = self.penalties.get_config()
        config = keras.saving.serialize_keras_object(parts)
        config["model"].pop("compile_config", None)
        return {"name": self.name, "seed": self.seed, **config}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "RegularizedModel":
        build_config = config["model"].get("build_config")
        config = keras.saving.deserialize_keras_object(config, custom_objects)
        if build_config and isinstance(config["model"], keras.Sequential):
            # Keras would build it after this method, which needs its graph.
            config["model"].build_from_config(build_config)
        augment: dict[augmenting.InputKey, list[keras.Layer]] = {}
        for key, layer in config["augment"]:
            augment.setdefault(key, []).append(layer)
        penalties = [Rule(**rule) for rule in config["penalties"]]
        return cls(**{**config, "augment": augment, "penalties": penalties})


def _wrap(wrapper: type, identifiers: Any) -> Any:
    return keras.tree.map_structure(lambda v: v if v is None else wrapper(v), identifiers)
