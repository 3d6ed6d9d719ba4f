"""One update of ResNet50's weights: our optimizers beside Keras's, and the projections."""

import functools

import keras
import numpy as np

import keras_reg as kr
from benchmarks.backends import BACKEND, wait
from benchmarks.timing import label

PACE = {"rounds": 15}
SETTINGS = {"SGD": {"momentum": 0.9, "weight_decay": 1e-4}, "AdamW": {"weight_decay": 0.05}}


def stepper(optimizer, layout, regularizer=None):
    """A function that takes one step, compiled as `fit` does by default."""
    rng = np.random.default_rng(0)
    values = [rng.standard_normal(shape, "float32") for _, shape in layout]
    variables = [keras.Variable(v, name=name) for v, (name, _) in zip(values, layout, strict=True)]
    for variable in variables:
        variable.regularizer = regularizer if variable.name == "kernel" else None
    grads = [keras.ops.convert_to_tensor(v / 100) for v in values]
    if not isinstance(optimizer, kr.optimizers.SGD | kr.optimizers.AdamW):
        # The same work as ours, which spare these by default.
        optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    optimizer.build(variables)
    if BACKEND == "jax":
        import jax

        pure = jax.jit(lambda s, g: optimizer.stateless_apply(s[1], g, s[0]), donate_argnums=0)
        state = [[v.value for v in part] for part in (variables, optimizer.variables)]

        def step():
            state[:] = pure(state, grads)
            wait(state)

        return step
    if BACKEND == "tensorflow":
        import tensorflow as tf

        apply = tf.function(optimizer.apply)
    else:
        import torch

        apply = torch.no_grad()(optimizer.apply)
    return lambda: (apply(grads), wait(variables[0].value))


def updates(name):
    model = keras.applications.ResNet50(weights=None)
    layout = [(v.name, tuple(v.shape)) for v in model.trainable_variables]
    ours = functools.partial(getattr(kr.optimizers, name), **SETTINGS[name])
    return {
        "stock Keras": stepper(getattr(keras.optimizers, name)(**SETTINGS[name]), layout),
        "keras_reg": stepper(ours(), layout),
        "keras_reg, a decay rule": stepper(ours(decay_rules={"kernel.*": 0.1}), layout),
        "keras_reg, L1 on every kernel": stepper(ours(), layout, kr.regularizers.L1()),
    }


def projections(shape):
    w, size = keras.random.normal(shape, seed=0), int(np.prod(shape))
    constraints = {
        "stock MaxNorm": keras.constraints.MaxNorm(1.0, (0, 1)),
        "L2Ball": kr.constraints.L2Ball(1.0),
        "L1Ball": kr.constraints.L1Ball(size / 20),
        "TopK": kr.constraints.TopK(size // 10),
    }
    return {name: lambda c=c: wait(c(w)) for name, c in constraints.items()}


def cases():
    for name in SETTINGS:
        yield f"optimizers/{name}", functools.partial(updates, name)
    for shape in ((100, 64), (1024, 1024)):
        yield f"constraints/{label(shape)}", functools.partial(projections, shape)
