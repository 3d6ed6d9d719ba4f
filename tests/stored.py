"""Writes the files in tests/data/stored, which every later release must open.

Run `python tests/stored.py VERSION` when a format gains something. Never rewrite an older folder.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
from helpers import residual_net
from test_contract import CASES, SHAPE

import keras_reg as kr
from keras_reg.recipes.presets import PRESETS

FOLDER = Path(__file__).parent / "data" / "stored"
X = (np.arange(4 * np.prod(SHAPE)).reshape(4, *SHAPE) * 37 % 101 / 100).astype("float32")
Y = np.arange(4) % 3
L, R, C = kr.layers, kr.regularizers, kr.constraints


class Stopped(Exception):
    pass


def with_recipe():
    recipe = kr.Recipe.preset("deit").replace(dropout=0.1, crop=1, flip=True, noise=0.1)
    metrics = ["accuracy", kr.metrics.ExpectedCalibrationError(5)]
    return recipe.apply(residual_net(size=6), 0.01, metrics, value_range=(0, 1), seed=1)


def with_penalties():
    ramp = keras.optimizers.schedules.PolynomialDecay(0.0, 10, 0.01)
    model = keras.Sequential(
        [
            keras.Input(SHAPE),
            keras.layers.Conv2D(2, 3, name="first", kernel_regularizer=R.L1L2(0.01, 0.02)),
            keras.layers.Flatten(),
            keras.layers.Dense(4, "sigmoid", name="hidden", kernel_constraint=C.L2Ball(2)),
            keras.layers.Dense(3, name="head", kernel_constraint=C.L1Ball(5)),
        ]
    )
    on_hidden = [R.ActivityL1(0.01), R.KLSparsity(0.1), R.GroupLasso(0.01, "units"), L.L0Gate(0.01)]
    penalties = [R.L2(0.01), R.JacobianPenalty(0.1), {"hidden": on_hidden}]
    penalties.append({"head": [R.L1(ramp), C.TopK(8)]})
    model = kr.regularize(
        model, mix=L.ManifoldMixUp(), label_noise=0.1, penalties=penalties, seed=2
    )
    optimizer = kr.optimizers.SGD(0.1, 0.9, weight_decay=0.01, decay_rules={"head": 0.1})
    loss = kr.losses.SmoothedCrossentropy(from_logits=True, class_weight={1: 2.0})
    model.compile(optimizer, loss)
    return model


def with_each_layer():
    """Side by side. It is not compiled, since its point is their arguments and states."""
    x = keras.Input(SHAPE)
    outputs = [case.apply(case.make(seed=3), x) for case in CASES]
    return keras.Model(x, [keras.layers.Flatten()(output) for output in outputs])


def resumable(folder, stop_after=None):
    """A run with early stopping and a backup. Its validation loss is lowest in the first epoch."""

    def stop(epoch, logs):
        if epoch + 1 == stop_after:
            raise Stopped

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model = kr.regularize(model, seed=4)
    model.compile(kr.optimizers.SGD(0.1), "mse")
    stopping = kr.callbacks.EarlyStopping(patience=3, filepath=folder / "best.weights.h5")
    callbacks = [stopping, keras.callbacks.BackupAndRestore(str(folder / "backup"))]
    callbacks.append(keras.callbacks.LambdaCallback(on_epoch_end=stop))
    one = np.ones((1, 1))
    return model.fit(
        one, one, epochs=9, validation_data=(one, -one), callbacks=callbacks, verbose=0
    )


def searched(folder, trials):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    one, start = np.ones((1, 1)), kr.Recipe(weight_decay=1.0)
    arguments = {"validation_data": (one, 0 * one), "loss": "mse", "learning_rate": 0.01}
    return kr.tune(
        model,
        one,
        one,
        preset=start,
        epochs=1,
        trials=trials,
        storage=folder / "search.db",
        **arguments,
    )


def behaviour(model):
    """What it predicts, and then what it does in training."""
    predicted = keras.ops.convert_to_numpy(keras.tree.flatten(model(X, training=False))[0])
    if model.compiled:
        trained = [model.train_on_batch(X, Y, return_dict=True)["loss"] for _ in range(2)]
    else:
        weights = np.cos(np.arange(X.size))
        outputs = map(keras.ops.convert_to_numpy, model(X, training=True))
        trained = [output.ravel() @ weights for output in outputs]
    return {"predicted": predicted.tolist(), "trained": list(map(float, trained))}


def write(folder):
    folder.mkdir(parents=True)
    keras.utils.set_random_seed(0)
    expected = {"models": {}, "recipes": {}}
    for make in (with_recipe, with_penalties, with_each_layer):
        model, name = make(), f"{make.__name__}.keras"
        behaviour(model)
        model.save(folder / name)
        expected["models"][name] = behaviour(model)
    for name in PRESETS:
        (folder / f"{name}.json").write_text(kr.Recipe.preset(name).to_json() + "\n")
        expected["recipes"][f"{name}.json"] = PRESETS[name]
    expected["search"] = vars(searched(folder, 3))
    try:
        resumable(folder, stop_after=2)
    except Stopped:
        (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(FOLDER / sys.argv[1])
