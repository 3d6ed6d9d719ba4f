"""Layers. Each works alone in a stock Keras model."""

from keras_reg.layers.depth import DropPath, StochasticBlock, StochasticDepth
from keras_reg.layers.gates import L0Gate
from keras_reg.layers.images import RandAugment, RandomCrop, RandomFlip
from keras_reg.layers.mixing import CutMix, MixUp, MixUpCutMix
from keras_reg.layers.noise import GaussianNoise
from keras_reg.maths.depth import linear_drop_rates

__all__ = [
    "CutMix",
    "DropPath",
    "GaussianNoise",
    "L0Gate",
    "MixUp",
    "MixUpCutMix",
    "RandAugment",
    "RandomCrop",
    "RandomFlip",
    "StochasticBlock",
    "StochasticDepth",
    "linear_drop_rates",
]
