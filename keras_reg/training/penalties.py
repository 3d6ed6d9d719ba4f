"""The `penalties` argument: one table from weights and layers to what acts on them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from keras_reg import checks, inspection, selection
from keras_reg.backend import Tensor, ops
from keras_reg.constraints import Projection
from keras_reg.layers.gates import L0Gate
from keras_reg.layers.noise import WeightNoise
from keras_reg.maths.tensors import is_float, widen
from keras_reg.regularizers import ActivityL1, GroupLasso, JacobianPenalty, KLSparsity
from keras_reg.surgery import replay
from keras_reg.training.jacobian import Projections

_ARGUMENT = "penalties"
_ON_OUTPUTS = (ActivityL1, KLSparsity)
Constraint = keras.constraints.Constraint


@dataclass
class Rule:
    """A penalty and its targets, by position, since automatic names can change on loading."""

    penalty: Any
    #: Positions in `model.weights`.
    weights: Sequence[int] = ()
    #: Addresses of layers, as in `inspection.Place`.
    layers: Sequence[Sequence[int]] = ()
    #: Positions in `model.inputs`.
    inputs: Sequence[int] = ()


def _parse(model: keras.Model, penalties: Any, selector: Any = None) -> list[Rule]:
    if penalties is None and selector is None:
        return []
    if isinstance(penalties, Rule):
        return [penalties]
    if isinstance(penalties, list | tuple):
        return [rule for item in penalties for rule in _parse(model, item, selector)]
    if isinstance(penalties, Mapping) and selector is None:
        return [
            rule
            for key, value in penalties.items()
            for rule in _parse(model, value, list(selection.parts(_ARGUMENT, key)))
        ]
    if not isinstance(penalties, keras.Regularizer | Constraint | L0Gate):
        expected = "instances of regularizers, constraints or L0Gate, alone, in a list or in a dict"
        raise checks.invalid(_ARGUMENT, expected, penalties)
    if isinstance(penalties, JacobianPenalty):
        if selector is not None:
            raise checks.invalid(_ARGUMENT, "given JacobianPenalty outside any dict", selector)
        return [Rule(penalties)]
    if not model.built:
        raise ValueError(
            f"`{_ARGUMENT}` needs a built model, to find its weights and layers. Give {model.name} "
            "a `keras.Input`, or call it on a batch."
        )
    if isinstance(penalties, L0Gate):
        return [_gate_rule(model, penalties, selector)]
    if isinstance(penalties, _ON_OUTPUTS):
        if selector is None:
            raise ValueError(
                f"{type(penalties).__name__} needs the layers whose outputs it penalizes, as in "
                f'`{_ARGUMENT}={{"hidden": penalty}}`. Received: {_ARGUMENT}={penalties!r}.'
            )
        return [Rule(penalties, layers=[place.address for place in _places(model, selector)])]
    return [_weight_rule(model, penalties, selector or [model])]


def _places(model: keras.Model, parts: Sequence[Any]) -> list[inspection.Place]:
    found = {}
    for part in parts:
        if not (places := selection.layers(part, model)):
            paths = [place.path for place in inspection.places(model)][1:]
            raise selection.no_match(_ARGUMENT, part, "layer", paths)
        found.update({place.address: place for place in places})
    return list(found.values())


def _weight_rule(model: keras.Model, penalty: Any, parts: Sequence[Any]) -> Rule:
    weights, chosen = model.weights, set[int]()
    for part in parts:
        positions = selection.weights(part, weights, model)
        if not any(weights[i].trainable for i in positions):
            paths = [weight.path for weight in model.trainable_weights]
            raise selection.no_match(_ARGUMENT, part, "trainable weight", paths)
        chosen.update(positions)
    for weight in (weights[i] for i in chosen if isinstance(penalty, GroupLasso | Projection)):
        try:
            penalty.spanned_axes(weight.shape)
        except ValueError as error:
            raise ValueError(f"{penalty!r} does not fit {weight.path}. {error}") from None
    return Rule(penalty, weights=sorted(chosen))


def _gate_rule(model: keras.Model, gate: L0Gate, parts: Sequence[Any] | None) -> Rule:
    places = [] if parts is None else _places(model, parts)
    ways = [place.address[:n] for place in places for n in range(len(place.address))]
    for parent in (inspection.at_address(model, address) for address in [(), *ways]):
        if not inspection.has_graph(parent):
            raise ValueError(
                f"L0Gate cannot be added inside {parent.name} ({type(parent).__name__}), since "
                "only Sequential and Functional models can be edited. Put the layer in its code."
            )
    if any(place.layer is model for place in places):
        raise checks.invalid(_ARGUMENT, "given L0Gate for layers inside the model", parts)
    if places:
        return Rule(gate, layers=[place.address for place in places])
    inputs = [
        i for i, x in enumerate(model.inputs) if is_float(x) and not inspection.holds_ids(model, x)
    ]
    if not inputs:
        raise ValueError(
            "L0Gate without a selector gates the float inputs, and there are none. Name a layer. "
            f"Received: inputs {model.inputs}."
        )
    return Rule(gate, inputs=inputs)


class _Watcher:
    """A layer's own activity regularizer, plus those that were added."""

    def __init__(self, own: Any, added: Sequence[Any]) -> None:
        self.all = [penalty for penalty in (own, *added) if penalty is not None]

    def __call__(self, output: Tensor) -> Tensor:
        return sum(penalty(widen(output)) for penalty in self.all)


