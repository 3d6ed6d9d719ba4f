"""Layers. Each works alone in a stock Keras model."""

from keras_reg.layers.choice import RandomApply, RandomChoice
from keras_reg.layers.depth import DropPath, StochasticBlock, StochasticDepth
from keras_reg.layers.gates import L0Gate
from keras_reg.layers.geometric import RandomCrop, RandomFlip, RandomResizedCrop, RandomRotation
from keras_reg.layers.manifold import ManifoldMixUp
from keras_reg.layers.mixing import CutMix, MixUp, MixUpCutMix
from keras_reg.layers.noise import DropBlock, GaussianDropout, GaussianNoise, WeightNoise
from keras_reg.layers.photometric import ColorJitter, RandomErasing
from keras_reg.layers.policies import AugMix, AutoAugment, RandAugment, TrivialAugment
from keras_reg.maths.depth import linear_drop_rates

__all__ = [
    "AugMix",
    "AutoAugment",
    "ColorJitter",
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
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "StochasticBlock",
    "StochasticDepth",
    "TrivialAugment",
    "WeightNoise",
    "linear_drop_rates",
]
