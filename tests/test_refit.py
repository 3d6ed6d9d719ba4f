import keras
import numpy as np
import pytest
from helpers import assert_close, linear
from test_resuming import Died, dying_after

import keras_reg as kr

TRAIN = (np.ones((8, 1), "float32"),) * 2
VALIDATION = (np.ones((4, 1), "float32"), np.full((4, 1), 0.5, "float32"))
BOTH = tuple(map(np.concatenate, zip(TRAIN, VALIDATION, strict=True)))


def make_model(start=0.0):
    model = kr.regularize(linear([start]), penalties=kr.regularizers.L1(1e-3))
    model.compile(kr.optimizers.SGD(0.04, momentum=0.3), "mse")
    return model


def stopped(model, callbacks=(), **options):
    stop = kr.callbacks.EarlyStopping(patience=2, **options)
    halve = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=0)
    callbacks = [stop, halve, *callbacks]
    model.fit(*TRAIN, 4, 20, validation_data=VALIDATION, callbacks=callbacks, verbose=0)
    return stop


@pytest.mark.parametrize("place", ["memory", "disk", "resumed"])
def test_it_equals_a_new_model_trained_on_everything_for_the_best_epochs(tmp_path, place):
    options, model = {}, make_model()
    if place == "disk":
        options["filepath"] = tmp_path / "best.weights.h5"
    elif place == "resumed":
        with pytest.raises(Died):
            stopped(model, [keras.callbacks.BackupAndRestore(str(tmp_path)), dying_after(4)])
        options["callbacks"] = [keras.callbacks.BackupAndRestore(str(tmp_path))]
        model = make_model(start=9.0)
    stop = stopped(model, **options)
    best, expected = model.get_weights()[0], make_model()
    assert stop.best_epoch == 2 and model.optimizer.learning_rate.numpy() < 0.03
    history = kr.refit(model, stop, TRAIN, VALIDATION, shuffle=False, verbose=0)
    wanted = expected.fit(*BOTH, 4, 3, shuffle=False, verbose=0).history
    assert_close(np.array(history.history["loss"]), wanted["loss"])
    assert_close(model.get_weights()[0], expected.get_weights()[0])
    stop.restore()
    assert model.get_weights()[0] == best


def test_the_budget_can_be_steps_and_datasets_are_joined():
    model = make_model()
    stop = stopped(model)
    kr.refit(model, stop, BOTH, budget="steps", batch_size=3, verbose=0)
    assert model.optimizer.iterations.numpy() == 6
    weighted = (*VALIDATION, np.full(4, 3.0))
    for train in (TRAIN, kr.data.augmented(TRAIN, [], 4)):
        frozen = keras.callbacks.LearningRateScheduler(lambda epoch: 0.0)
        logs = kr.refit(model, stop, train, weighted, batch_size=4, callbacks=[frozen], verbose=0)
        assert_close(np.array(logs.history["loss"]), [(8 + 4 * 3 * 0.25) / 12] * 3)
        assert model.optimizer.iterations.numpy() == 9


def test_bad_arguments_are_named_and_lose_no_weights():
    model = make_model()
    with pytest.raises(ValueError, match="`stopping` must have found"):
        kr.refit(model, kr.callbacks.EarlyStopping(), TRAIN)
    stop = stopped(model)
    best = model.get_weights()[0]
    bad = {
        "batch_size": 0,
        "epochs": 3,
        "budget": "time",
        "validation": TRAIN[0],
        "callbacks": [stop],
    }
    for name, value in bad.items():
        with pytest.raises(ValueError, match=f"`{name}` must"):
            kr.refit(model, stop, TRAIN, **{"batch_size": 4, name: value})
    with pytest.raises(Died):
        kr.refit(model, stop, TRAIN, batch_size=4, callbacks=[dying_after(1)], verbose=0)
    assert model.get_weights()[0] == best
