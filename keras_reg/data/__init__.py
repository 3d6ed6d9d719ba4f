"""Augmentation and mixing in an input pipeline."""

from keras_reg.data.dataset import AugmentedDataset, augmented

__all__ = ["AugmentedDataset", "augmented"]
