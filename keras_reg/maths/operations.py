"""The table of image operations that every policy draws from.

Images are `(batch, height, width, channels)` on a scale of 0 to 255, as `uint8`
or `float32`. An amount is one float for each image, as `(batch, 1, 1, 1)`.
"""

from collections.abc import Callable
from typing import NamedTuple

from keras_reg import backend
from keras_reg.backend import Tensor
from keras_reg.maths import geometry, tone


class Operation(NamedTuple):
    """A function of (images, amount), or `None` for the argument of `warp` with this name."""

    function: Callable[[Tensor, Tensor], Tensor] | None
    #: The amount at magnitude 1 in RandAugment, or 0 if it takes none.
    limit: float = 0.0
    signed: bool = False
    needs_colour: bool = False


OPERATIONS = {
    "identity": Operation(lambda images, amount: images),
    "shear_x": Operation(None, 0.3, signed=True),
    "shear_y": Operation(None, 0.3, signed=True),
    "translate_x": Operation(None, 150 / 331, signed=True),
    "translate_y": Operation(None, 150 / 331, signed=True),
    "rotate": Operation(None, 30.0, signed=True),
    "brightness": Operation(tone.brightness, 0.9, signed=True),
    "color": Operation(tone.color, 0.9, signed=True, needs_colour=True),
    "contrast": Operation(tone.contrast, 0.9, signed=True, needs_colour=True),
    "sharpness": Operation(tone.sharpness, 0.9, signed=True),
    "posterize": Operation(tone.posterize, 4.0),
    "solarize": Operation(tone.solarize, 1.0),
    "autocontrast": Operation(tone.autocontrast),
    "equalize": Operation(tone.equalize),
    "invert": Operation(tone.invert),
    "solarize_add": Operation(tone.solarize_add, 110.0),
    "hue": Operation(tone.hue, 0.5, signed=True, needs_colour=True),
    "shift_x": Operation(None, 32.0, signed=True),
    "shift_y": Operation(None, 32.0, signed=True),
}


def moves(name: str) -> bool:
    """Whether an operation moves pixels."""
    return OPERATIONS[name].function is None


def apply(name: str, images: Tensor, amount: Tensor, how: geometry.Sampling) -> Tensor:
    """Applies an operation to each image."""
    if name == "identity":
        return images
    function = OPERATIONS[name].function or (lambda x, v: geometry.warp(x, how, **{name: v}))
    return backend.in_blocks(function, images, amount)
