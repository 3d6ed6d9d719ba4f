"""Regularization for Keras 3, inside the compiled training step."""

from keras_reg import (
    callbacks,
    compat,
    constraints,
    data,
    diagnostics,
    layers,
    losses,
    metrics,
    optimizers,
    regularizers,
)
from keras_reg.calibration import calibrate
from keras_reg.recipes.recipe import Recipe
from keras_reg.recipes.tuning import tune
from keras_reg.refitting import refit
from keras_reg.stripping import strip
from keras_reg.training.model import regularize

__all__ = [
    "Recipe",
    "calibrate",
    "callbacks",
    "compat",
    "constraints",
    "data",
    "diagnostics",
    "layers",
    "losses",
    "metrics",
    "optimizers",
    "refit",
    "regularize",
    "regularizers",
    "strip",
    "tune",
]
