"""Runs that are killed and started again, and the files that they leave."""

import os
import resource
import signal
import subprocess
import sys
import time

import h5py
import keras
import numpy as np
import pytest
from helpers import BACKEND, ROOT, assert_close, linear
from test_contract import CASES, SHAPE
from test_early_stopping import Script, X, make_model

import keras_reg as kr

L, R, Backup = kr.layers, kr.regularizers, keras.callbacks.BackupAndRestore
RESULTS = [1.0, 0.5, 0.6, 0.7, 0.8, 0.1]


class Died(Exception):
    pass


def die(*args, **kwargs):
    raise Died


def dying_after(epoch, action=die):
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda e, _: e + 1 == epoch and action())


def attempt(folder, order="SEB", death=0, results=RESULTS, model=None, **options):
    """Fits with the Script, Early stopping, the Backup and a Death in some order."""
    model, stop = model or make_model(), kr.callbacks.EarlyStopping(**{"patience": 3, **options})
    parts = {"S": Script("val_loss", results), "E": stop, "B": Backup(str(folder / "backup"))}
    callbacks = [parts.get(letter) or dying_after(death) for letter in order]
    history = model.fit(X, X, epochs=len(results), callbacks=callbacks, verbose=0)
    return history.epoch, model.get_weights()[0].item(), stop


@pytest.mark.parametrize("order", ["SEBD", "BSED", "SEDB", "SBDE"])
@pytest.mark.parametrize("death", [1, 2, 3, 5])
def test_it_resumes_with_its_best_value_patience_and_weights(tmp_path, order, death):
    options = {"filepath": tmp_path / "best.weights.h5"} if order == "BSED" else {}
    with pytest.raises(Died):
        attempt(tmp_path, order, death, **options)
    epochs, weight, stop = attempt(tmp_path, order, **options)
    assert epochs[0] == death - (order[-1] != "D")
    assert (weight, stop.best, stop.stopped_epoch, stop.outcome[:3]) == (
        2,
        0.5,
        4,
        ("patience", 1, 2),
    )
    assert not (tmp_path / "backup").exists()
    assert stop.model.fit(X, X, verbose=0).epoch == [0]


def test_a_run_that_died_after_its_last_epoch_still_restores(tmp_path):
    with pytest.raises(Died):
        attempt(tmp_path, "BSED", 3, RESULTS[:3])
    assert attempt(tmp_path, "BSE", results=RESULTS[:3])[:2] == ([], 2)


def test_a_backup_that_was_cut_short_gives_way_to_the_one_before(tmp_path, monkeypatch):
    model = make_model()

    def save_weights(filepath, **kwargs):
        keras.Model.save_weights(model, filepath)
        if "latest" in str(filepath) and model.get_weights()[0] == 3:
            os.truncate(filepath, 100)
            die()

    monkeypatch.setattr(model, "save_weights", save_weights)
    with pytest.raises(Died):
        attempt(tmp_path, "BSE", model=model)
    assert attempt(tmp_path, "BSE")[:2] == ([2, 3, 4], 2)


def test_without_a_backup_the_file_loads_and_initial_epoch_resumes(tmp_path):
    path, model = tmp_path / "new" / "best.weights.h5", make_model()
    with pytest.raises(Died):
        attempt(tmp_path, "SED", 3, filepath=path)
    model.load_weights(path)
    assert model.get_weights()[0] == 2
    with h5py.File(path) as file:
        assert "optimizer" not in file
    stop = kr.callbacks.EarlyStopping(patience=3, filepath=path)
    options = {"callbacks": [Script("val_loss", RESULTS), stop], "initial_epoch": 3, "verbose": 0}
    assert model.fit(X, X, epochs=6, **options).epoch == [3, 4]
    assert model.get_weights()[0] == 2
    # That run has ended, so this is a new one.
    assert model.fit(X, X, epochs=6, **options).epoch == [3, 4, 5]


