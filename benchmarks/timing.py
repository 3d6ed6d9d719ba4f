"""Side-by-side timing. Contenders take turns, so that drift in the machine hits all alike.

A case is a name and a function that builds its contenders: functions by name. The first
is the reference.
"""

import time

import keras
import numpy as np

from benchmarks.backends import peak_memory

#: A contender sits out further rounds once it has taken this many seconds.
BUDGET = 3.0


class Seconds(float):
    """What a contender returns if it times itself."""


def label(size):
    return "x".join(map(str, size))


class _EpochTimer(keras.callbacks.Callback):
    """Whole epochs count all the work that an input pipeline does ahead."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def on_epoch_begin(self, epoch, logs=None):
        self.start = time.perf_counter()

    def on_train_batch_end(self, batch, logs):
        if batch == self.steps - 1:
            float(logs["loss"])
            self.seconds = (time.perf_counter() - self.start) / self.steps


def fitting(model, steps, *data, **options):
    """A contender that gives the mean step of an epoch of `fit`."""
    timer = _EpochTimer(steps)

    def run():
        model.fit(*data, **options, shuffle=False, callbacks=[timer], verbose=0)
        return Seconds(timer.seconds)

    return run


def _timed(function):
    """The time that a call counts as, and the time that it took."""
    start = time.perf_counter()
    result = function()
    took = time.perf_counter() - start
    return float(result) if isinstance(result, Seconds) else took, took


def measure(contenders, rounds, seconds=0.05, budget=BUDGET):
    """Each contender's quartiles, first call and peak memory."""
    first = {name: _timed(function)[1] for name, function in contenders.items()}
    times, spent = {name: [] for name in contenders}, dict.fromkeys(contenders, 0.0)
    for _ in range(rounds):
        for name, function in contenders.items():
            enough = min(spent[name] + seconds, budget)
            while spent[name] < enough:
                counted, took = _timed(function)
                times[name].append(counted)
                spent[name] += took
    results = {}
    for name, function in contenders.items():
        low, median, high = 1000 * np.percentile(times[name], [25, 50, 75])
        peak = peak_memory(function)
        results[name] = {
            "median_ms": median,
            "quartiles_ms": [low, high],
            "calls": len(times[name]),
            "first_call_s": first[name],
            "peak_mb": peak and peak / 2**20,
        }
    return results


def show(case, results):
    print(f"\n{case:38}{'median ms':>10}  {'quartiles':22}{'ratio':>8}{'first s':>9}{'peak MB':>9}")
    reference = next(iter(results.values()))["median_ms"]
    for name, found in results.items():
        spread = "{:.3f}–{:.3f}".format(*found["quartiles_ms"])
        peak = "" if found["peak_mb"] is None else f"{found['peak_mb']:.0f}"
        print(
            f"  {name:36}{found['median_ms']:10.3f}  {spread:22}"
            f"{found['median_ms'] / reference:8.2f}{found['first_call_s']:9.2f}{peak:>9}",
            flush=True,
        )
