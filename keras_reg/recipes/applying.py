"""Wraps and compiles a model as a recipe says."""

from typing import TYPE_CHECKING, Any

import keras

from keras_reg import checks, optimizers
from keras_reg.optimizers.stock import unwrapped
from keras_reg.recipes import inputs
from keras_reg.recipes.objectives import Objective
from keras_reg.training import compiling
from keras_reg.training.model import RegularizedModel, check_model

if TYPE_CHECKING:
    from keras_reg.recipes.recipe import Recipe

_MOMENTUM = 0.9


def regularized(
    recipe: "Recipe", model: keras.Model, data: inputs.Data, augment: Any, **others: Any
) -> RegularizedModel:
    """The model with the methods that act on its inputs and layers."""
    check_model(model)
    augment = inputs.augmentation(recipe, model, data, augment)
    mix = inputs.mixing(recipe, model, data)
    inner = {name: getattr(recipe, name) or None for name in ("stochastic_depth", "dropout")}
    try:
        return RegularizedModel(model, augment=augment, mix=mix, **inner, **others)
    except ValueError as error:
        for name in inner:
            if str(error).startswith(f"`{name}`"):
                raise ValueError(
                    f"This recipe's `{name}` cannot act on {model.name}; "
                    f"`recipe.replace({name}=0)` goes without it. {error}"
                ) from None
        raise


def _optimizer(recipe: "Recipe", learning_rate: Any) -> keras.Optimizer:
    if isinstance(learning_rate, keras.optimizers.schedules.LearningRateSchedule):
        given = {"learning_rate": learning_rate}
    elif learning_rate is None:
        given = {}
    else:
        rate = checks.number("learning_rate", learning_rate, "(0, inf)", "a schedule")
        given = {"learning_rate": rate}
    if recipe.optimizer == "adamw":
        return optimizers.AdamW(weight_decay=recipe.weight_decay, **given)
    # Published values for SGD are added to the gradient, where momentum multiplies them.
    decay = recipe.weight_decay / (1 - _MOMENTUM)
    return optimizers.SGD(momentum=_MOMENTUM, weight_decay=decay or None, **given)


def _inherited(recipe: "Recipe", model: keras.Model) -> dict[str, Any]:
    """What a compiled model has for the arguments that `apply` was not given."""
    if not model.compiled:
        return {}
    config = compiling.arguments(model) or {}
    found = {name: config.get(name) for name in ("loss_weights", "metrics", "weighted_metrics")}
    optimizer = unwrapped(model.optimizer)
    # A rate for SGD is of another order than one for Adam.
    if optimizer and isinstance(optimizer, keras.optimizers.SGD) == (recipe.optimizer == "sgd"):
        rate = optimizer.get_config()["learning_rate"]
        found["learning_rate"] = keras.saving.deserialize_keras_object(rate)
    return {**found, "loss": model.loss}


def compile_(
    recipe: "Recipe", model: RegularizedModel, from_logits: bool | None, **given: Any
) -> None:
    """Compiles with decay and smoothing. `given` holds `learning_rate` and those of `compile`."""
    given = {name: value for name, value in given.items() if value is not None}
    arguments = {**_inherited(recipe, model.model), **given}
    objective = Objective(model.model, from_logits)
    arguments["loss"] = objective.losses(arguments.get("loss"), recipe.label_smoothing)
    for name in ("metrics", "weighted_metrics"):
        arguments[name] = objective.metrics(arguments.get(name))
    model.compile(_optimizer(recipe, arguments.pop("learning_rate", None)), **arguments)
