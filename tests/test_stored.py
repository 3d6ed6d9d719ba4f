"""What each release stored still opens, and does what it did then."""

import json
import shutil

import keras
import numpy as np
import pytest
import stored
from helpers import assert_close

import keras_reg as kr

RELEASES = {
    path.parent.name: json.loads(path.read_text()) for path in stored.FOLDER.glob("*/expected.json")
}
each_release = pytest.mark.parametrize("release", sorted(RELEASES))


def test_the_first_release_is_kept():
    assert "0.1.0" in RELEASES


@pytest.mark.parametrize(
    ("release", "name"), [(r, name) for r in sorted(RELEASES) for name in RELEASES[r]["models"]]
)
def test_a_model_predicts_and_trains_on(release, name):
    actual = stored.behaviour(keras.saving.load_model(stored.FOLDER / release / name))
    for key, expected in RELEASES[release]["models"][name].items():
        assert_close(np.array(actual[key]), expected, 1e-3)


@each_release
def test_recipes_keep_their_strengths(release):
    for name, strengths in RELEASES[release]["recipes"].items():
        text = (stored.FOLDER / release / name).read_text()
        assert kr.Recipe.from_json(text) == kr.Recipe(**strengths)


@each_release
def test_a_stopped_run_goes_on_to_its_best_weights(release, tmp_path):
    shutil.copytree(stored.FOLDER / release, tmp_path, dirs_exist_ok=True)
    history = stored.resumable(tmp_path)
    assert history.epoch == [2, 3]
    # After one step from zero, kernel and bias are each 2 · 0.1.
    assert_close(np.concatenate([w.ravel() for w in history.model.get_weights()]), [0.2, 0.2])


@each_release
def test_a_search_keeps_its_result_and_goes_on(release, tmp_path, capsys):
    pytest.importorskip("optuna")
    shutil.copy(stored.FOLDER / release / "search.db", tmp_path)
    assert stored.searched(tmp_path, 3) == kr.Recipe(**RELEASES[release]["search"])
    stored.searched(tmp_path, 4)
    assert capsys.readouterr().out.count("Trial") == 1
