"""A training step under `stochastic_depth=`, beside masking."""

import functools

import keras
import numpy as np
from keras import layers

import keras_reg as kr

BLOCKS, BATCH = 8, 64
PACE = {"rounds": 20, "seconds": 0.001, "budget": 60}


def convolution(x):
    for _ in range(2):
        x = layers.ReLU()(layers.BatchNormalization()(x))
        x = layers.Conv2D(x.shape[-1], 3, padding="same", use_bias=False)(x)
    return x


def transformer(x, index):
    x, width = layers.LayerNormalization()(x), x.shape[-1]
    if index % 2:
        return layers.Dense(width)(layers.Dense(4 * width, "gelu")(x))
    return layers.MultiHeadAttention(4, width // 4)(x, x)


NETWORKS = {
    "ResNet": ((16, 16, 64), lambda x, index: convolution(x)),
    "Transformer": ((64, 128), transformer),
}


def stepper(network, rate, masked):
    """A function that trains one batch. Masking is Keras's Dropout with one gate a sample."""
    shape, branch = NETWORKS[network]
    x = inputs = keras.Input(shape)
    x = layers.Dense(shape[-1])(x)
    for index, each in enumerate(kr.layers.linear_drop_rates(BLOCKS, rate)):
        change = branch(x, index)
        if masked:
            change = layers.Dropout(each, (None, *[1] * len(shape)))(change)
        x = layers.Add()([x, change])
    model = keras.Model(inputs, layers.Dense(10)(keras.ops.mean(x, tuple(range(1, len(shape))))))
    model = model if masked else kr.regularize(model, stochastic_depth=rate)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = np.random.default_rng(0).standard_normal((BATCH, *shape), "float32")
    return lambda: model.train_on_batch(data, np.arange(BATCH) % 10)


def contenders(network, rate):
    return {"keras_reg": stepper(network, rate, False), "masking": stepper(network, rate, True)}


def cases():
    for network in NETWORKS:
        for rate in (0.05, 0.1, 0.5):
            yield f"depth/{network}/{rate}", functools.partial(contenders, network, rate)
