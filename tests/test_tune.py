import contextlib
import gc
import os
import signal
import subprocess
import sys
import weakref

import keras
import numpy as np
import pytest
from helpers import BACKEND, ROOT, Spy, classifier, linear, slow_except_on, steps_seen

import keras_reg as kr
from keras_reg import backend
from keras_reg.recipes import space
from keras_reg.recipes.study import Study

optuna = pytest.importorskip("optuna")

# The training targets are twice the true ones, so the best decay halves the weight.
X = np.linspace(-1, 1, 8, dtype="float32")[:, None]
START = kr.Recipe(weight_decay=0.02, optimizer="sgd")
ARGUMENTS = {"preset": START, "epochs": 4, "loss": "mse", "learning_rate": 0.1, "batch_size": 1}


def search(model=None, y=2 * X, **arguments):
    arguments = {**ARGUMENTS, "validation_data": (X, X), "verbose": False, **arguments}
    return kr.tune(model or linear([1.5]), X, y, **arguments)


def trials(path):
    return optuna.load_study(study_name="keras_reg", storage=f"sqlite:///{path}").trials


def test_it_starts_from_the_preset_returns_the_best_and_leaves_the_model(tmp_path, capsys):
    model, path = linear([1.5]), tmp_path / "new folder" / "a 100% search.db"
    best = search(model, trials=4, storage=path, verbose=True)
    found = trials(path.rename(tmp_path / "search.db"))
    assert found[0].params == {"weight_decay": 0.02} and len(found) == 4
    assert model.get_weights()[0] == 1.5
    assert f"Trial 1/4: {START}" in capsys.readouterr().out
    keras.utils.set_random_seed(0)
    trained = best.apply(model, 0.1, loss="mse")
    trained.fit(X, 2 * X, 1, 4, verbose=0)
    score = trained.evaluate(X, X, verbose=0)
    assert score == pytest.approx(min(t.value for t in found if t.state.name == "COMPLETE"), 1e-3)
    assert score < found[0].value


@slow_except_on("torch")
def test_a_killed_search_ends_as_one_that_ran_through(tmp_path):
    code = f"""
import os, keras, test_tune
begun = []
def count(logs):
    begun.append(1)
    if len(begun) == 3:
        os.kill(os.getpid(), {signal.SIGKILL:d})
callback = keras.callbacks.LambdaCallback(on_train_begin=count)
test_tune.search(trials=7, storage={str(tmp_path / "killed.db")!r}, callbacks=[callback])
"""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    assert subprocess.run([sys.executable, "-c", code], env=env).returncode == -signal.SIGKILL
    results = [search(trials=7, storage=tmp_path / name) for name in ("killed.db", "whole.db")]
    killed, whole = (
        [(t.params, t.value, t.state.name) for t in trials(tmp_path / name)]
        for name in ("killed.db", "whole.db")
    )
    assert killed.pop(2)[2] == "FAIL"
    assert killed == whole and results[0] == results[1]
    assert "PRUNED" in [state for _, _, state in whole]


@slow_except_on("torch")
def test_the_file_of_another_search_is_refused_and_kept(tmp_path):
    path = tmp_path / "search.db"
    search(trials=1, storage=path)
    for name, change in {
        "set of data": {"y": X},
        "epochs": {"epochs": 2},
        "loss": {"loss": "mae"},
    }.items():
        with pytest.raises(ValueError, match=f"another {name}"):
            search(trials=2, storage=path, **change)
    assert len(trials(path)) == 1
    path.write_text("my notes, which are not a database")
    with pytest.raises(ValueError, match="`storage` must be a new file"):
        search(storage=path)
    assert path.read_text().startswith("my notes")


