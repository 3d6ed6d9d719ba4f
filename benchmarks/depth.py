"""A `fit` step under `stochastic_depth=`, beside masking, and the peak memory of each."""

import ctypes
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_reg as kr
from benchmarks.timing import race, report

BLOCKS, BATCH = 8, 64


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
    "ResNet, 16×16×64": ((16, 16, 64), lambda x, index: convolution(x)),
    "Transformer, 64×128": ((64, 128), transformer),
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


def skipped_share(network, rate):
    """The share of the multiply-adds that dropping saves, on average."""
    *positions, width = NETWORKS[network][0]
    if len(positions) == 2:
        work = [18 * width] * BLOCKS
    else:
        work = [4 * width + 2 * positions[0], 8 * width] * (BLOCKS // 2)
    return np.dot(work, kr.layers.linear_drop_rates(BLOCKS, rate)) / (sum(work) + width)


def peak_memory(*arguments):
    """The MB by which three steps after the first raise the resident memory of a new process."""
    command = [sys.executable, "-m", "benchmarks.depth", *map(str, arguments)]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def high_water_mark():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def main():
    for network in NETWORKS:
        for rate in (0.05, 0.1, 0.5):
            contenders = {"keras_reg": False, "masking": True}
            steps = {name: stepper(network, rate, masked) for name, masked in contenders.items()}
            times = race(steps, rounds=20, seconds=0.01, budget=60)
            report(f"{network}, {BLOCKS} blocks, batch {BATCH}, final rate {rate}", times)
            speed_up = np.median(times["masking"]) / np.median(times["keras_reg"])
            limit = 1 / (1 - skipped_share(network, rate))
            print(f"  speed-up {speed_up:.3f}, {speed_up / limit:.0%} of the {limit:.3f} allowed")
        memory = (f"{name} {peak_memory(network, 0.5, m):.0f}" for name, m in contenders.items())
        print(f"  peak training memory, MB: {', '.join(memory)}", flush=True)


if __name__ == "__main__":
    step = stepper(sys.argv[1], float(sys.argv[2]), sys.argv[3] == "True")
    step()
    # What compiling took is handed back, and the mark is reset. This needs Linux.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water_mark()
    for _ in range(3):
        step()
    print(high_water_mark() - before)
