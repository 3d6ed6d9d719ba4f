"""`regularize`, and the model that it returns."""

import functools
import types
from typing import Any

import keras

from keras_reg import backend, checks, schedules
from keras_reg.layers import base, chain, states
from keras_reg.layers.batches import Batch
from keras_reg.layers.manifold import ManifoldMixUp
from keras_reg.layers.mixing import MixingLayer
from keras_reg.maths.tensors import dtype_of
from keras_reg.optimizers.stock import Regularizing, step_count, unwrapped
from keras_reg.surgery import ids
from keras_reg.surgery.depth import Block, Blocks
from keras_reg.training import batch, compiling, ranges
from keras_reg.training.labels import LabelNoise
from keras_reg.training.mixed import MixedLoss, MixedMetric
from keras_reg.training.network import Network
from keras_reg.training.objective import PenalizedModel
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
    stochastic_depth: Any = None,
    dropout: Any = None,
    label_noise: Any = None,
    penalties: Any = None,
    seed: int | None = None,
) -> "RegularizedModel":
    """Returns a model that applies the given methods inside its compiled training step.

    It shares its weights with `model`. `evaluate`, `predict` and direct calls
    see the data unchanged. If `model` is compiled, so is the result.

    Args:
        model: A Sequential, Functional or subclassed model.
        augment: A layer or a list of layers, ours or Keras's, applied in order. For a
            model with several images, a dict from the input's key or position to those.
        mix: `MixUp`, `CutMix`, `MixUpCutMix` or `ManifoldMixUp`, applied after
            `augment`. The loss is weighted by λ, so targets need no encoding.
        stochastic_depth: The drop rate of the last residual block; earlier ones get
            linearly less. Or a dict from selectors of blocks to the rate of the last
            of each. Print the result's `blocks` to see what was found.
        dropout: The rate of a `Dropout` ahead of the last layer of each output.
        label_noise: For classes, the chance that a label turns into another. For
            regression, the standard deviation of added noise. Or a dict of these by output.
        penalties: A regularizer, constraint or `L0Gate`; a dict from layers, layer
            classes or path patterns to those; or a list of any of these.
        seed: Seeds each part of the other arguments that has no seed of its own.
    """
    regularized = RegularizedModel(
        model,
        augment=augment,
        mix=mix,
        stochastic_depth=stochastic_depth,
        dropout=dropout,
        label_noise=label_noise,
        penalties=penalties,
        seed=seed,
    )
    if model.compiled:
        compiling.take_over(regularized, model)
    return regularized


def check_model(model: Any) -> None:
    """Raises unless `model` can be wrapped."""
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


def _from_model(name: str) -> property:
    return property(lambda self: getattr(self.model, name), doc="That of the wrapped model.")


def _from_graph(name: str) -> property:
    doc = "That of the wrapped model, with any gates in place."
    return property(lambda self: getattr(self.penalties.network, name), doc=doc)