def test_a_classifier_is_judged_by_accuracy_and_no_trial_stays_in_memory(tmp_path):
    seen, alive = [], []

    class Note(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            gc.collect()
            alive.append(sum(ref() is not None for ref in seen))
            seen.append(weakref.ref(self.model.optimizer))

    y = (X[:, 0] > 0).astype(int)
    kr.tune(
        lambda: linear([[-1.0, 1.0]]),
        X,
        y,
        preset=kr.Recipe(label_smoothing=0.1),
        epochs=1,
        validation_split=0.25,
        trials=3,
        storage=tmp_path / "search.db",
        callbacks=[Note(), kr.callbacks.EarlyStopping()],
        verbose=False,
    )
    assert [trial.value for trial in trials(tmp_path / "search.db")] == [-1, -1, -1]
    assert alive == [0, 1, 1]  # The one that EarlyStopping has yet to let go of.


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only there do trials take another route")
@pytest.mark.parametrize("size", [8, 128])
def test_a_trial_augments_as_any_other_run_does(size, rng):
    recipe = kr.Recipe.preset("deit").replace(
        stochastic_depth=0, crop=1, resized_crop=0.5, flip=True, trivial_augment=1, noise=0.1
    )
    x, seen = rng.integers(0, 256, (6, size, size, 3), "uint8"), []
    for context in (contextlib.nullcontext, backend.transient):
        with context():
            model = recipe.apply(classifier((size, size, 3), body=[spy := Spy(6)]), seed=0)
            seen += steps_seen(model, spy, x, np.arange(6) % 3, epochs=1)
    assert np.abs(seen[0] - x).mean() > 20
    assert np.abs(seen[0] - seen[1]).mean() < 1


def test_diverging_trials_are_no_result_and_the_weights_come_back():
    model = linear([1.5])
    with pytest.raises(ValueError, match="No trial gave a finite"):
        search(model, y=X * np.nan, trials=1)
    assert model.get_weights()[0] == 1.5


def test_a_split_of_data_that_is_sorted_by_class_is_refused():
    with pytest.raises(ValueError, match="must be shuffled"):
        kr.tune(
            linear([[1, 2, 3]]),
            np.ones((30, 1)),
            np.arange(30) // 10,
            preset="tabular",
            epochs=1,
            validation_split=0.3,
        )


def test_strengths_are_searched_together_within_their_bounds():
    start = kr.Recipe(weight_decay=0.1, dropout=0.5, crop=2, flip=True)
    bounds = space.around(start, None)
    assert bounds == {"weight_decay": (0.01, 1), "dropout": (0.125, 0.9), "crop": (0, 5)}
    bounds = space.around(start, {"weight_decay": None, "noise": (0.1, 1)})
    study, tried = Study(None, start, bounds, 1, 0, {}), []
    for _ in range(30):
        trial, recipe = study.ask()
        tried.append(recipe)
        study.tell(trial, np.log(recipe.weight_decay / 0.3) ** 2 + 20 * (recipe.noise - 0.6) ** 2)
    assert tried[0] == start and len(set(tried)) > 25
    assert all(0.1 <= r.noise <= 1 and r.dropout == 0.5 for r in tried[1:])
    assert (study.best().weight_decay, study.best().noise) == pytest.approx((0.3, 0.6), abs=0.15)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"search": ["weight_deacy"]}, "Did you mean 'weight_decay'"),
        ({"search": "dropout"}, "since the preset has it at 0"),
        ({"search": {"dropout": (0, 1)}}, r"search\['dropout'\]"),
        ({"preset": kr.Recipe()}, "one or more strengths"),
        ({"learning_rte": 1}, "Did you mean 'learning_rate'"),
        ({"validation_data": None}, "Received: neither"),
        ({"validation_split": 0.5}, "Received: both"),
        ({"monitor": "loss"}, "on validation data"),
        ({"monitor": "val_mea", "metrics": ["mae"]}, "val_mae"),
        ({"search": {"label_smoothing": (0, 0.2)}}, "a loss changes with"),
        ({"storage": "sqlite:///search.db"}, "the path of a file"),
        ({"trials": 0}, "trials=0"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        search(**arguments)
