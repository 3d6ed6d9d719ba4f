"""What a benchmark needs from each backend: waiting, compiling, gradients and memory."""

import ctypes
import time
from pathlib import Path

import keras

from keras_reg.backend import on_gpu

BACKEND, GPU = keras.backend.backend(), on_gpu()
if BACKEND == "jax":
    import jax
elif BACKEND == "tensorflow":
    import tensorflow as tf
else:
    import torch


def wait(result):
    """Returns when the device has computed `result`."""
    if BACKEND == "jax":
        jax.block_until_ready(result)
    elif GPU:
        (torch.cuda.synchronize if BACKEND == "torch" else tf.test.experimental.sync_devices)()


def traced(layer):
    """A layer in training mode, compiled as `fit` would compile it by default."""
    if BACKEND == "torch":
        return lambda x: layer(x, training=True)
    if BACKEND == "tensorflow":
        xla = GPU and layer.supports_jit
        return tf.function(lambda x: layer(x, training=True), jit_compile=xla or None)
    step = jax.jit(lambda state, x: layer.stateless_call([], state, x, training=True))
    state = [variable.value for variable in layer.non_trainable_variables]

    def run(x):
        out, state[:] = step(state, x)
        return out

    return run


def with_gradient(function):
    """A scalar function's value and its gradient for the first argument, compiled likewise."""
    if BACKEND == "jax":
        return jax.jit(jax.value_and_grad(function))

    def both(x, *more):
        value = function(x.requires_grad_() if BACKEND == "torch" else x, *more)
        return value, (torch.autograd.grad if BACKEND == "torch" else tf.gradients)(value, x)

    return both if BACKEND == "torch" else tf.function(both, jit_compile=GPU or None)


def _resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def _rise(function):
    time.sleep(0.02)  # Other threads may still be freeing the last results.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmHWM")
    function()
    return max(0, _resident("VmHWM") - before)


def peak_memory(function):
    """The bytes by which a call raises the memory in use. In main memory, this needs Linux."""
    if BACKEND == "tensorflow":  # Its allocator keeps what it has had.
        device = "GPU:0" if GPU else "CPU:0"
        tf.config.experimental.reset_memory_stats(device)
        before = tf.config.experimental.get_memory_info(device)["current"]
        rise = _rise(function)
        return max(rise, tf.config.experimental.get_memory_info(device)["peak"] - before)
    if not GPU:
        return _rise(function)
    if BACKEND == "jax":
        return None  # Its high-water mark cannot be reset.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before
