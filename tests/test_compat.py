"""Models that keras-cv 0.9 saved. tests/keras_cv_peer/produce.py wrote the one in tests/data."""

import zipfile

import numpy as np
import pytest
from helpers import ROOT, array, assert_close, reloaded

import keras_reg as kr

SAVED = ROOT / "tests" / "data" / "nested.keras"


def check_model(path, folder):
    data, model = np.load(f"{path}.npz"), kr.compat.load_keras_cv_model(path)
    for same in (model, reloaded(model, folder), kr.strip(model)):
        predictions = same.predict(data["x"], verbose=0)
        assert predictions.shape == data["y"].shape
        assert_close(predictions, data["y"], 1e-4)
    assert np.ptp([array(model(data["x"], training=True)) for _ in range(3)], axis=0).max() > 0.01
    return model, data


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_keras_cv_model_predicts_the_same_and_trains_on(tmp_path):
    model, data = check_model(SAVED, tmp_path)
    assert np.isfinite(model.train_on_batch(data["x"], data["y"]))


def test_other_classes_are_named_and_take_a_stand_in(tmp_path):
    path = tmp_path / "other.keras"
    with zipfile.ZipFile(SAVED) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            renamed = content.replace(b"keras_cv>DropPath", b"keras_cv>GridMask")
            target.writestr(name, renamed if name == "config.json" else content)
    with pytest.raises(ValueError, match=r"custom_objects.*Received: keras_cv>GridMask"):
        kr.compat.load_keras_cv_model(path)
    model = kr.compat.load_keras_cv_model(path, {"keras_cv>GridMask": kr.layers.DropPath})
    assert isinstance(model.layers[-2], kr.layers.DropPath)
