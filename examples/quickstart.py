"""Trains a small ResNet on few images, with and without the recipe, and compares the two."""

import argparse
import math
import time
from pathlib import Path

import keras
import numpy as np
from image_data import fashion_mnist, mnist
from resnet import small_resnet

import keras_reg as kr

BATCH_SIZE = 64


def small_fashion_mnist(folder):
    """The first 4,000 training images, the next 1,000 for validation, and the test set."""
    (x, y), test = fashion_mnist(folder)
    return (x[:4000], y[:4000]), (x[4000:5000], y[4000:5000]), test


def plain(learning_rate, preset):
    model = small_resnet()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(learning_rate), loss, metrics=["accuracy"])
    return model, []


def recipe(learning_rate, preset):
    model = kr.Recipe.preset(preset).apply(small_resnet(), learning_rate, metrics=["accuracy"])
    # Patient, since the cosine schedule brings its gains late.
    return model, [kr.callbacks.EarlyStopping(patience=20)]


def plot(histories, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    loss, error = figure.subplots(1, 2)
    for color, (name, history) in zip(("C0", "C1"), histories.items(), strict=True):
        epochs = np.arange(1, len(history["loss"]) + 1)
        loss.plot(epochs, history["loss"], ":", color=color, label=f"{name}, training")
        loss.plot(epochs, history["val_loss"], color=color, label=f"{name}, validation")
        error.plot(epochs, 100 * (1 - np.array(history["val_accuracy"])), color=color, label=name)
    loss.set(xlabel="Epoch", ylabel="Loss (the recipe's is smoothed)", ylim=(0, 2.5))
    error.set(xlabel="Epoch", ylabel="Validation error (%)", yscale="log")
    error.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    error.yaxis.set_major_formatter("{x:g}")
    loss.legend()
    error.legend()
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=["mnist", "fashion-mnist"], default="mnist")
    parser.add_argument("--data-dir", type=Path, help="folder with Fashion-MNIST's idx files")
    parser.add_argument("--epochs", type=int, help="default: 40 for MNIST, 50 for Fashion-MNIST")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--output", type=Path, default=Path("build/demo"), help="folder for the results"
    )
    parser.add_argument(
        "--no-plots", action="store_true", help="with Fashion-MNIST, it then needs a backend alone"
    )
    args = parser.parse_args()
    fashion = args.data == "fashion-mnist"
    if args.data_dir and not fashion:
        parser.error("--data-dir needs --data fashion-mnist")
    if args.epochs is not None and args.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {args.epochs}")
    try:
        args.output.mkdir(parents=True, exist_ok=True)
        train, validation, test = small_fashion_mnist(args.data_dir) if fashion else mnist()
    except OSError as error:
        parser.error(f"cannot read the data or make the output folder: {error}")

    epochs = args.epochs or (50 if fashion else 40)
    steps = epochs * math.ceil(len(train[0]) / BATCH_SIZE)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 10, warmup_target=5e-3, warmup_steps=steps // 10
    )
    histories, rows = {}, []
    for build in (plain, recipe):
        name = build.__name__
        print(f"\nTraining: {name}")
        keras.utils.set_random_seed(args.seed)
        model, callbacks = build(schedule, "small-images" if fashion else "digits")
        start = time.perf_counter()
        history = model.fit(
            *train, BATCH_SIZE, epochs, verbose=1, callbacks=callbacks, validation_data=validation
        )
        seconds = time.perf_counter() - start
        histories[name] = history.history
        if not args.no_plots:
            page = args.output / f"{name}.html"
            kr.diagnostics.report(model, history, train, validation, path=page)
        calibrated = kr.calibrate(model, *validation)
        logits = calibrated.predict(test[0], BATCH_SIZE, verbose=0)
        raw = logits / calibrated.get_layer("temperature").scale
        ece = [float(kr.metrics.ExpectedCalibrationError()(test[1], z)) for z in (raw, logits)]
        error = np.mean(logits.argmax(axis=1) != test[1])
        rows.append(f"{name:8}{error:16.2%}{ece[0]:9.2%}{ece[1]:16.2%}{seconds:13.0f} s")

    sizes = f"{len(train[0]):,} training images, {len(test[0]):,} held out"
    print(f"\n{args.data} on {keras.backend.backend()}: {sizes}")
    print(
        f"{'':8}{'held-out error':>16}{'ECE':>9}{'calibrated ECE':>16}{'training time':>15}",
        *rows,
        sep="\n",
    )
    if not args.no_plots:
        plot(histories, args.output / "learning_curves.png")
        print(f"Reports and learning curves: {args.output}")


if __name__ == "__main__":
    main()
