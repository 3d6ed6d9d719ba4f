"""What is compared on each task."""

from typing import NamedTuple

import keras

import keras_reg as kr
from benchmarks.ablation.candidates import CANDIDATES

PEER = "recipe in timm and torchvision"
#: Tasks that judge a preset which was chosen on other data.
_BORROWED = {"resnet20": "small-images", "other-signals": "time-series"}
_METHODS = {
    "weight decay": ["weight_decay"],
    "smoothing": ["label_smoothing"],
    "mixing": ["mixup", "cutmix"],
    "stochastic depth": ["stochastic_depth"],
    "dropout": ["dropout"],
    "noise": ["noise"],
    "crop and flip": ["crop", "resized_crop", "flip"],
    "RandAugment": ["rand_augment"],
    "erasing": ["erasing"],
}

#: What a preset goes without. Each is run alone, and added to the preset.
_LEFT_OUT = {
    "small-images": {
        "stochastic depth 0.1": {"stochastic_depth": 0.1},
        "RandAugment 1 at 0.17": {"rand_augment": 0.17, "num_ops": 1},
        "erasing 0.25": {"erasing": 0.25},
    },
    "tabular": {"dropout 0.3": {"dropout": 0.3}},
}


class Row(NamedTuple):
    name: str
    #: With neither a recipe nor the name of another method, it is stock Keras with Adam.
    recipe: kr.Recipe | None = None
    other: str | None = None
    seeds: int = 1


def _hidden(model, change):
    """A Sequential model with `change(layer)`, a list, for each layer but the last."""
    changed = [part for layer in model.layers[:-1] for part in change(layer)]
    return keras.Sequential([keras.Input(model.input_shape[1:]), *changed, model.layers[-1]])


def _on_hidden(penalty):
    return lambda model: {"penalties": dict.fromkeys(model.layers[:-1], penalty)}


def _drop_blocks(layer):
    return [layer, kr.layers.DropBlock(0.1, 3)] if isinstance(layer, keras.layers.ReLU) else [layer]


#: Methods outside the presets, each at one usual strength: the arguments of `regularize`.
OTHERS = {
    "early stopping": lambda _: {"callbacks": [kr.callbacks.EarlyStopping(patience=20)]},
    "L1 1e-4": lambda _: {"penalties": kr.regularizers.L1(1e-4)},
    "L2 1e-3": lambda _: {"penalties": kr.regularizers.L2(1e-3)},
    "L2Ball 0.7": lambda _: {"penalties": kr.constraints.L2Ball(0.7, axis=0)},
    "L0Gate 1e-3": lambda m: {
        "penalties": {layer: kr.layers.L0Gate(1e-3) for layer in m.layers[:-1]}
    },
    "ActivityL1 1e-3": _on_hidden(kr.regularizers.ActivityL1(1e-3)),
    "JacobianPenalty 0.1": lambda _: {"penalties": kr.regularizers.JacobianPenalty(0.1)},
    "label noise 0.1": lambda _: {"label_noise": 0.1},
    "WeightNoise 0.05": lambda m: {"model": _hidden(m, lambda x: [kr.layers.WeightNoise(x, 0.05)])},
    "ManifoldMixUp": lambda _: {"mix": kr.layers.ManifoldMixUp()},
    "DropBlock 0.1": lambda m: {"model": _hidden(m, _drop_blocks)},
    "TrivialAugment": lambda _: {"augment": kr.layers.TrivialAugment()},
    "AutoAugment svhn": lambda _: {"augment": kr.layers.AutoAugment("svhn")},
    "AugMix": lambda _: {"augment": kr.layers.AugMix()},
}
_OTHERS_ON = {
    "tabular": list(OTHERS)[:10],
    "time-series": ["DropBlock 0.1"],
    "digits": ["TrivialAugment", "AutoAugment svhn", "AugMix"],
}


def _seeds(task):
    """Runs on tables and signals take seconds, and their few samples need several."""
    return 3 if task in ("tabular", "time-series", "other-signals") else 1


def candidates(task):
    """The recipes among which the task's preset was chosen."""
    recipes = [kr.Recipe(**strengths) for strengths in CANDIDATES[task]]
    return [Row(repr(recipe)[7:-1] or "none", recipe, seeds=_seeds(task)) for recipe in recipes]


def ablation(task):
    """Plain training, the preset, each of its methods alone, and the preset without each."""
    recipe = kr.Recipe.preset(_BORROWED.get(task, task))
    seeds = _seeds(task)
    most = 3 if seeds == 1 else 12
    rows = [Row("plain", seeds=most), Row("recipe", recipe, seeds=most)]
    if task in _BORROWED:
        return rows
    if task == "small-images":
        rows.append(Row(PEER, recipe, PEER, 3))
        rows += [Row(name, kr.Recipe.preset(name)) for name in ("deit", "torchvision-resnet")]
    off = recipe.scaled(0)
    used = {m: names for m, names in _METHODS.items() if any(getattr(recipe, n) for n in names)}
    for label, base, source in (("{} alone", off, recipe), ("without {}", recipe, off)):
        for method, names in used.items():
            changed = base.replace(**{name: getattr(source, name) for name in names})
            rows.append(Row(label.format(method), changed, seeds=seeds))
    for method, strengths in _LEFT_OUT.get(task, {}).items():
        rows.append(Row(f"{method} alone", off.replace(**strengths), seeds=seeds))
        rows.append(Row(f"with {method}", recipe.replace(**strengths), seeds=seeds))
    return rows + [Row(f"{name} alone", None, name, seeds) for name in _OTHERS_ON.get(task, ())]
