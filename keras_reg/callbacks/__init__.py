"""Callbacks."""

from keras_reg.callbacks.path import RegularizationPath
from keras_reg.callbacks.stopping import EarlyStopping

__all__ = ["EarlyStopping", "RegularizationPath"]
