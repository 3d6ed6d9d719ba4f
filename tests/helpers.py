import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

BACKEND = keras.backend.backend()
ROOT = Path(__file__).parent.parent
#: `torch.compile` takes up to a minute a model, so only the tests in test_compiled.py use it.
JIT = BACKEND != "torch"

tensor = keras.ops.convert_to_tensor


def slow_except_on(*backends):
    """For a long test whose pieces other tests cover on every backend."""
    return (lambda test: test) if BACKEND in backends else pytest.mark.slow


def array(x):
    return keras.tree.map_structure(keras.ops.convert_to_numpy, x)


def dtype(x):
    return keras.backend.standardize_dtype(x.dtype)


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(array(actual), expected, rtol=tolerance, atol=tolerance)


def assert_chance(events, chance):
    """The share of true events is within 4.5 standard errors of `chance`."""
    events = np.asarray(events)
    margin = 4.5 * np.sqrt(chance * (1 - chance) / events.size)
    assert margin < chance / 5, "too few draws to notice a chance that is wrong by a fifth"
    assert abs(events.mean() - chance) < margin, events.mean()


def gradients(function, x, variables=()):
    """Gradients of the scalar `function(x)` for `x` and for each variable."""
    x = tensor(x)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            value = function(x)
        grads = map(tf.convert_to_tensor, tape.gradient(value, [x, *variables]))
    elif BACKEND == "torch":
        import torch

        x = x.clone().requires_grad_()
        grads = torch.autograd.grad(function(x), [x, *(v.value for v in variables)])
    else:
        import jax

        def pure(values):
            with keras.StatelessScope(list(zip(variables, values[1:], strict=True))):
                return function(values[0])

        grads = jax.grad(pure)([x, *(v.value for v in variables)])
    return array(list(grads))


def run_python(code, backend=BACKEND):
    """Runs code in a new process and returns its last line of output."""
    env = {**os.environ, "KERAS_BACKEND": backend}
    result = subprocess.run(
        [sys.executable, "-c", code], env=env, cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.strip().splitlines()[-1]


@keras.saving.register_keras_serializable("tests")
class Spy(keras.Layer):
    """Passes its input on, and keeps the last batch that it saw in training, compiled or not."""

    def __init__(self, batch_size, **kwargs):
        super().__init__(**kwargs)
        self.batch_size = batch_size

    def build(self, shape):
        self.seen = self.add_weight(
            shape=(self.batch_size, *shape[1:]),
            initializer="zeros",
            trainable=False,
            autocast=False,
        )

    def call(self, x, training=False):
        if training:
            self.seen.assign(keras.ops.cast(x, "float32"))
        return x


def steps_seen(model, spy, x, y, epochs=2):
    """What `spy` saw in each epoch of fitting one batch."""
    seen = []

    class Record(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            seen.append(spy.seen.numpy())

    model.fit(
        x, y, batch_size=len(x), epochs=epochs, shuffle=False, verbose=0, callbacks=[Record()]
    )
    return seen


def classifier(shape=(8, 8, 3), classes=3, body=(), **dense):
    return keras.Sequential(
        [
            keras.Input(shape),
            *body,
            keras.layers.Rescaling(1 / 255),
            keras.layers.Flatten(),
            keras.layers.Dense(classes, **dense),
        ]
    )


def linear(kernel, **dense):
    """`x @ kernel`, as a model."""
    kernel = np.array(kernel, "float32").reshape(len(kernel), -1)
    layer = keras.layers.Dense(kernel.shape[1], use_bias=False, **dense)
    model = keras.Sequential([keras.Input(kernel.shape[:1]), layer])
    layer.kernel.assign(kernel)
    return model


def descend(model, optimizer, x, y, steps, loss="mse", batch_size=None, **options):
    """Fits `steps` passes over the data in one epoch, and returns its logs."""
    options = {
        "jit_compile": JIT,
        "steps_per_execution": 50 if JIT and steps >= 50 else 1,
        **options,
    }
    model.compile(optimizer, loss, **options)
    size = batch_size or len(keras.tree.flatten(x)[0])
    x, y = keras.tree.map_structure(lambda v: np.concatenate([np.float32(v)] * steps), (x, y))
    history = model.fit(x, y, batch_size=size, shuffle=False, verbose=0).history
    return {name: values[-1] for name, values in history.items()}


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def residual_net(classes=3, size=8, **head):
    """Two residual blocks on pixels of 0–255."""
    inputs = keras.Input((size, size, 3))
    x = keras.layers.Conv2D(4, 1)(keras.layers.Rescaling(1 / 255)(inputs))
    for i in range(2):
        x = keras.layers.Add(name=f"block{i}")([x, keras.layers.Conv2D(4, 1, activation="relu")(x)])
    x = keras.layers.GlobalAveragePooling2D()(x)
    return keras.Model(inputs, keras.layers.Dense(classes, **head)(x))
