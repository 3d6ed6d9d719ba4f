"""Layers. Each works alone in a stock Keras model."""

from keras_reg.layers.depth import DropPath, StochasticBlock, StochasticDepth
from keras_reg.layers.gates import L0Gate
from keras_reg.layers.images import RandAugment, RandomCrop, RandomFlip
from keras_reg.layers.manifold import ManifoldMixUp
from keras_reg.layers.mixing import CutMix, MixUp, MixUpCutMix
from keras_reg.layers.noise import DropBlock, GaussianDropout, GaussianNoise, WeightNoise
from keras_reg.maths.depth import linear_drop_rates

__all__ = [
    "CutMix",
    "DropBlock",
    "DropPath",
    "GaussianDropout",
    "GaussianNoise",
    "L0Gate",
    "ManifoldMixUp",
    "MixUp",
    "MixUpCutMix",
    "RandAugment",
    "RandomCrop",
    "RandomFlip",
    "StochasticBlock",
    "StochasticDepth",
    "WeightNoise",
    "linear_drop_rates",
]
