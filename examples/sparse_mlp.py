"""Trains an MLP on Fashion-MNIST, dense and under L1, and counts the exact zeros."""

import argparse
from pathlib import Path

import keras
import numpy as np
from image_data import fashion_mnist

import keras_reg as kr

BATCH_SIZE = 128


def train(data, epochs, penalties=None, optimizer=kr.optimizers.AdamW):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Flatten(),
            keras.layers.Dense(300, "relu"),
            keras.layers.Dense(100, "relu"),
            keras.layers.Dense(10),
        ]
    )
    model = kr.regularize(model, penalties=penalties)
    rate = keras.optimizers.schedules.CosineDecay(2e-3, epochs * len(data[0]) // BATCH_SIZE)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer(rate, weight_decay=0.0), loss, metrics=["accuracy"])
    model.fit(*data, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="a folder with the four idx files")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--l1", type=float, default=6e-5)
    args = parser.parse_args()
    data, test = fashion_mnist(args.data_dir)
    l1 = kr.regularizers.L1(args.l1)
    runs = {"dense": (), "L1": (l1,), "L1, stock AdamW": (l1, keras.optimizers.AdamW)}
    print(f"{'':18}{'accuracy':>10}{'zeros':>10}")
    for name, settings in runs.items():
        model = train(data, args.epochs, *settings)
        _, accuracy = model.evaluate(*test, batch_size=1000, verbose=0)
        zeros = np.mean(np.concatenate([w.ravel() for w in model.get_weights()]) == 0)
        print(f"{name:18}{accuracy:10.2%}{zeros:10.2%}", flush=True)


if __name__ == "__main__":
    main()
