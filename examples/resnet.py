"""The small ResNet that the quickstart and the benchmarks train."""

import keras
from keras import layers

import keras_reg as kr

BLOCKS = ((32, 2), (32, 1), (64, 2), (64, 1))  # (channels, stride)


def convolution(channels, size, stride=1):
    # Keras's default momentum of 0.99 lags behind the weights in a run of a few hundred steps.
    return [
        layers.Conv2D(channels, size, stride, padding="same", use_bias=False),
        layers.BatchNormalization(momentum=0.9),
    ]


def small_resnet(
    shape=(28, 28, 1), classes=10, stochastic_depth=0.0, block=kr.layers.StochasticBlock
):
    """A 16-channel stem and four residual blocks. Takes pixels in 0–255 and returns logits."""
    inputs = keras.Input(shape)
    x = layers.Rescaling(1 / 255)(inputs)
    x = keras.Sequential([*convolution(16, 3), layers.ReLU()])(x)
    rates = kr.layers.linear_drop_rates(len(BLOCKS), stochastic_depth)
    for (channels, stride), rate in zip(BLOCKS, rates, strict=True):
        branch = keras.Sequential(
            [*convolution(channels, 3, stride), layers.ReLU(), *convolution(channels, 3)]
        )
        shortcut = keras.Sequential(convolution(channels, 1, stride)) if stride > 1 else None
        if rate:
            x = block(branch, rate, shortcut)(x)
        else:
            x = layers.Add()([x if shortcut is None else shortcut(x), branch(x)])
        x = layers.ReLU()(x)
    x = layers.GlobalAveragePooling2D()(x)
    return keras.Model(inputs, layers.Dense(classes)(x), name="small_resnet")