@base.register
class RegularizedModel(PenalizedModel):
    """What `regularize` returns. The user's model stays intact as `model`."""

    def __init__(
        self,
        model: keras.Model,
        *,
        augment: Any = None,
        mix: MixingLayer | None = None,
        stochastic_depth: Any = None,
        dropout: Any = None,
        label_noise: Any = None,
        penalties: Any = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        check_model(model)
        steps = chain.parse(
            "augment", augment, "Pass keras_reg's MixUp, CutMix or MixUpCutMix as `mix`."
        )
        if mix is not None and not isinstance(mix, MixingLayer):
            expected = "one mixing layer, from keras_reg and not from Keras"
            raise checks.invalid("mix", expected, mix)
        seed = None if seed is None else checks.integer("seed", seed)
        if mix is not None and not isinstance(mix, ManifoldMixUp):
            ids.refuse_hidden(model, "`mix`")
        table = Penalties(model, penalties)
        network = Network(table, stochastic_depth, dropout, mix)
        noise = None if label_noise is None else LabelNoise(label_noise)
        # The policy decides whether `compile` scales the loss; casting is left to the model.
        super().__init__(
            table,
            name=name or f"regularized_{model.name}",
            dtype=model.dtype_policy,
            autocast=False,
        )
        self.augment = [layer for _, layer in steps]
        self.mix = mix
        self.label_noise = noise
        self.network = network
        stock = [layer for _, layer in steps if not isinstance(layer, base.RandomLayer)]
        self.random_states = states.ModelStates(stock, network.random_layers, model, seed)
        self.seed = seed
        # A namespace, since Keras would track metrics in a list, and log them twice.
        self._untracked = types.SimpleNamespace(keys=[key for key, _ in steps], compiled_with={})
        self.supports_masking = True
        if hasattr(model, "output_names"):
            self.output_names = model.output_names
        if seed is not None:
            given = [*self.augment, mix, *self.gates, *self.projections, noise]
            unseeded = [x for x in given if x is not None and getattr(x, "seed", None) is None]
            states.seed([*unseeded, *network.random_layers], seed)

    # Keras also saves by `layers`, so a weights file fits the wrapper and the model alike.
    layers = _from_model("layers")
    input = _from_graph("input")
    output = _from_graph("output")
    inputs = _from_graph("inputs")
    outputs = _from_graph("outputs")
    input_shape = _from_model("input_shape")
    output_shape = _from_model("output_shape")

    @property
    def blocks(self) -> Blocks:
        """The blocks that `stochastic_depth` drops, with their rates and the expected depth."""
        return self.network.blocks

    @property
    def mixing_points(self) -> list[str]:
        """The layers after which `ManifoldMixUp` mixes."""
        return list(self.network.mixing_points)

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
    def _steps(self) -> list[chain.Step]:
        return list(zip(self._untracked.keys, self.augment, strict=True))

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        # Keras builds a model by calling it, and on JAX no state can be made in the step.
        for key, layer in self._steps:
            if not layer.built:
                x = batch.with_channels(self.model, inputs)
                leaf = keras.tree.flatten(x)[chain.locate(key, x)]
                layer(keras.KerasTensor((None, *leaf.shape[1:]), dtype_of(leaf)))
        inputs = batch.to_declared_size(self, self._steps, Batch(inputs)).x
        # Keras calls activity regularizers at inference too, where nothing reads their values.
        with schedules.at(None if training else 0):
            return self.network(inputs, bool(training))

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        """The loss, on masks that are cut as `call` cut their images."""
        if x is not None:
            x, y, sample_weight = batch.to_declared_size(
                self, self._steps, Batch(x, y, sample_weight)
            )
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """The metrics, on the same masks."""
        if x is not None:
            x, y, sample_weight = batch.to_declared_size(
                self, self._steps, Batch(x, y, sample_weight)
            )
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def symbolic_call(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(
            f"{self.name} regularizes only in its own `fit`, so it would do nothing as a "
            "part of another model. Build on its `.model`, and regularize the outermost model."
        )

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.fit`."""
        ranges.check(self.model, self._steps, x)
        return super().fit(x, *args, **kwargs)

    def make_train_function(self, force: bool = False) -> None:
        # Again, since the optimizer may have served another regularized model meanwhile.
        compiling.attach(self.optimizer, self.model, self.penalties)
        if force or self.train_function is None:
            super().make_train_function(force)
            step = backend.seeded(self.train_function, self.random_states.steps)
            self.train_function: Any = backend.recoverable(self, step)

    def train_step(self, *args: Any) -> Any:
        prepare = functools.partial(batch.prepare, self, self._steps)
        # Our optimizers apply the constraints themselves, ahead of their moving average.
        ours = isinstance(unwrapped(self.optimizer), Regularizing)
        after = None if ours or not self.penalties.constrained else self.penalties.constrain
        with schedules.at(backend.optimizer_value(self, step_count(self.optimizer), *args)):
            try:
                return backend.run_step(self, super().train_step, prepare, after, *args)
            finally:
                ManifoldMixUp.forget()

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
        if self.mix is not None or self.label_noise is not None:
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

    def get_config(self) -> dict[str, Any]:
        parts = {"model": self.model, "augment": list(map(list, self._steps)), "mix": self.mix}
        parts["penalties"] = self.penalties.get_config()
        parts["stochastic_depth"] = [dict(vars(block)) for block in self.blocks]
        parts["dropout"] = self.network.dropout
        parts["label_noise"] = (
            [[k, *v] for k, v in self.label_noise.entries()] if self.label_noise else []
        )
        config = keras.saving.serialize_keras_object(parts)
        config["model"].pop("compile_config", None)
        return {"name": self.name, "seed": self.seed, **config}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "RegularizedModel":
        build_config = config["model"].get("build_config")
        config = keras.saving.deserialize_keras_object(config, custom_objects)
        if build_config and not config["model"].built:
            # Keras would build it after this method, which needs its graph and its layers.
            config["model"].build_from_config(build_config)
        augment: dict[chain.InputKey, list[keras.Layer]] = {}
        for key, layer in config["augment"]:
            augment.setdefault(key, []).append(layer)
        blocks = [Block(**block) for block in config["stochastic_depth"]]
        parts = {
            "augment": augment,
            "stochastic_depth": Blocks(blocks) if blocks else None,
            "label_noise": {key: entry for key, *entry in config["label_noise"]} or None,
            "penalties": [Rule(**rule) for rule in config["penalties"]],
        }
        return cls(**{**config, **parts})


def _wrap(wrapper: type, identifiers: Any) -> Any:
    return keras.tree.map_structure(lambda v: v if v is None else wrapper(v), identifiers)
