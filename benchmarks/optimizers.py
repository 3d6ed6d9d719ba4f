"""One update of ResNet50's weights: our optimizers beside Keras's, and the projections."""

import keras
import numpy as np

import keras_reg as kr
from benchmarks.timing import BACKEND, race, report, wait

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


def main():
    model = keras.applications.ResNet50(weights=None)
    layout = [(v.name, tuple(v.shape)) for v in model.trainable_variables]
    for name, settings in SETTINGS.items():
        ours, stock = getattr(kr.optimizers, name), getattr(keras.optimizers, name)
        contenders = {
            "stock": stepper(stock(**settings), layout),
            "keras_reg": stepper(ours(**settings), layout),
            "keras_reg, a decay rule": stepper(
                ours(**settings, decay_rules={"kernel.*": 0.1}), layout
            ),
            "keras_reg, L1 on every kernel": stepper(
                ours(**settings), layout, kr.regularizers.L1()
            ),
        }
        times = race(contenders, rounds=15, seconds=0.3)
        report(f"{name} on ResNet50's weights", times, "stock")

    for shape in ((100, 64), (1024, 1024)):
        w = keras.random.normal(shape, seed=0)
        size = int(np.prod(shape))
        constraints = {
            "stock MaxNorm": keras.constraints.MaxNorm(1.0, (0, 1)),
            "L2Ball": kr.constraints.L2Ball(1.0),
            "L1Ball": kr.constraints.L1Ball(size / 20),
            "TopK": kr.constraints.TopK(size // 10),
        }
        times = race({name: lambda c=c, w=w: wait(c(w)) for name, c in constraints.items()})
        report(f"Projecting {shape[0]}×{shape[1]} weights", times, "stock MaxNorm")
