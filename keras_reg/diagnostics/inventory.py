"""Lists the regularizers in force: ours and Keras's, in the model, optimizer, loss and data."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras

from keras_reg import inspection, layers, selection
from keras_reg.data.dataset import AugmentedDataset
from keras_reg.layers.base import RandomLayer
from keras_reg.layers.images import ImageLayer
from keras_reg.layers.mixing import MixingLayer
from keras_reg.optimizers import state
from keras_reg.optimizers.stock import Regularizing
from keras_reg.training.model import RegularizedModel

_UNSAID = ("name", "trainable", "dtype", "seed", "data_format", "autocast", "value_range")
_STOCK_NOISE = ("Dropout", "GaussianNoise")
_STOCK_AUGMENTATION = ("Random", "RandAugment", "AugMix", "Solarization")


class Entry(NamedTuple):
    """A regularizer: its family, its settings, and where it acts."""

    kind: str
    setting: str
    where: str


def _spell(value: Any) -> str:
    if isinstance(value, Mapping) and "class_name" in value:
        return str(value["class_name"])
    if isinstance(value, list | tuple):
        return _spell(value[0]) if len(value) == 1 else f"({', '.join(map(_spell, value))})"
    if hasattr(value, "get_config"):
        try:
            config = value.get_config()
        except NotImplementedError:
            config = {}
        said = (f"{k}={_spell(v)}" for k, v in config.items() if k not in _UNSAID and v is not None)
        return f"{type(value).__name__}({', '.join(said)})"
    return f"{value:.3g}" if isinstance(value, float) else str(getattr(value, "__name__", value))


def _kind(layer: keras.Layer) -> str | None:
    name = type(layer).__name__
    if getattr(layer, "rate", None) == 0 or getattr(layer, "stddev", None) == 0:
        return None
    if isinstance(layer, MixingLayer):
        return "mixing"
    if isinstance(layer, ImageLayer) or name.startswith(_STOCK_AUGMENTATION):
        return "augmentation"
    if isinstance(layer, layers.StochasticBlock | layers.StochasticDepth | layers.DropPath):
        return "stochastic depth"
    if isinstance(layer, layers.L0Gate):
        return "penalty"
    if "Drop" in name and (isinstance(layer, RandomLayer) or hasattr(layer, "rate")):
        return "dropout"
    return "noise" if isinstance(layer, RandomLayer) or name in _STOCK_NOISE else None


def _in_layers(model: keras.Model) -> Iterator[Entry]:
    for layer, path, _ in inspection.places(model):
        if kind := _kind(layer):
            yield Entry(kind, _spell(layer), path)
        for name in ("dropout", "recurrent_dropout") if hasattr(layer, "state_size") else ():
            if not hasattr(layer, "cell") and getattr(layer, name, None):
                yield Entry("dropout", f"{name}={_spell(getattr(layer, name))}", path)
        if layer.activity_regularizer:
            yield Entry("penalty", _spell(layer.activity_regularizer), f"output of {path}")
    for path, weight in selection.by_path(model.trainable_weights).items():
        for kind, acting in (("penalty", weight.regularizer), ("constraint", weight.constraint)):
            if acting is not None:
                yield Entry(kind, _spell(acting), path)


def _in_wrapper(model: RegularizedModel) -> Iterator[Entry]:
    for layer in (*model.augment, *([] if model.mix is None else [model.mix])):
        yield Entry(_kind(layer) or "augmentation", _spell(layer), "training step")
    for block in model.blocks:
        if block.rate != 0:
            yield Entry("stochastic depth", f"rate={_spell(block.rate)}", block.name)
    if model.network.dropout:
        yield Entry("dropout", f"rate={_spell(model.network.dropout)}", "ahead of the head")
    for key, (_, strength) in model.label_noise.entries() if model.label_noise else ():
        yield Entry("label noise", _spell(strength), "targets" if key is None else str(key))
    inner = model.model
    for rule in model.penalties.rules:
        kind = "constraint" if isinstance(rule.penalty, keras.constraints.Constraint) else "penalty"
        places = [inner.weights[i].path for i in rule.weights]
        places += [f"output of {inspection.at_address(inner, a).name}" for a in rule.layers]
        yield from (Entry(kind, _spell(rule.penalty), place) for place in places or ["inputs"])


def _in_compile(model: keras.Model) -> Iterator[Entry]:
    for loss in keras.tree.flatten(getattr(model, "loss", None)):
        config = loss.get_config() if isinstance(loss, keras.Loss) else {}
        if smoothing := config.get("smoothing") or config.get("label_smoothing"):
            yield Entry("label smoothing", _spell(smoothing), type(loss).__name__)
    for optimizer in state.parts(getattr(model, "optimizer", None)):
        name = type(optimizer).__name__
        if isinstance(optimizer, Regularizing) and optimizer.built:
            for strength, count in optimizer.decayed().items():
                yield Entry("weight decay", _spell(strength), f"{count} weights, by {name}")
        elif optimizer.weight_decay:
            yield Entry("weight decay", _spell(optimizer.weight_decay), name)
        if optimizer.use_ema:
            yield Entry("weight averaging", f"momentum={_spell(optimizer.ema_momentum)}", name)


def in_force(model: keras.Model, train: Any = None) -> list[Entry]:
    """Every regularizer of a compiled model and its training data. Equal ones share an entry."""
    found = []
    if isinstance(train, AugmentedDataset):
        steps = (layer for _, layer in train.steps.steps)
        found += [Entry(kind, _spell(s), "data pipeline") for s in steps if (kind := _kind(s))]
    if isinstance(model, RegularizedModel):
        found += _in_wrapper(model)
    found += _in_layers(model.model if isinstance(model, RegularizedModel) else model)
    places: dict[tuple[str, str], list[str]] = {}
    for kind, setting, where in (*found, *_in_compile(model)):
        places.setdefault((kind, setting), []).append(where)
    return [Entry(*key, _some(where)) for key, where in places.items()]


def _some(places: list[str]) -> str:
    return ", ".join(places[:3]) + (f" and {len(places) - 3} more" if len(places) > 3 else "")
