"""A `fit` step of the small ResNet: plain, with our recipe, and with stock layers in tf.data."""

import importlib.util
import time

import keras
import numpy as np

import keras_reg as kr
from benchmarks.timing import photos, report
from examples.resnet import small_resnet

BATCH, STEPS, ROUNDS = 64, 30, 9


class EpochTimer(keras.callbacks.Callback):
    """The mean step of each epoch. Whole epochs count all the work that tf.data does ahead."""

    def __init__(self):
        super().__init__()
        self.times = []

    def on_epoch_begin(self, epoch, logs=None):
        self.start = time.perf_counter()

    def on_train_batch_end(self, batch, logs):
        if batch == STEPS - 1:
            float(logs["loss"])
            self.times.append((time.perf_counter() - self.start) / STEPS)


def plain(x, y):
    model = small_resnet(x.shape[1:])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(), loss, metrics=["accuracy"])
    return model, {"x": x, "y": y, "batch_size": BATCH}


def recipe(x, y):
    model = kr.regularize(
        small_resnet(x.shape[1:], stochastic_depth=0.1),
        augment=kr.layers.RandAugment(),
        mix=kr.layers.MixUpCutMix(),
    )
    loss = kr.losses.SmoothedCrossentropy(0.1, from_logits=True)
    model.compile(kr.optimizers.AdamW(weight_decay=0.05), loss, metrics=["accuracy"])
    return model, {"x": x, "y": y, "batch_size": BATCH}


def stock_recipe(x, y):
    import tensorflow as tf

    def dropout_block(branch, rate, shortcut):
        drop = keras.layers.Dropout(rate, noise_shape=(None, 1, 1, 1))
        return lambda x: keras.layers.Add()([shortcut(x) if shortcut else x, drop(branch(x))])

    augment, cutmix = keras.layers.RandAugment(num_ops=2, factor=0.3), keras.layers.CutMix()

    def prepare(images, labels):
        mixed = cutmix({"images": augment(images), "labels": tf.one_hot(labels, 10)})
        return mixed["images"], mixed["labels"]

    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH, drop_remainder=True)
    dataset = dataset.map(prepare, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    model = small_resnet(x.shape[1:], stochastic_depth=0.1, block=dropout_block)
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    model.compile(keras.optimizers.AdamW(weight_decay=0.05), loss, metrics=["accuracy"])
    return model, {"x": dataset, "shuffle": False}


def main():
    builders = {"plain": plain, "keras_reg": recipe}
    if importlib.util.find_spec("tensorflow"):
        builders["stock Keras in tf.data"] = stock_recipe
    for shape in ((28, 28, 1), (32, 32, 3)):
        x, y = photos(BATCH * STEPS, *shape), np.arange(BATCH * STEPS) % 10
        runs = {name: (*build(x, y), EpochTimer()) for name, build in builders.items()}
        for _ in range(1 + ROUNDS):
            for model, data, timer in runs.values():
                model.fit(**data, callbacks=[timer], verbose=0)
        # The first round compiles.
        times = {name: timer.times[1:] for name, (_, _, timer) in runs.items()}
        report(f"fit step, {BATCH}×{'×'.join(map(str, shape))}", times, reference="plain")
