"""Classifies Saito's cylinder, bell and funnel signals from 30 examples, with noise and CutMix."""

import argparse

import keras
import numpy as np
from keras import layers

import keras_reg as kr

LENGTH = 128


def signals(count, rng):
    """A plateau, a rising ramp or a falling ramp, at a random place in unit noise."""
    y, time = np.arange(count) % 3, np.arange(LENGTH)
    start, duration = rng.uniform(16, 32, (count, 1)), rng.uniform(32, 96, (count, 1))
    phase = (time - start) / duration
    shape = np.choose(y[:, None], [np.ones_like(phase), phase, 1 - phase])
    x = rng.normal(6, 1, (count, 1)) * shape * ((phase >= 0) & (phase <= 1))
    return (x + rng.normal(size=x.shape)).astype("float32")[..., None], y


def network():
    convolutions = [layers.Conv1D(32, 7, 2, "same", activation="relu") for _ in range(3)]
    head = [layers.Flatten(), layers.Dense(3)]
    return keras.Sequential([keras.Input((LENGTH, 1)), *convolutions, *head])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=200)
    epochs = parser.parse_args().epochs
    rng = np.random.default_rng(0)
    train, test = signals(30, rng), signals(3000, rng)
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