def test_a_full_disk_leaves_the_last_good_copy(tmp_path):
    path, limits = tmp_path / "best.weights.h5", resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = dying_after(1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1])))
    model, stop = make_model(), kr.callbacks.EarlyStopping(filepath=path)
    try:
        with pytest.raises(OSError, match=r"best\.weights\.h5"):
            model.fit(
                X, X, epochs=3, callbacks=[Script("val_loss", RESULTS), stop, fill], verbose=0
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    stop.restore()
    assert model.get_weights()[0] == 1 and not list(tmp_path.glob(".*"))


def change_a_weight(path):
    data = path.read_bytes()
    path.write_bytes(data.replace(np.float32(2).tobytes(), np.float32(3).tobytes()))


SPOILERS = {
    "cut short": lambda path: os.truncate(path, 3000),
    "changed": change_a_weight,
    "deleted": os.remove,
    "Keras's": lambda path: make_model().save_weights(path),
    "another run's": lambda path: attempt(path.parent / "other", "SEB", filepath=path),
    "progress": lambda path: next(path.parent.glob("backup/*.progress.json")).write_text("[1"),
}


@pytest.mark.parametrize("name", SPOILERS)
def test_a_damaged_or_foreign_file_is_an_error_before_training(tmp_path, name):
    path, model = tmp_path / "best.weights.h5", make_model()
    with pytest.raises(Died):
        attempt(tmp_path, "SEBD", 3, filepath=path)
    SPOILERS[name](path)
    with pytest.raises(ValueError, match=r"(h5|json) must hold .*(damaged|another run)"):
        attempt(tmp_path, model=model, filepath=path)
    assert model.get_weights()[0] == 3


def test_no_file_is_written_over_someone_elses_or_where_it_would_be_deleted(tmp_path):
    path = tmp_path / "best.weights.h5"
    path.write_text("mine")
    with pytest.raises(ValueError, match="foreign"):
        attempt(tmp_path, "SE", filepath=path)
    assert path.read_text() == "mine"
    with pytest.raises(ValueError, match="`filepath` must lie outside"):
        attempt(tmp_path, filepath=tmp_path / "backup" / path.name)


def start(function, *args):
    """Calls a function of this module in a new process."""
    code = f"import test_resuming as t; t.{function.__name__}(*{tuple(map(str, args))})"
    env = {**os.environ, "KERAS_BACKEND": BACKEND, "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    return subprocess.Popen(
        [sys.executable, "-c", code], env=env, stdout=subprocess.PIPE, text=True
    )


def train_with_everything(folder, seed=0, death=0):
    keras.utils.set_random_seed(int(seed))
    rng, inputs, dense = np.random.default_rng(0), keras.Input(SHAPE), keras.layers.Dense(3)
    h = keras.layers.Average()([case.apply(case.make(), inputs) for case in CASES])
    h = keras.layers.GaussianNoise(0.1)(keras.layers.Dropout(0.3)(h))
    h = keras.layers.Add(name="sum")([h, keras.layers.BatchNormalization()(dense(h))])
    model = kr.regularize(
        keras.Model(inputs, keras.layers.Dense(3)(keras.layers.Flatten()(h))),
        augment=[L.RandomFlip("vertical"), keras.layers.RandomBrightness(0.1, (0, 1))],
        mix=L.ManifoldMixUp(layers=["sum"]),
        stochastic_depth={"sum": 0.5},
        dropout=0.2,
        label_noise=0.2,
        penalties={dense: [R.L1(1e-2), kr.constraints.L2Ball(1.0)]},
    )
    model.compile(kr.optimizers.AdamW(0.01), kr.losses.SmoothedCrossentropy(from_logits=True))
    x, y = rng.random((16, *SHAPE), "float32"), rng.integers(0, 3, 16)
    stop = kr.callbacks.EarlyStopping(patience=3, restore_best_weights=False)
    killer = dying_after(int(death), lambda: os.kill(os.getpid(), signal.SIGKILL))
    results = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda e, logs: logs.update(val_loss=RESULTS[e])
    )
    callbacks = [Backup(str(folder)), results, stop, killer]
    history = model.fit(x, y, 8, 6, verbose=0, shuffle=False, callbacks=callbacks)
    return history.epoch, model.get_weights()


