"""Opens models that were saved with keras-cv, which does not import on current Keras."""

import os
import re
import zipfile
from typing import Any

import keras

from keras_reg import layers

__all__ = ["load_keras_cv_model"]


class _DropBlock2D:
    @staticmethod
    def from_config(config: dict[str, Any]) -> Any:
        # keras-cv's is channels-last, whatever Keras is set to.
        return layers.DropBlock.from_config({**config, "data_format": "channels_last"})


class _Functional:
    @staticmethod
    def from_config(config: dict[str, Any]) -> Any:
        # Keras 3.6 saved one tensor as a list of one, which current Keras would keep as a list.
        ends = {key: config[key] for key in ("input_layers", "output_layers")}
        lone = {k: v[0] for k, v in ends.items() if isinstance(v, list) and len(v) == 1}
        return keras.Model.from_config({**config, **lone})


_LAYERS = {
    "keras_cv>StochasticDepth": layers.StochasticDepth,
    "keras_cv>DropPath": layers.DropPath,
    "keras_cv>DropBlock2D": _DropBlock2D,
}


def load_keras_cv_model(
    path: str | os.PathLike[str], custom_objects: dict[str, Any] | None = None, compile: bool = True
) -> keras.Model:
    """Loads a model with our layers for keras-cv's StochasticDepth, DropPath and DropBlock2D.

    The predictions are the same. Once saved again, `keras.saving.load_model` opens it.

    Args:
        path: A `.keras` or `.h5` file.
        custom_objects: As in `keras.saving.load_model`. Stand-ins for other classes of
            keras-cv go by names such as `"keras_cv>RandomFlip"`.
        compile: As in `keras.saving.load_model`.
    """
    objects = {**_LAYERS, "Functional": _Functional, **(custom_objects or {})}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            config = archive.read("config.json").decode()
        if unknown := set(re.findall(r'"registered_name": "(keras_cv[^"]*)"', config)) - {*objects}:
            raise ValueError(
                f"`path` may hold these classes of keras-cv: {', '.join(_LAYERS)}. Give a stand-in "
                f"for each other one in `custom_objects`. Received: {', '.join(sorted(unknown))}."
            )
    return keras.saving.load_model(path, objects, compile)
