"""Pictures of what regularization does. They need matplotlib, from the `plot` extra."""

from keras_reg.diagnostics.samples import preview

__all__ = ["preview"]
