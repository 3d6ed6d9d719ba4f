"""Turns the strengths of a recipe into layers, an optimizer and a loss."""

from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_reg import checks, inspection, layers, optimizers
from keras_reg.layers import chain
from keras_reg.layers.images import check_range
from keras_reg.maths.tensors import is_float
from keras_reg.recipes.objectives import Objective
from keras_reg.training.model import RegularizedModel, check_model

if TYPE_CHECKING:
    from keras_reg.recipes.recipe import Recipe

_MOMENTUM = 0.9


def augmentation(
    recipe: "Recipe", model: keras.Model, value_range: Any, own: Any, key: chain.InputKey
) -> dict[chain.InputKey, list[keras.Layer]]:
    """The `augment` argument of `regularize`: the user's `own` layers, and then the recipe's."""
    check_model(model)
    ranged = {"value_range": value_range}
    black, white = check_range(value_range) or (0.0, 255.0)
    steps: list[keras.Layer] = []
    if recipe.resized_crop:
        steps.append(layers.RandomResizedCrop(scale=(1 - recipe.resized_crop, 1)))
    if recipe.crop:
        steps.append(layers.RandomCrop(padding=recipe.crop, fill_value=black))
    if recipe.flip:
        steps.append(layers.RandomFlip("horizontal"))
    if recipe.rand_augment:
        rules: dict[str, Any] = {"num_ops": recipe.num_ops, "operations": recipe.operations}
        if recipe.operations == "timm":
            grey = 128 if value_range is None else (np.add(black, white) / 2).tolist()
            rules.update(magnitude_stddev=0.05, prob=0.5, interpolation="bilinear", fill_value=grey)
        steps.append(layers.RandAugment(magnitude=recipe.rand_augment, **rules, **ranged))
    if recipe.trivial_augment:
        steps.append(layers.TrivialAugment(magnitude=recipe.trivial_augment, **ranged))
    if recipe.erasing:
        steps.append(layers.RandomErasing(prob=recipe.erasing, fill_value=None, **ranged))
    _check_input(recipe, model, key, bool(steps))
    if recipe.noise:
        # Not in half precision, which raw features can overflow.
        steps.append(layers.GaussianNoise(recipe.noise, relative=True, dtype="float32"))
    keyed: dict[chain.InputKey, list[keras.Layer]] = {}
    for each, layer in chain.parse("augment", own, "The recipe sets the mixing."):
        keyed.setdefault(key if each is None else each, []).append(layer)
    return {**keyed, key: [*keyed.get(key, []), *steps]}


def _check_input(recipe: "Recipe", model: keras.Model, key: chain.InputKey, images: bool) -> None:
    """Raises if the model declares an input that the augmentation would spoil."""
    if not (inspection.has_graph(model) and (images or recipe.noise)):
        return
    inputs = model.inputs
    by_key = {**{x.name: x for x in inputs}, **dict(enumerate(inputs))}
    if isinstance(given := getattr(model, "input", None), dict):
        by_key.update(given)
    pictures = [x for x in inputs if len(inputs) == 1 or len(x.shape) == 4]
    if key not in by_key and (key is not None or len(pictures) != 1):
        expected = f"the name or position of the input to augment, one of {list(by_key)}"
        raise checks.invalid("input_key", expected, key)
    x = pictures[0] if key is None else by_key[key]
    if images and len(x.shape) not in (3, 4):
        raise ValueError(
            'This recipe augments images, so `model` must take some. See the presets "tabular" '
            f'and "time-series". Received: an input of shape {x.shape}.'
        )
    if recipe.noise and (not is_float(x) or inspection.holds_ids(model, x)):
        raise ValueError(
            "`noise` needs an input of real numbers. Use `recipe.replace(noise=0)`. Received: "
            f"{x.name}, which holds ids or integers."
        )


def _mixing(recipe: "Recipe") -> Any:
    if recipe.mixup and recipe.cutmix:
        return layers.MixUpCutMix(recipe.mixup, recipe.cutmix, prob=recipe.mix_prob)
    if recipe.cutmix:
        return layers.CutMix(alpha=recipe.cutmix, prob=recipe.mix_prob)
    return layers.MixUp(recipe.mixup, prob=recipe.mix_prob) if recipe.mixup else None


def regularized(
    recipe: "Recipe", model: keras.Model, augment: Any, penalties: Any, seed: int | None
) -> RegularizedModel:
    """The model with the methods that act on its inputs and layers."""
    inner = {name: getattr(recipe, name) or None for name in ("stochastic_depth", "dropout")}
    try:
        return RegularizedModel(
            model, augment=augment, mix=_mixing(recipe), penalties=penalties, seed=seed, **inner
        )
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


def compile_(
    recipe: "Recipe",
    model: RegularizedModel,
    learning_rate: Any,
    loss: Any,
    from_logits: bool | None,
    arguments: dict[str, Any],
) -> None:
    """Compiles with the recipe's decay and smoothing, and the other `arguments` of `compile`."""
    if loss is None and model.model.compiled:
        loss = model.model.loss
        arguments = {"loss_weights": model.model.get_compile_config()["loss_weights"], **arguments}
    objective = Objective(model.model, from_logits)
    loss = objective.losses(loss, recipe.label_smoothing)
    metrics = {k: objective.metrics(arguments.get(k)) for k in ("metrics", "weighted_metrics")}
    model.compile(_optimizer(recipe, learning_rate), loss, **{**arguments, **metrics})
