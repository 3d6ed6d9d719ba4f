"""Side-by-side timing. Contenders take turns, so that drift in the machine hits all alike."""

import time

import keras
import numpy as np
from sklearn.datasets import load_sample_images

BACKEND = keras.backend.backend()


def photos(batch, height, width, channels=3):
    """Random crops of the two photographs that scikit-learn bundles, as `uint8`."""
    rng, images = np.random.default_rng(0), load_sample_images().images
    corners = rng.integers(0, (427 - height, 640 - width), (batch, 2))
    crops = [images[i % 2][y : y + height, x : x + width] for i, (y, x) in enumerate(corners)]
    return np.stack(crops)[..., :channels].copy()


def wait(result):
    """Returns when the device has computed `result`."""
    leaves = keras.tree.flatten(result)
    if BACKEND == "jax":
        import jax

        jax.block_until_ready(leaves)
    elif BACKEND == "tensorflow":
        import tensorflow as tf

        tf.test.experimental.sync_devices()
    elif leaves[0].is_cuda:
        import torch

        torch.cuda.synchronize()


def traced(layer):
    """A stock layer in training mode, compiled where the backend does that by default in `fit`."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(lambda x: layer(x, training=True))
    if BACKEND == "torch":
        return lambda x: layer(x, training=True)
    import jax

    step = jax.jit(lambda state, x: layer.stateless_call([], state, x, training=True))
    state = [variable.value for variable in layer.non_trainable_variables]

    def run(x):
        out, state[:] = step(state, x)
        return out

    return run


def race(contenders, rounds=5, seconds=0.2, budget=10):
    """The times of each function's calls, after one to warm it up. Each gets `budget` seconds."""
    times = {name: [] for name in contenders}
    for function in contenders.values():
        function()
    for _ in range(rounds):
        for name, function in contenders.items():
            deadline = time.perf_counter() + seconds
            while (start := time.perf_counter()) < deadline and (
                len(times[name]) < 2 or sum(times[name]) < budget
            ):
                function()
                times[name].append(time.perf_counter() - start)
    return times


def report(title, times, reference="keras_reg"):
    """Prints each median with its quartiles, and its ratio to the reference's."""
    print(f"\n{title}")
    for name, values in times.items():
        low, median, high = 1000 * np.percentile(values, [25, 50, 75])
        ratio = np.median(values) / np.median(times[reference])
        print(f"  {name:34}{median:10.2f} ms  ({low:.2f}–{high:.2f})  {ratio:.3f}×", flush=True)
