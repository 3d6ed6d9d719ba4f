"""A `fit` step: plain, with our recipe, with stock layers in tf.data, and with single methods."""

import functools
import importlib.util

import keras
import numpy as np

import keras_reg as kr
from benchmarks.backends import GPU
from benchmarks.peers import photos
from benchmarks.timing import fitting, label
from examples.resnet import small_resnet

STEPS = 10
PACE = {"rounds": 15, "seconds": 0.001, "budget": 60}


def plain(model, x, y, batch):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(), loss, metrics=["accuracy"])
    return fitting(model, STEPS, x, y, batch)


def recipe(model, x, y, batch, depth):
    model = kr.regularize(
        model, augment=kr.layers.RandAugment(), mix=kr.layers.MixUpCutMix(), stochastic_depth=depth
    )
    loss = kr.losses.SmoothedCrossentropy(0.1, from_logits=True)
    model.compile(kr.optimizers.AdamW(weight_decay=0.05), loss, metrics=["accuracy"])
    return fitting(model, STEPS, x, y, batch)


def stock_recipe(x, y, batch):
    import tensorflow as tf

    def dropout_block(branch, rate, shortcut):
        drop = keras.layers.Dropout(rate, noise_shape=(None, 1, 1, 1))
        return lambda x: keras.layers.Add()([shortcut(x) if shortcut else x, drop(branch(x))])

    augment, cutmix = keras.layers.RandAugment(num_ops=2, factor=0.3), keras.layers.CutMix()

    def prepare(images, labels):
        mixed = cutmix({"images": augment(images), "labels": tf.one_hot(labels, 10)})
        return mixed["images"], mixed["labels"]

    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(batch, drop_remainder=True)
    dataset = dataset.map(prepare, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    model = small_resnet(x.shape[1:], stochastic_depth=0.1, block=dropout_block)
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    model.compile(keras.optimizers.AdamW(weight_decay=0.05), loss, metrics=["accuracy"])
    return fitting(model, STEPS, dataset)


def data(batch, *shape):
    return np.concatenate([photos(batch, *shape)] * STEPS), np.arange(batch * STEPS) % 10, batch


def contenders(build, given):
    return {
        "plain": plain(build(), *given),
        "recipe": recipe(build(), *given, 0.1),
        "recipe at depth 0.5": recipe(build(), *given, 0.5),
    }


def small(size):
    given = data(*size)
    found = contenders(lambda: small_resnet(size[1:]), given)
    if importlib.util.find_spec("tensorflow"):
        found["stock recipe"] = stock_recipe(*given)
    return found


def resnet50(size):
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        network = keras.applications.ResNet50
        return contenders(lambda: network(weights=None, classifier_activation=None), data(*size))
    finally:
        keras.config.set_dtype_policy("float32")


def methods():
    """Each method that has no peer, alone on the small ResNet."""
    R, conv, given = kr.regularizers, keras.layers.Conv2D, data(64, 28, 28, 1)
    options = {
        "GaussianNoise": {"augment": kr.layers.GaussianNoise(5.0)},
        "ManifoldMixUp": {"mix": kr.layers.ManifoldMixUp()},
        "dropout": {"dropout": 0.2},
        "label_noise": {"label_noise": 0.1},
        "GroupLasso": {"penalties": {conv: R.GroupLasso(1e-4, groups="filters")}},
        "ActivityL1": {"penalties": {keras.layers.ReLU: R.ActivityL1(1e-6)}},
        "L0Gate": {"penalties": {conv: kr.layers.L0Gate(1e-4)}},
        "JacobianPenalty": {"penalties": R.JacobianPenalty(0.01)},
    }
    models = {name: kr.regularize(small_resnet(), **option) for name, option in options.items()}
    noisy = kr.layers.WeightNoise(small_resnet(), 0.01)
    models["WeightNoise"] = keras.Sequential([keras.Input((28, 28, 1)), noisy])
    return {name: plain(m, *given) for name, m in {"plain": small_resnet(), **models}.items()}


def cases():
    yield "methods/64x28x28x1", methods
    for size in ((64, 32, 32, 3), (64, 28, 28, 1)):
        yield f"step/{label(size)}", functools.partial(small, size)
    if GPU:
        yield "step/ResNet50/256x224x224x3", functools.partial(resnet50, (256, 224, 224, 3))
