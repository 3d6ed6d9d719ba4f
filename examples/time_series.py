"""Tells three waveforms apart from 60 synthetic examples, with noise and 1-D CutMix.

CutMix suits signals whose class shows in every stretch. Where the class is the shape of the
whole signal, a pasted stretch misleads, and CutMix does harm.
"""

import argparse

import keras
import numpy as np
from keras import layers

import keras_reg as kr

LENGTH = 128


def signals(count, rng):
    """A sine, square or sawtooth wave of random frequency and phase, in noise."""
    y = np.arange(count) % 3
    phase = (
        rng.uniform(4, 8, (count, 1)) * np.arange(LENGTH) / LENGTH + rng.random((count, 1))
    ) % 1
    sine = np.sin(2 * np.pi * phase)
    waves = np.choose(y[:, None], [2**0.5 * sine, np.sign(sine), 3**0.5 * (2 * phase - 1)])
    return (waves + rng.normal(0, 0.3, waves.shape)).astype("float32")[..., None], y


def network():
    convolutions = [layers.Conv1D(32, 7, 2, "same", activation="relu") for _ in range(3)]
    head = [layers.Flatten(), layers.Dense(3)]
    return keras.Sequential([keras.Input((LENGTH, 1)), *convolutions, *head])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=200)
    epochs = parser.parse_args().epochs
    rng = np.random.default_rng(0)
    train, test = signals(60, rng), signals(3000, rng)
    for name in ("plain", "regularized"):
        keras.utils.set_random_seed(0)
        model = network()
        if name == "regularized":
            noise = [
                kr.layers.GaussianNoise(0.3, relative=True),
                kr.layers.GaussianDropout(0.03, shared_axes=1),  # One gain for each signal.
            ]
            model = kr.regularize(model, augment=noise, mix=kr.layers.CutMix(prob=0.5))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(), loss, metrics=["accuracy"])
        model.fit(*train, batch_size=15, epochs=epochs, verbose=0)
        loss, accuracy = model.evaluate(*test, verbose=0)
        print(f"{name}: held-out loss {loss:.3f}, error {1 - accuracy:.2%}")


if __name__ == "__main__":
    main()
