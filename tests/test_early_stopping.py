import signal

import keras
import numpy as np
import pytest
from helpers import JIT, assert_close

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


def make_model(optimizer=None, **options):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(optimizer or keras.optimizers.SGD(0.01), "mse", **options)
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
    with pytest.warns(UserWarning, match="epoch 3: val_loss is nan. Restored"):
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
    assert capsys.readouterr().out.splitlines()[1:] == [str(callback.outcome)]
    assert callback.outcome == (
        *("patience", 1, 2),
        "Stopped at epoch 3: val_loss did not improve in 1 evaluation. "
        "Restored the weights of epoch 2 (val_loss 4).",
    )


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


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mode", "minimum"),
        ("patience", -1),
        ("monitor", 5),
        ("filepath", "best.keras"),
        ("every_n_steps", 0),
        ("max_gap", -1),
        ("validation_data", (X, X)),
        ("train_data", X),
        ("restore_optimizer", 1),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        kr.callbacks.EarlyStopping(**{name: value})


@pytest.fixture(params=["memory", "disk"])
def place(request, tmp_path):
    return {"filepath": tmp_path / "best.weights.h5"} if request.param == "disk" else {}


def passing(optimizer):
    """A weight that goes from 0 to 1 in training, and so past its best on `HALF`."""
    model = make_model(optimizer)
    model.set_weights([np.zeros((1, 1))])
    return model


HALF = (X, X / 2)


@pytest.fixture
def terminal():
    """A job in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class CtrlC(keras.callbacks.Callback):
    def __init__(self, times=1):
        super().__init__()
        self.times = times

    def on_epoch_begin(self, epoch, logs=None):
        for _ in range(self.times * (epoch == 8)):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("use_ema", [False, True])
def test_ctrl_c_restores_the_best_weights_and_then_interrupts(terminal, place, use_ema):
    model = passing(keras.optimizers.SGD(0.1, use_ema=use_ema))
    stop = kr.callbacks.EarlyStopping(patience=99, **place)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, X, epochs=20, validation_data=HALF, callbacks=[stop, CtrlC()], verbose=0)
    assert_close(model.get_weights()[0], 1 - 0.8**3)
    assert stop.outcome[:2] == ("interrupt", 2)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_interrupts_at_once_and_one_after_a_failed_fit_too(terminal):
    model, stop = passing(keras.optimizers.SGD(0.1)), kr.callbacks.EarlyStopping(patience=99)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, X, epochs=20, validation_data=HALF, callbacks=[stop, CtrlC(2)], verbose=0)
    stop.restore()
    assert_close(model.get_weights()[0], 1 - 0.8**3)
    with pytest.raises(ValueError, match="monitor"):
        model.fit(X, X, callbacks=[kr.callbacks.EarlyStopping("los")], verbose=0)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("restore", [False, True])
def test_the_optimizer_is_restored_on_request(place, restore):
    model = passing(keras.optimizers.SGD(0.1, momentum=0.5))
    stop = kr.callbacks.EarlyStopping(patience=2, restore_optimizer=restore, **place)
    model.fit(X, X, epochs=9, validation_data=HALF, callbacks=[stop], verbose=0)
    # The velocity is 0.2, 0.26, 0.238, 0.1794, and the weight 0.2, 0.46, 0.698.
    assert_close(model.get_weights()[0], 0.46)
    assert model.optimizer.iterations.numpy() == (2 if restore else 4)
    assert_close(model.optimizer.variables[-1].numpy(), 0.26 if restore else 0.1794)


@pytest.mark.parametrize("how", ["not swapped", "swap first", "swap last", "by steps"])
def test_under_weight_averaging_it_restores_what_was_evaluated(place, how):
    model = passing(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.6))
    own = {"every_n_steps": 1, "validation_data": HALF} if how == "by steps" else {}
    callbacks = [stop := kr.callbacks.EarlyStopping(patience=2, **own, **place)]
    if how != "not swapped":
        callbacks.insert(how != "swap first", keras.callbacks.SwapEMAWeights(how == "swap first"))
    logs = model.fit(X, X, epochs=20, validation_data=HALF, callbacks=callbacks, verbose=0).history
    assert stop.best_epoch == (2 if how == "not swapped" else 4) == np.argmin(logs["val_loss"])
    assert_close((model.get_weights()[0] - 0.5) ** 2, min(logs["val_loss"]), 1e-6)


@pytest.mark.parametrize("steps_per_execution", [1, 2][: 1 + JIT])
def test_it_evaluates_every_n_steps_and_leaves_the_epochs_logs_alone(steps_per_execution):
    model = passing(keras.optimizers.SGD(0.05))
    model.compile(model.optimizer, "mse", steps_per_execution=steps_per_execution)
    stop = kr.callbacks.EarlyStopping(patience=2, every_n_steps=2, validation_data=HALF)
    logs = model.fit(X, X, batch_size=1, epochs=9, callbacks=[stop], verbose=0).history
    assert stop.outcome[:3] == ("patience", 1, 6) and model.optimizer.iterations.numpy() == 10
    assert_close(model.get_weights()[0], 1 - 0.9**6)
    assert_close(np.array(logs["loss"][:2]), (0.81 ** np.arange(8)).reshape(2, 4).mean(1))


def test_the_steps_after_the_last_evaluation_count_too():
    model = passing(keras.optimizers.SGD(0.05))
    stop = kr.callbacks.EarlyStopping(every_n_steps=3, validation_data=HALF)
    model.fit(X, X, batch_size=1, callbacks=[stop], verbose=0)
    assert stop.outcome[:3] == ("ended", 0, 4)


def test_it_stops_on_the_gap():
    # At weight w, validation − training is (w − 0.5)² − (w − 1)² = w − 0.75.
    options = {"epochs": 20, "validation_data": HALF, "verbose": 0}
    model = kr.regularize(passing(keras.optimizers.SGD(0.1)), mix=kr.layers.MixUp())
    with pytest.raises(ValueError, match="`max_gap` needs `train_data`"):
        model.fit(X, X, callbacks=[kr.callbacks.EarlyStopping(max_gap=0.1)], **options)
    stop = kr.callbacks.EarlyStopping(patience=99, max_gap=0.1, train_data=(X, X))
    model.fit(X, X, callbacks=[stop], **options)
    assert (stop.outcome.reason, stop.stopped_epoch + 1, stop.best_epoch) == ("gap", 9, 2)
    assert f"worse than training by {0.25 - 0.8**9:.4g}" in str(stop.outcome)
    stop = kr.callbacks.EarlyStopping(patience=99, max_gap=0.05)
    logs = passing(keras.optimizers.SGD(0.1)).fit(X, X, callbacks=[stop], **options).history
    wide = np.subtract(logs["val_loss"], logs["loss"]) > 0.05
    assert wide.tolist() == [False] * stop.stopped_epoch + [True]
