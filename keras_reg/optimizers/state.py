"""Reads, copies and resets the state of any optimizer."""

import warnings
from collections import defaultdict
from typing import Any

import keras

from keras_reg.optimizers.stock import step_count, unwrapped


def parts(optimizer: Any) -> list[keras.Optimizer]:
    """The optimizers that do the updates, inside any that scale the loss or share out the work."""
    inner = unwrapped(optimizer)
    return [part for part in getattr(inner, "optimizers", [inner]) if part is not None]


def _variables(model: keras.Model) -> list[keras.Variable]:
    return list(getattr(getattr(model, "optimizer", None), "variables", []))


def iterations(model: keras.Model) -> int:
    """The batches that a model's optimizer has seen."""
    return int(step_count(model.optimizer).numpy()) if _variables(model) else 0


def learning_rates(model: keras.Model) -> list[keras.Variable]:
    """The rates that callbacks can change."""
    return [variable for variable in _variables(model) if variable.name == "learning_rate"]


def averages(model: keras.Model) -> list[tuple[keras.Variable, keras.Variable]]:
    """Each weight of which the optimizer keeps a moving average, with that average."""
    slots = defaultdict(list)
    for slot in reversed(_variables(model)):
        slots[slot.name].append(slot)
    named = ((w, slots[f"{w.path.replace('/', '_')}_average"]) for w in model.trainable_weights)
    return [(weight, found.pop()) for weight, found in named if found]


def fresh(optimizer: keras.Optimizer) -> keras.Optimizer:
    """An unbuilt optimizer with the same configuration."""
    # The classes of its parts and schedules need not be registered.
    values = [v for part in parts(optimizer) for v in (part, *vars(part).values())]
    kinds = (keras.Optimizer, keras.optimizers.schedules.LearningRateSchedule)
    classes = {type(value).__name__: type(value) for value in values if isinstance(value, kinds)}
    with warnings.catch_warnings(action="ignore"):
        config = keras.optimizers.serialize(optimizer)
    return keras.optimizers.deserialize(config, classes)


def copy(source: keras.Optimizer, target: keras.Optimizer) -> None:
    """Copies each variable that both have."""
    values = defaultdict(list)
    for variable in reversed(source.variables):
        values[variable.name, tuple(variable.shape)].append(variable)
    for variable in target.variables:
        if same := values[variable.name, tuple(variable.shape)]:
            # Through NumPy, since a step on JAX deletes the buffers that it is given.
            variable.assign(same.pop().numpy())
