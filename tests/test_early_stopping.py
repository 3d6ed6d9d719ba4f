import keras
import numpy as np
import pytest

import keras_reg as kr

NAN = float("nan")
X = np.ones((4, 1), "float32")


class Script(keras.callbacks.Callback):
    """Logs the given results, and sets the model's one weight to the epoch's number."""

    def __init__(self, name, results):
        super().__init__()
        self.name, self.results = name, results

    def on_epoch_end(self, epoch, logs):
        self.model.set_weights([np.array([[epoch + 1.0]])])
        logs[self.name] = self.results[epoch]


def make_model(**options):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.01), "mse", **options)
    return model


def run(results, callback=None, model=None, **options):
    """The number of epochs that ran, and the epoch whose weights the model ends with."""
    callback, model = callback or kr.callbacks.EarlyStopping(**options), model or make_model()
    callbacks = [Script(callback.monitor, results), callback]
    history = model.fit(X, X, epochs=len(results), callbacks=callbacks, verbose=0)
    return len(history.epoch), model.get_weights()[0].item()


def test_the_best_weights_are_restored_though_patience_never_ran_out():
    assert run([1.0, 0.5, 0.6, 0.7], patience=10) == (4, 2)


def test_nan_stops_at_once_with_the_best_weights():
    with pytest.warns(UserWarning, match="val_loss is nan at epoch 3"):
        assert run([1.0, 0.5, NAN, 0.1], patience=10) == (3, 2)


def test_min_delta_governs_patience_and_the_lowest_loss_is_restored():
    assert run([1.0, 0.95, 0.94, 0.99, 0.1], min_delta=0.1, patience=3) == (4, 3)


def test_nan_is_never_the_best():
    callback = kr.callbacks.EarlyStopping(patience=10)
    with pytest.warns(UserWarning, match="No finite result exists to restore"):
        assert run([NAN, 1.0, 0.5], callback) == (1, 1)
    assert callback.best is None


@pytest.mark.parametrize("seed", range(6))
def test_it_stops_when_keras_does(seed):
    rng = np.random.default_rng(seed)
    results = (rng.random(14) - 0.03 * np.arange(14)).tolist()
    options = {
        "mode": ["min", "max"][seed % 2],
        "patience": int(rng.integers(0, 4)),
        "min_delta": 0.1 * (seed % 3),
        "baseline": [None, 0.3][seed // 3],
        "start_from_epoch": int(rng.integers(0, 3)),
    }
    epochs, restored = run(results, **options)
    assert epochs == run(results, keras.callbacks.EarlyStopping(**options))[0]
    best = {"min": min, "max": max}[options["mode"]](results[options["start_from_epoch"] : epochs])
    assert restored == results.index(best) + 1


@pytest.mark.parametrize(("metric", "best"), [("accuracy", 2), ("mae", 3)])
@pytest.mark.parametrize("mix", [False, True])
def test_the_direction_comes_from_the_metric(metric, best, mix):
    model = make_model(metrics=[metric])
    model = kr.regularize(model, mix=kr.layers.MixUp()) if mix else model
    assert run([0.5, 0.9, 0.1, 0.4], model=model, monitor=f"val_{metric}", patience=9) == (4, best)


def test_restoring_can_be_turned_off_and_each_fit_starts_afresh(capsys):
    assert run([1.0, 2.0, 3.0], restore_best_weights=False) == (2, 2)
    callback = kr.callbacks.EarlyStopping(verbose=1)
    assert run([0.1, 0.2], callback) == (2, 1)
    assert run([5.0, 4.0, 6.0], callback) == (3, 2)
    assert capsys.readouterr().out.endswith("early stopping.\nRestored the weights of epoch 2.\n")


def test_a_mistyped_monitor_fails_after_the_first_evaluation():
    model, callback = make_model(metrics=["accuracy"]), kr.callbacks.EarlyStopping("val_acuracy")
    with pytest.raises(ValueError, match=r"val_accuracy, val_loss.*monitor='val_acuracy'"):
        model.fit(X, X, validation_data=(X, X), epochs=5, callbacks=[callback], verbose=0)
    assert model.optimizer.iterations.numpy() == 1


def test_epochs_without_an_evaluation_are_skipped_but_none_at_all_is_an_error():
    model, callback = make_model(), kr.callbacks.EarlyStopping()
    options = {"epochs": 4, "callbacks": [callback], "verbose": 0}
    history = model.fit(X, X, validation_data=(X, X), validation_freq=2, **options).history
    assert (callback.best, callback.best_epoch) == (history["val_loss"][-1], 3)
    with pytest.raises(ValueError, match="No validation ran"):
        model.fit(X, X, **options)


@pytest.mark.parametrize(("name", "value"), [("mode", "minimum"), ("patience", -1), ("monitor", 5)])
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        kr.callbacks.EarlyStopping(**{name: value})
