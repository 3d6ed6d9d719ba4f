"""Seeds the random states of any layers, and saves those that no layer saves itself."""

import types
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_reg import backend, inspection
from keras_reg.layers import base
from keras_reg.maths import random


def of(layer: keras.Layer) -> list[keras.Variable]:
    """The state of each seed generator in a layer: its variables that are not weights."""
    weights = {id(weight) for weight in layer.weights}
    return [variable for variable in layer.variables if id(variable) not in weights]


def derive(layers: Sequence[keras.Layer], value: int) -> list[tuple[keras.Variable, int]]:
    """For each generator in `layers` that no layer's own seed governs, a seed from `value`."""
    parts = [part for layer in layers for part in inspection.walk(layer)]
    seeded = {id(s) for p in parts if getattr(p, "seed", None) is not None for s in of(p)}
    return [
        (state, random.child_seed(value, (index, part)))
        for index, layer in enumerate(layers)
        for part, state in enumerate(of(layer))
        if id(state) not in seeded
    ]


def seed(layers: Sequence[keras.Layer], value: int) -> None:
    """Starts the generators of `derive` from their seeds."""
    for state, own in derive(layers, value):
        base.import_state(state, [own, 0])


class RandomStates(keras.Layer):
    """Saves the states of `stock` and `added` layers, and makes the latter part of the model.

    They are not the model's own variables, so that its weights file fits the plain model.
    """

    def __init__(self, stock: Sequence[keras.Layer], added: Sequence[keras.Layer]) -> None:
        super().__init__()
        self.generators = [layer.seed_generator for layer in added]
        self._untracked = types.SimpleNamespace(layers={"stock": stock, "added": added})
        self.built = True

    def _states(self) -> dict[str, keras.Variable]:
        return {
            f"{kind}_{index}_{part}": state
            for kind, layers in self._untracked.layers.items()
            for index, layer in enumerate(layers)
            for part, state in enumerate(of(layer))
        }

    def save_own_variables(self, store: Any) -> None:
        for name, state in self._states().items():
            store[name] = base.export_state(state)

    def load_own_variables(self, store: Any) -> None:
        for name, state in self._states().items():
            base.load_state(state, store, name)


class StepSeeds:
    """A seed for each step. It is like a variable on the host, so no step waits to read it."""

    shape, dtype = (2,), "int64"

    def __init__(self, seed: int) -> None:
        self.assign((seed, 0))

    def __call__(self) -> int:
        self._count += 1
        return random.child_seed(self._seed, (self._count, backend.process()))

    def numpy(self) -> np.ndarray[Any, Any]:
        """The state."""
        return np.array([self._seed, self._count], self.dtype)

    def assign(self, value: Any) -> None:
        """Undoes `numpy`."""
        self._seed, self._count = map(int, value)


class ModelStates(RandomStates):
    """Also saves the states of Keras's layers in `model`, and a seed for each training step."""

    def __init__(
        self,
        stock: Sequence[keras.Layer],
        added: Sequence[keras.Layer],
        model: keras.Model,
        seed: int | None,
    ) -> None:
        super().__init__(stock, added)
        self._untracked.model = model
        seed = base.default_seed() if seed is None else seed
        self.steps = StepSeeds(random.child_seed(seed, "steps"))

    def _states(self) -> dict[str, keras.Variable]:
        model = self._untracked.model
        layers = (part for part in inspection.walk(model) if isinstance(part, base.RandomLayer))
        ours = {id(layer.seed_generator.state) for layer in layers}
        inner = (state for state in of(model) if id(state) not in ours)
        named = {f"model_{i}": state for i, state in enumerate(inner)}
        return {**super()._states(), **named, "steps": self.steps}
