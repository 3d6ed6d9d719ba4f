"""Regularization for Keras 3, inside the compiled training step."""

from keras_reg import callbacks, layers, losses, optimizers
from keras_reg.stripping import strip
from keras_reg.training.model import regularize

__all__ = ["callbacks", "layers", "losses", "optimizers", "regularize", "strip"]
