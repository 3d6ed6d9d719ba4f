"""Optimizers with decay rules that are saved, and with exact zeros under L1."""

from keras_reg.optimizers.stock import SGD, AdamW

__all__ = ["SGD", "AdamW"]