class Penalties:
    """The table. The loss reads it, and `compile` hands it to our optimizers."""

    def __init__(self, model: keras.Model, penalties: Any) -> None:
        self.model, self.rules = model, _parse(model, penalties)
        each = [rule.penalty for rule in self.rules]
        self.constrained = any(isinstance(penalty, Constraint) for penalty in each)
        self.projections = [Projections(p) for p in each if isinstance(p, JacobianPenalty)]
        self.gates: list[L0Gate] = []
        after: dict[int, L0Gate] = {}
        on_inputs: dict[int, L0Gate] = {}
        for rule in (rule for rule in self.rules if isinstance(rule.penalty, L0Gate)):
            layers = [inspection.at_address(model, address) for address in rule.layers]
            targets = [(after, id(layer), layer.name) for layer in layers]
            targets += [(on_inputs, i, model.inputs[i].name) for i in rule.inputs]
            for gates, key, name in targets:
                if key in gates:
                    raise ValueError(f"`{_ARGUMENT}` puts two gates on {name}. Keep one.")
                alone = len(targets) == 1 and each.count(rule.penalty) == 1
                gates[key] = rule.penalty if alone else self._copy(rule.penalty, name)
                self.gates.append(gates[key])
        #: What computes the predictions: the model, or a second graph that holds the gates too.
        self.network = replay.insert(model, after, on_inputs) if self.gates else model

    def _copy(self, gate: L0Gate, target: str) -> Any:
        seed = None if gate.seed is None else gate.seed + len(self.gates)
        return L0Gate.from_config({**gate.get_config(), "name": f"{target}_gate", "seed": seed})

    # Found on first use, since a loaded model has no weights yet when it is wrapped.
    @functools.cached_property
    def on_weights(self) -> list[tuple[keras.Variable, list[Any]]]:
        """Each weight that has added regularizers or constraints, with those."""
        table: dict[int, list[Any]] = {}
        for rule in self.rules:
            for position in rule.weights:
                table.setdefault(position, []).append(rule.penalty)
        weights = self.model.weights
        return [(weights[position], added) for position, added in table.items()]

    @functools.cached_property
    def _on_outputs(self) -> list[tuple[keras.Layer, list[Any]]]:
        table: dict[tuple[int, ...], list[Any]] = {}
        for rule in (rule for rule in self.rules if isinstance(rule.penalty, _ON_OUTPUTS)):
            for address in rule.layers:
                table.setdefault(tuple(address), []).append(rule.penalty)
        return [(inspection.at_address(self.model, a), added) for a, added in table.items()]

    def watchers(self) -> list[tuple[keras.Layer, Any]]:
        """Each layer with added activity penalties, and its `activity_regularizer` with those."""
        return [
            (layer, _Watcher(layer.activity_regularizer, added))
            for layer, added in self._on_outputs
        ]

    def split(self, terms: list[Tensor], owner: keras.Model) -> tuple[list[Tensor], Tensor | None]:
        """Parts `owner.losses` into its other terms, and the sum of all penalties."""
        others, penalties = terms, []
        if terms:
            # Keras lists the terms of weight regularizers last.
            count = len(terms) - sum(w.regularizer is not None for w in owner.trainable_weights)
            others, penalties = terms[:count], terms[count:]
        if others:
            watched = {id(layer) for layer, _ in self._on_outputs}

            def penalizes(layer: keras.Layer) -> bool:
                if isinstance(layer, WeightNoise):  # It takes over the losses of its layer.
                    return any(map(penalizes, inspection.walk(layer.layer)))
                return bool(
                    id(layer) in watched or isinstance(layer, L0Gate) or layer.activity_regularizer
                )

            marked = [
                term
                for layer in inspection.walk(owner)
                if penalizes(layer)
                for term in layer.losses
            ]
            ids = set(map(id, marked))
            penalties += [term for term in others if id(term) in ids]
            others = [widen(term) for term in others if id(term) not in ids]
        for weight, added in self.on_weights:
            if weight.trainable:
                penalties += [p(weight.value) for p in added if not isinstance(p, Constraint)]
        terms = [ops.cast(ops.convert_to_tensor(term), "float32") for term in penalties]
        return others, sum(ops.sum(t) if len(t.shape) else t for t in terms) if terms else None

    def constrain(self) -> None:
        """Applies the added constraints."""
        for weight, added in self.on_weights:
            for constraint in added:
                if weight.trainable and isinstance(constraint, Constraint):
                    weight.assign(constraint(ops.stop_gradient(weight.value)))

    def get_config(self) -> list[dict[str, Any]]:
        """The fields of each rule."""
        return [dict(vars(rule)) for rule in self.rules]
