"""Regularization for Keras 3, inside the compiled training step."""

from keras_reg import (
    callbacks,
    compat,
    constraints,
    data,
    diagnostics,
    layers,
    losses,
    optimizers,
    regularizers,
)
from keras_reg.stripping import strip
from keras_reg.training.model import regularize

__all__ = [
    "callbacks",
    "compat",
    "constraints",
    "data",
    "diagnostics",
    "layers",
    "losses",
    "optimizers",
    "regularize",
    "regularizers",
    "strip",
]
