"""Keras's SGD and AdamW, with our decay before their update and our proximal step after it."""

import collections
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras

from keras_reg import backend, checks
from keras_reg.backend import Tensor, ops
from keras_reg.optimizers.decay import DecayRules
from keras_reg.optimizers.sparsity import SparseWeight

# The proximal step averages the gradients of a zero over this share of the steps so far,
# up to this many. A longer memory holds more zeros, and frees a wrong one later.
_MEMORY_SHARE, _MEMORY_STEPS = 0.05, 300


def _fused(stock: Any) -> Any:
    """On PyTorch, Keras swaps in a class with a fused update, but not for a subclass."""
    return type(stock.__new__(stock))


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The optimizer inside a `LossScaleOptimizer`, and any other as it is."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def step_count(optimizer: keras.Optimizer) -> keras.Variable:
    """The batches that an optimizer has seen, at which Keras reads a learning rate's schedule.

    `iterations` counts updates, which are fewer under gradient accumulation.
    """
    return unwrapped(optimizer).variables[0]


class Regularizing(keras.Optimizer):
    """Abstract. What our optimizers add to the stock class that follows among their bases."""

    def __init__(
        self,
        *args: Any,
        decay_rules: Mapping[Any, float] | None = None,
        model: keras.Model | None = None,
        exempt_bias_and_norm: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.weight_decay: float | None
        if self.weight_decay is not None:
            self.weight_decay = checks.number("weight_decay", self.weight_decay, "[0, inf)")
        self.exempt_bias_and_norm = checks.boolean("exempt_bias_and_norm", exempt_bias_and_norm)
        # A namespace, since Keras would track and save what these hold.
        self._own = types.SimpleNamespace(
            rules=DecayRules(decay_rules, self.exempt_bias_and_norm, model),
            idle_decay=None,
            added={},
            variables=[],
            weights={},
            decay={},
            strengths={},
        )

    def pace(self) -> tuple[float, float]:
        """How far a steady gradient of 1 moves a weight at rate 1, and over how many steps."""
        raise NotImplementedError

    def attach(self, model: keras.Model, added: Mapping[int, Sequence[Any]]) -> None:
        """Takes from `compile` the model, and the penalties added to each variable's `id`."""
        own = self._own
        for key, weight in own.weights.items():
            changed = SparseWeight(weight.variable, added.get(key, ()))
            if key in added and changed.needs_dual() and "dual" not in weight.slots:
                raise ValueError(
                    f"`optimizer` was built without the penalty on {weight.variable.path}, so it "
                    "has no state for exact zeros there. Pass a new optimizer."
                )
        for key, weight in own.weights.items():
            weight.added = added.get(key, ())
        own.added, own.rules.model = added, model
        self._choose_weights()

    def exclude_from_weight_decay(
        self,
        var_list: Iterable[keras.Variable] | None = None,
        var_names: Iterable[str] | str | None = None,
    ) -> None:
        """Also spares the given variables, and those whose name matches one of the patterns."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        names = [var_names] if isinstance(var_names, str) else var_names
        self._own.rules.exclude(var_list or (), names or ())

    def add_variable_from_reference(
        self, reference_variable: keras.Variable, name: str | None = None, *args: Any, **kwargs: Any
    ) -> keras.Variable:
        slot = super().add_variable_from_reference(reference_variable, name, *args, **kwargs)
        if id(reference_variable) in self._own.weights:
            self._own.weights[id(reference_variable)].slots[name] = slot
        return slot

    def build(self, var_list: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        own, default = self._own, self.weight_decay or 0.0
        strengths = dict(
            zip(map(id, var_list), own.rules.strengths(var_list, default), strict=True)
        )
        weights = {id(v): SparseWeight(v, own.added.get(id(v), ())) for v in var_list}
        penalized = [weight.variable for weight in weights.values() if weight.needs_dual()]
        own.variables, own.weights, own.strengths = list(var_list), weights, strengths
        # Keras decays the weights at the default strength, and `apply` those at any other.
        own.decay = {key: s for key, s in strengths.items() if s not in (0, default)}
        others = [v for v in var_list if not default or strengths[id(v)] != default]
        if len(others) == len(var_list):
            # PyTorch's fused decay fails on an empty list.
            own.idle_decay, self.weight_decay = self.weight_decay, None
        super().exclude_from_weight_decay(others)
        super().build(var_list)
        for variable in penalized:
            self.add_variable_from_reference(variable, "dual")
        if penalized:
            self._memory = self.add_variable((), dtype="float32", name="proximal_memory")
        self._choose_weights()

    def decayed(self) -> dict[float, int]:
        """Each strength of decay, with the number of weights that it acts on once built."""
        return dict(collections.Counter(filter(None, self._own.strengths.values())))

    def _choose_weights(self) -> None:
        self._own.active = [
            weight
            for weight in self._own.weights.values()
            if "dual" in weight.slots
            or any(isinstance(c, keras.constraints.Constraint) for c in weight.added)
            or (self.use_ema and weight.has_zeros())
        ]

    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        own = self._own
        variables = own.variables if trainable_variables is None else list(trainable_variables)
        if variables and len(grads):
            self.build(variables)
        if not self.built or not (own.decay or own.active) or len(grads) != len(variables):
            super().apply(grads, trainable_variables)
            return

        grads = list(grads)
        index = {id(v): i for i, v in enumerate(variables) if grads[i] is not None}
        rate = ops.cast(ops.convert_to_tensor(self.learning_rate), "float32")
        active = [weight for weight in own.active if id(weight.variable) in index]
        pending = []
        for weight in active:
            if "dual" in weight.slots:
                i, scale = index[id(weight.variable)], (self.loss_scale_factor or 1.0)
                grads[i], known = weight.before(grads[i], scale / backend.replicas())
                pending.append((weight, known))
        size = self._proximal_size(rate) if pending else None
        self._decay([v for v in variables if id(v) in index and id(v) in own.decay], rate)
        super().apply(grads, variables)
        for weight, known in pending:
            weight.after(size, **known)
        for weight in active:
            weight.project()

    def _decay(self, variables: Sequence[keras.Variable], rate: Tensor) -> None:
        steps = self.gradient_accumulation_steps
        if variables and steps:
            rate = rate * ops.cast((step_count(self).value + 1) % steps == 0, "float32")
        groups: dict[float, list[keras.Variable]] = {}
        for variable in variables:
            groups.setdefault(self._own.decay[id(variable)], []).append(variable)
        for strength, group in groups.items():
            backend.shrink(group, rate * strength)

    def _proximal_size(self, rate: Tensor) -> Tensor:
        """The `size` of `maths.proximal`. It does not fall with the rate, so zeros settle."""
        distance, steps = self.pace()
        distance, memory = rate * distance, ops.convert_to_tensor(self._memory.value)
        growth = distance * (_MEMORY_SHARE / (self.gradient_accumulation_steps or 1))
        memory = ops.where(memory < distance * _MEMORY_STEPS, memory + growth, memory)
        self._memory.assign(memory)
        # With less than the optimizer's own memory, momentum would carry weights through zero.
        return ops.clip(ops.maximum(memory, distance * steps), 1e-12, 1e30)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        super().finalize_variable_values(var_list)
        # On JAX a weight now shares a buffer with its average, on which the next `fit` would fail.
        for variable in var_list if self.use_ema else ():
            variable.assign(variable.numpy())

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "weight_decay": self.weight_decay
            if self.weight_decay is not None
            else self._own.idle_decay,
            "exempt_bias_and_norm": self.exempt_bias_and_norm,
            "decay": self._own.rules.get_config(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        decay = config.pop("decay", None)
        optimizer = super().from_config(config, custom_objects)
        if decay is not None:
            optimizer._own.rules.load_config(decay)  # noqa: SLF001
        return optimizer


@keras.saving.register_keras_serializable("keras_reg")
class SGD(Regularizing, _fused(keras.optimizers.SGD)):  # type: ignore[misc]
    """`keras.optimizers.SGD`, with the further arguments and the exact zeros of our `AdamW`."""

    def pace(self) -> tuple[float, float]:
        steps = 1 / max(1 - self.momentum, 1e-3)
        return steps, steps


@keras.saving.register_keras_serializable("keras_reg")
class AdamW(Regularizing, _fused(keras.optimizers.AdamW)):  # type: ignore[misc]
    """`keras.optimizers.AdamW`, with decay rules that are saved, and exact zeros.

    Each step decays a weight by θ ← (1 − learning_rate · strength) · θ. Weights
    under `L1`, `L1L2` or `GroupLasso` also get a proximal step.

    Args:
        *args, **kwargs: Those of `keras.optimizers.AdamW`.
        decay_rules: A dict from layers, layer classes or path patterns to the
            strength that replaces `weight_decay` there. Later rules win.
        model: The model in which `decay_rules` looks for layer classes. A
            regularized model supplies itself.
        exempt_bias_and_norm: Whether to spare biases, normalization weights, and
            other scalars and vectors. `exclude_from_weight_decay` adds to these.
    """

    def pace(self) -> tuple[float, float]:
        return 1.0, 1 / max(1 - self.beta_1, 1e-3)
