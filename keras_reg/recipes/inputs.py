"""The layers with which a recipe augments and mixes, and the inputs that they go to."""

from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import numpy as np

from keras_reg import checks, inspection, layers
from keras_reg.layers import chain
from keras_reg.layers.images import check_range
from keras_reg.maths.tensors import is_float
from keras_reg.surgery import ids

if TYPE_CHECKING:
    from keras_reg.recipes.recipe import Recipe

_FOR_SIGNALS = (keras.layers.Conv1D, keras.layers.SeparableConv1D, keras.layers.RNN)


class Data(NamedTuple):
    """The arguments of `Recipe.apply` that describe the data."""

    value_range: Any
    mask_fill_value: float | None
    dense_targets: bool | None
    input_key: Any


def _image_layers(recipe: "Recipe", data: Data) -> list[keras.Layer]:
    black, white = check_range(data.value_range) or (0, 255)
    moving: dict[str, Any] = {"dense_targets": data.dense_targets}
    filling = {**moving, "mask_fill_value": data.mask_fill_value}
    policy = {**filling, "value_range": data.value_range}
    steps: list[keras.Layer] = []
    if recipe.resized_crop:
        steps.append(layers.RandomResizedCrop(scale=(1 - recipe.resized_crop, 1), **moving))
    if recipe.crop:
        steps.append(layers.RandomCrop(padding=recipe.crop, fill_value=black, **filling))
    if recipe.flip:
        steps.append(layers.RandomFlip("horizontal", **moving))
    if recipe.rand_augment:
        rules = {"num_ops": recipe.num_ops, "operations": recipe.operations, **policy}
        if recipe.operations == "timm":
            grey = 128 if data.value_range is None else (np.add(black, white) / 2).tolist()
            rules.update(magnitude_stddev=0.05, prob=0.5, interpolation="bilinear", fill_value=grey)
        steps.append(layers.RandAugment(magnitude=recipe.rand_augment, **rules))
    if recipe.trivial_augment:
        steps.append(layers.TrivialAugment(magnitude=recipe.trivial_augment, **policy))
    if recipe.erasing:
        noise: dict[str, Any] = {"fill_value": None, "value_range": data.value_range}
        steps.append(layers.RandomErasing(prob=recipe.erasing, **noise))
    return steps


def _declared(model: keras.Model, keys: Any) -> dict[chain.InputKey, keras.KerasTensor | None]:
    """The inputs that `keys` names, or else all, each by its key in the data."""
    if not inspection.has_graph(model):
        return dict.fromkeys(checks.sequence(keys))
    given = getattr(model, "input", None)
    every: dict[Any, Any] = given if isinstance(given, dict) else dict(enumerate(model.inputs))
    if keys is None:
        return {None: model.inputs[0]} if len(model.inputs) == 1 else dict(every)
    named = {**{x.name: x for x in model.inputs}, **every}
    if not all(isinstance(key, str | int) and key in named for key in checks.sequence(keys)):
        raise checks.invalid("input_key", f"one or more of the inputs {list(named)}", keys)
    return {key: named[key] for key in checks.sequence(keys)}


def _is_image(model: keras.Model, x: keras.KerasTensor | None) -> bool:
    if x is None or len(x.shape) != 3:
        return x is None or len(x.shape) == 4
    # Grey images without their channel axis, unless the model reads them as signals.
    signals = any(isinstance(layer, _FOR_SIGNALS) for layer in inspection.walk(model))
    return not signals and (x.shape[-1] or 5) > 4


def _refuse(problem: str, inputs: dict[chain.InputKey, Any]) -> ValueError:
    found = (
        repr(k) if x is None else f"{x.name} ({x.dtype}, {x.shape})" for k, x in inputs.items()
    )
    return ValueError(f"{problem} Received: the inputs {', '.join(found)}.")


def augmentation(
    recipe: "Recipe", model: keras.Model, data: Data, own: Any
) -> dict[chain.InputKey, list[keras.Layer]]:
    """The `augment` argument of `regularize`: the user's `own` layers, and then the recipe's."""
    inputs, named = _declared(model, data.input_key), data.input_key is not None
    keyed: dict[chain.InputKey, list[keras.Layer]] = {}
    for key, layer in chain.parse("augment", own, "The recipe sets the mixing."):
        only = key is None and len(inputs) == 1
        keyed.setdefault(next(iter(inputs)) if only else key, []).append(layer)
    if steps := _image_layers(recipe, data):
        images = [key for key, x in inputs.items() if _is_image(model, x)]
        if len(images) != 1:
            raise _refuse(
                "This recipe augments images, so `model` must take one, or `input_key` name one. "
                'For other data, see the presets "tabular" and "time-series".',
                inputs,
            )
        keyed.setdefault(images[0] if named else None, []).extend(steps)
    if recipe.noise:
        ids.refuse_hidden(model, "`noise`")
        real = [
            key
            for key, x in inputs.items()
            if x is None or (is_float(x) and not inspection.holds_ids(model, x))
        ]
        if not real or (named and len(real) < len(inputs)):
            problem = (
                "`noise` needs real numbers, not ids; `recipe.replace(noise=0)` goes without it."
            )
            raise _refuse(problem, inputs)
        for key in real:
            # Not in half precision, which raw features can overflow.
            layer = layers.GaussianNoise(recipe.noise, relative=True, dtype="float32")
            keyed.setdefault(key, []).append(layer)
    return keyed


def _gives_a_value_at_each_step(model: keras.Model) -> bool | None:
    """False if the outputs for a signal, such as forecasts, cannot lie on it. Else left open."""
    if not inspection.has_graph(model) or max(len(x.shape) for x in model.inputs) != 3:
        return None
    lengths = {x.shape[1] for x in model.inputs if len(x.shape) == 3}
    return None if any(len(y.shape) > 2 and y.shape[1] in lengths for y in model.outputs) else False


def mixing(recipe: "Recipe", model: keras.Model, data: Data) -> Any:
    """The `mix` argument of `regularize`."""
    if not recipe.cutmix:
        return layers.MixUp(recipe.mixup, prob=recipe.mix_prob) if recipe.mixup else None
    dense = _gives_a_value_at_each_step(model) if data.dense_targets is None else data.dense_targets
    if recipe.mixup:
        return layers.MixUpCutMix(
            recipe.mixup, recipe.cutmix, prob=recipe.mix_prob, dense_targets=dense
        )
    return layers.CutMix(alpha=recipe.cutmix, prob=recipe.mix_prob, dense_targets=dense)
