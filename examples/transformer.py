"""A small transformer tells from a line's characters which module of Python's library it is in."""

import argparse
import importlib
import inspect

import keras
import numpy as np
from keras import layers

import keras_reg as kr

MODULES = ("argparse", "ipaddress", "statistics", "tarfile")
LENGTH, WIDTH, LINES = 48, 48, 600


def source_lines():
    """Character codes, padded with 0, and the index of each line's module. Half are held out."""
    rng, lines = np.random.default_rng(0), []
    for name in MODULES:
        source = inspect.getsource(importlib.import_module(name))
        distinct = sorted({line.strip() for line in source.splitlines() if len(line.strip()) > 15})
        lines += list(rng.choice(distinct, LINES, replace=False))
    codes = [line.encode("ascii", "replace") for line in lines]
    x = keras.utils.pad_sequences(list(map(list, codes)), LENGTH, padding="post", truncating="post")
    y = np.repeat(np.arange(len(MODULES)), LINES)
    return (x[::2], y[::2]), (x[1::2], y[1::2])


def transformer():
    tokens = keras.Input((LENGTH,), dtype="int32")
    keep = keras.ops.not_equal(tokens, 0)
    # A convolution tells each character its neighbours, in place of a position embedding.
    x = layers.Conv1D(WIDTH, 5, padding="same")(layers.Embedding(128, WIDTH)(tokens))
    for _ in range(2):
        h = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, WIDTH // 4)(h, h, attention_mask=keep[:, None])
        h = layers.LayerNormalization()(x)
        x = x + layers.Dense(WIDTH)(layers.Dense(2 * WIDTH, "gelu")(h))
    x = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x), mask=keep)
    return keras.Model(tokens, layers.Dense(len(MODULES))(x))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    epochs = parser.parse_args().epochs
    train, test = source_lines()
    for name in ("plain", "regularized"):
        keras.utils.set_random_seed(0)
        model = transformer()
        if name == "regularized":
            mix = kr.layers.ManifoldMixUp(1.0)
            model = kr.regularize(model, stochastic_depth=0.2, mix=mix, dropout=0.1)
            print(model.blocks, f"Mixing after: {', '.join(model.mixing_points)}", sep="\n")
        rate = keras.optimizers.schedules.CosineDecay(3e-3, epochs * len(train[0]) // 32)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
        model.fit(*train, epochs=epochs, verbose=0)
        loss, accuracy = model.evaluate(*test, verbose=0)
        print(f"{name}: held-out loss {loss:.3f}, error {1 - accuracy:.2%}")


if __name__ == "__main__":
    main()
