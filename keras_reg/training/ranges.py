"""Compares the images that `fit` is given with the `value_range` of their layers."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_reg.layers import chain
from keras_reg.layers.images import ImageLayer
from keras_reg.training import batch

_SAMPLES = 64


def check(model: keras.Model, steps: Sequence[chain.Step], x: Any) -> None:
    """Raises if arrays of floats are on another scale altogether. Compiled code cannot raise."""
    leaves = keras.tree.flatten(x) if isinstance(x, np.ndarray | list | tuple | dict) else []
    if not (leaves and all(isinstance(leaf, np.ndarray) for leaf in leaves)):
        return
    x = batch.with_channels(model, x)
    for key, layer in steps:
        if not isinstance(layer, ImageLayer):
            return  # It may change the scale.
        images, given = leaves[chain.locate(key, x)], getattr(layer, "value_range", None)
        if given is None or images.dtype.kind != "f" or not images.size:
            continue
        sample = images[:: len(images) // _SAMPLES + 1]
        low, high = np.min(given[0]), np.max(given[1])
        least, most, width = float(sample.min()), float(sample.max()), high - low
        in_unit = width >= 255 and 0 <= least < most <= 1
        if in_unit or least < low - 2 * width or most > high + 2 * width:
            raise ValueError(
                f"`value_range` must be the black and white of the images, which run from "
                f"{least:.4g} to {most:.4g}. Received: value_range={tuple(given)}."
            )
