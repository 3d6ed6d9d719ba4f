"""Trains and scores one row on one data set, with one seed."""

import math
import os
import time

import keras
import numpy as np

import keras_reg as kr
from benchmarks.ablation import peer
from benchmarks.ablation.rows import OTHERS, PEER

ONE_CORE = len(os.sched_getaffinity(0)) == 1


def _schedule(task, samples):
    """Warm-up for a tenth of the steps, then a cosine."""
    steps = task.epochs * math.ceil(samples / task.batch_size)
    return keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 10, warmup_target=task.learning_rate, warmup_steps=steps // 10
    )


def _train(row, task, data, seed):
    """Returns the function from inputs to outputs."""
    x, y = data.train
    schedule = _schedule(task, len(x))
    if row.other == PEER:
        return peer.train(row.recipe, data, task, schedule.get_config(), seed)
    keras.utils.set_random_seed(seed)
    regression = y.dtype.kind == "f"
    model = task.network(x.shape[1:], 1 if regression else int(y.max()) + 1)
    loss = "mse" if regression else keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    fit = {}
    if row.other is not None:
        arguments = OTHERS[row.other](model)
        if callbacks := arguments.pop("callbacks", None):
            fit = {"callbacks": callbacks, "validation_data": data.validation}
        model = kr.regularize(arguments.pop("model", model), **arguments)
        model.compile(kr.optimizers.AdamW(schedule, weight_decay=0), loss)
    elif row.recipe is not None:
        if row.recipe.optimizer == "sgd":
            schedule = _schedule(task._replace(learning_rate=0.1), len(x))
        # Regression has no classes to smooth.
        recipe = row.recipe.replace(label_smoothing=0) if regression else row.recipe
        model = recipe.apply(model, schedule, loss=loss)
    else:
        model.compile(keras.optimizers.Adam(schedule), loss)
    model.fit(x, y, task.batch_size, task.epochs, verbose=0, **fit)
    return lambda x: model.predict(x, 250, verbose=0)


def _error(outputs, y):
    """The share of wrong classes, or in regression of unexplained variance, in percent."""
    if y.dtype.kind == "f":
        return 100 * float(np.mean((outputs[:, 0] - y) ** 2) / y.var())
    return 100 * float(np.mean(outputs.argmax(1) != y))


def _noisy(x):
    """Gaussian noise of 5% of the range for images, and half a standard deviation otherwise."""
    noise = np.random.default_rng(0).normal(size=x.shape)
    if x.dtype == np.uint8:
        return np.clip(np.round(x + 0.05 * 255 * noise), 0, 255).astype("uint8")
    return (x + 0.5 * noise).astype("float32")


def run(row, task, data, seed, choosing):
    """The figures of one run. While `choosing`, the test set is not read."""
    start = time.perf_counter(), time.process_time()
    predict = _train(row, task, data, seed)
    # With one core, its time is the measure that other jobs on the machine do not move.
    seconds = time.process_time() - start[1] if ONE_CORE else time.perf_counter() - start[0]
    x, y = data.choice if choosing else data.test
    outputs = predict(x)
    figures = {"error": _error(outputs, y), "seconds": seconds}
    if not choosing:
        figures["noisy error"] = _error(predict(_noisy(x)), y)
    if y.dtype.kind != "f":
        versions = {"ECE": outputs}
        if data.validation is not None:
            logits = keras.Sequential([keras.Input(outputs.shape[1:]), keras.layers.Identity()])
            held_out = predict(data.validation[0]), data.validation[1]
            calibrated = kr.calibrate(logits, *held_out, batch_size=250, from_logits=True)
            versions["calibrated ECE"] = calibrated.predict(outputs, 1000, verbose=0)
        for name, z in versions.items():
            figures[name] = 100 * float(kr.metrics.ExpectedCalibrationError(from_logits=True)(y, z))
    return figures
