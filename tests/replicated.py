"""Training on two replicas, in a process of its own since devices are set at start-up.

It saves what test_replicas.py checks: python replicated.py FOLDER [RANK]
"""

import os
import re
import sys
from pathlib import Path

BACKEND, FOLDER, RANK = os.environ["KERAS_BACKEND"], Path(sys.argv[1]), int(sys.argv[2])
if BACKEND == "jax":
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
elif BACKEND == "tensorflow":
    import tensorflow as tf

    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
else:
    import torch

    os.environ["KERAS_TORCH_DEVICE"] = "cpu"
    torch.distributed.init_process_group("gloo", f"file://{FOLDER}/group", world_size=2, rank=RANK)

import keras  # noqa: E402
import numpy as np  # noqa: E402

import keras_reg as kr  # noqa: E402

L, layers = kr.layers, keras.layers
SHAPE, LOCAL = (10, 10, 3), 12


def scope():
    if BACKEND == "tensorflow":
        return STRATEGY.scope()
    return keras.distribution.DataParallel().scope() if BACKEND == "jax" else torch.enable_grad()


def draws():
    """What each replica makes of the same samples, under each kind of randomness."""
    x = np.random.default_rng(0).random((LOCAL, *SHAPE), "float32")
    with scope():
        each = [L.RandomCrop(padding=2, seed=0), L.DropPath(0.5, seed=0)]
        each += [L.StochasticBlock(layers.Identity(), 0.5, seed=0), L.MixUp(9.0, seed=0)]

        def run(x):
            return [*(f(x, training=True) for f in each[:3]), each[3](x, x[:, 0, 0])[0]]

        if BACKEND == "jax":
            state = [(v, v.value) for f in each for v in f.variables]

            def pure(x):
                with keras.StatelessScope(state):
                    return run(x)

            return np.stack(np.split(np.stack(jax.jit(pure)(np.concatenate([x, x]))), 2, 1))
        if BACKEND == "torch":
            return keras.ops.convert_to_numpy(keras.ops.stack(run(x)))[None]
        run(x)  # Builds them.
        results = STRATEGY.run(tf.function(lambda: tf.stack(run(tf.constant(x)))))
        return np.stack(STRATEGY.experimental_local_results(results))


def train():
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(RANK)
    x, y = rng.integers(0, 256, (4 * LOCAL, *SHAPE), dtype="uint8"), rng.integers(0, 3, 4 * LOCAL)
    with scope():
        inputs, head = keras.Input(SHAPE), layers.Dense(3)
        h = layers.Rescaling(1 / 255)(inputs)
        h = layers.Add()([h, layers.Conv2D(3, 1)(h)])
        model = kr.regularize(
            keras.Model(inputs, head(layers.Flatten()(h))),
            augment=[
                L.RandomApply(L.RandomCrop(padding=1)),
                L.RandAugment(num_ops=1, operations=["rotate", "equalize"]),
            ],
            mix=L.MixUpCutMix(),
            stochastic_depth=0.5,
            penalties={head: kr.regularizers.L1(1.0)},
            seed=0,
        )
        model.compile(kr.optimizers.SGD(0.01), kr.losses.SmoothedCrossentropy(from_logits=True))
        # Left to itself, the second process would stop at once.
        results = [3, 2, 1, 4, 5, 0] if RANK == 0 else range(6)
        script = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda e, logs: logs.update(val_loss=results[e])
        )
        stop = kr.callbacks.EarlyStopping(patience=2, filepath=FOLDER / f"best{RANK}.weights.h5")
        callbacks = [keras.callbacks.BackupAndRestore(str(FOLDER / "backup")), script, stop]
        history = model.fit(x, y, 2 * LOCAL, 6, verbose=0, callbacks=callbacks)
        moved = collectives(model, (x[: 2 * LOCAL], y[: 2 * LOCAL])) if BACKEND == "jax" else []
    return {
        "kernels": copies(head.kernel),
        "epochs": [len(history.epoch), stop.best_epoch],
        "moved": moved,
    }


def copies(variable):
    if BACKEND == "jax":
        return [shard.data for shard in variable.value.addressable_shards]
    if BACKEND == "torch":
        return [variable.numpy()]
    return [copy.numpy() for copy in STRATEGY.experimental_local_results(variable.value)]


def collectives(model, data):
    """The shape of each tensor that the compiled step sends between devices."""
    groups = (model.trainable_variables, model.non_trainable_variables, model.optimizer.variables)
    state = tuple([v.value for v in group] for group in (*groups, model.metrics_variables))
    layout = keras.distribution.distribution().get_data_layout
    data = tuple(jax.device_put(v, layout(v.shape).backend_layout) for v in data)
    text = jax.jit(model.train_step).lower(state, data).compile().as_text()
    results = re.findall(r"= (.*?) (?:all-[\w-]+|collective-[\w-]+|reduce-scatter)\(", text)
    return re.findall(r"\[([\d,]*)\]", " ".join(results))


if BACKEND == "tensorflow":
    STRATEGY = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
np.savez(FOLDER / f"{RANK}.npz", draws=draws(), **train())