def test_after_sigkill_every_random_layer_goes_on_as_if_never_killed(tmp_path):
    with start(train_with_everything, tmp_path / "killed", 0, 3) as killed:
        epochs, expected = train_with_everything(tmp_path / "whole")
    assert killed.returncode == -signal.SIGKILL and epochs == [0, 1, 2, 3, 4]
    # With another seed, all that agrees has come from the files.
    epochs, weights = train_with_everything(tmp_path / "killed", seed=1)
    assert epochs == [3, 4]
    for actual, wanted in zip(weights, expected, strict=True):
        assert_close(actual, wanted, 1e-6)


def falling(epoch):
    """Results of which every other one is the best so far."""
    return 1 / (epoch + 1) + epoch % 2


def train_until_killed(folder):
    def report(epoch, logs):
        print(epoch, flush=True)

    stop = kr.callbacks.EarlyStopping(patience=3, filepath=f"{folder}/best.weights.h5")
    script = Script("val_loss", list(map(falling, range(10_000))))
    callbacks = [Backup(f"{folder}/backup"), script, stop]
    callbacks.append(keras.callbacks.LambdaCallback(on_epoch_end=report))
    make_model().fit(X, X, epochs=10_000, callbacks=callbacks, verbose=0)


@pytest.mark.slow
def test_twenty_kills_at_random_moments_lose_no_best_model(tmp_path, rng):
    model, done = make_model(), -1
    for delay in rng.uniform(0, 0.3, 20):
        with start(train_until_killed, tmp_path) as process:
            first = process.stdout.readline()
            time.sleep(delay)
            process.kill()
            epochs = list(map(int, (first + process.stdout.read()).split()))
        assert epochs[0] - done in (1, 2)  # It can die between saving and reporting.
        done = epochs[-1]
        model.load_weights(tmp_path / "best.weights.h5")
        best = model.get_weights()[0].item() - 1
        assert best % 2 == 0 and done - 1 <= best <= done + 1


@pytest.mark.parametrize("place", ["memory", "disk", "backup"])
def test_a_fit_that_goes_on_from_the_last_keeps_the_best(tmp_path, place):
    path = tmp_path / "best.weights.h5" if place == "disk" else None
    model, stop = make_model(), kr.callbacks.EarlyStopping(patience=2, filepath=path)
    callbacks = [Script("val_loss", [1.0, 0.5, 0.6, 0.7, 0.8, 0.9]), stop]
    callbacks += [Backup(str(tmp_path / "backup"))] * (place == "backup")
    options = {"epochs": 6, "callbacks": callbacks, "verbose": 0}
    assert model.fit(X, X, **options).epoch == [0, 1, 2, 3]
    assert model.fit(X, X, initial_epoch=4, **options).epoch == [4, 5]
    assert (stop.best, model.get_weights()[0]) == (0.5, 2)
    assert kr.refit(model, stop, (X, X), verbose=0).epoch == [0, 1]
    model.compile("sgd", "mse")
    model.fit(X, X, initial_epoch=4, **options)
    assert stop.best == 0.8


def test_a_backup_after_the_averages_are_swapped_in_resumes_exactly(tmp_path):
    def run(name, *more):
        model, stop = linear([5.0]), kr.callbacks.EarlyStopping(patience=9)
        model.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.6), "mse")
        swap, x = keras.callbacks.SwapEMAWeights(swap_on_epoch=True), np.ones((1, 1), "float32")
        callbacks = [swap, stop, Backup(str(tmp_path / name)), *more]
        model.fit(x, x, epochs=5, validation_data=(x, x), callbacks=callbacks, verbose=0)
        return model.get_weights()[0]

    with pytest.raises(Died):
        run("killed", dying_after(3))
    assert_close(run("killed"), run("whole"))
