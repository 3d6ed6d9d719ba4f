"""What docs/keras-cv.md offers in place of keras-cv, against the results of produce.py."""

import keras
import numpy as np
import pytest
from cases import FIXED, coded_images, photographs
from helpers import ROOT, array, assert_close
from scipy import stats
from test_compat import check_model

import keras_reg as kr

L, stock = kr.layers, keras.layers
FOLDER = ROOT / "build" / "keras-cv"
BYTES = {"value_range": (0, 255)}


@pytest.fixture(scope="module")
def theirs():
    return np.load(FOLDER / "outputs.npz")


@pytest.mark.parametrize("name", ["flat.keras", "flat.h5", "nested.keras"])
def test_saved_models(name, tmp_path):
    check_model(FOLDER / name, tmp_path)


def test_other_layers_are_named():
    with pytest.raises(ValueError, match="Received: keras_cv>Grayscale"):
        kr.compat.load_keras_cv_model(FOLDER / "unknown.keras")


def one(name, amount=None):
    return L.RandAugment(num_ops=1, magnitude=1, operations={name: amount}, **BYTES)


def same(label):
    name, options = FIXED[label]
    return getattr(L if label.startswith("rotate") else stock, name)(**options)


#: Label -> replacements, one of which must match each image, and the levels it may be off by.
REPLACEMENTS = {
    "autocontrast": (lambda: [one("autocontrast")], 0.01),
    "equalize": (lambda: [one("equalize")], 0),
    "posterize": (lambda: [one("posterize", 8 - 3)], 0),
    "solarize": (lambda: [one("solarize", 1 - 102 / 255)], 0),
    "color": (lambda: [L.ColorJitter(saturation=(0.6, 0.6), **BYTES)], 0.01),
    "grey": (lambda: [L.ColorJitter(saturation=(0, 0), **BYTES)], 0.01),
    "hue": (lambda: [L.ColorJitter(hue=(h, h), **BYTES) for h in (0.2, -0.2)], 0.01),
    "sharpness": (lambda: [one("sharpness", 0.4)] * 12, 0.01),
    "flip": (lambda: [L.RandomFlip("horizontal")] * 12, 0),
    "shear": (lambda: [same("shear")] * 12, 0.1),
}


@pytest.mark.parametrize("label", FIXED)
def test_fixed_operations(label, theirs):
    make, tolerance = REPLACEMENTS.get(label, (lambda: [same(label)], 0.1))
    outputs = np.array([array(layer(photographs())) for layer in make()])
    wrong = (np.abs(outputs - theirs[label]) > tolerance).mean((2, 3, 4))
    assert wrong.min(0).max() <= 0.002


def assert_same_shares(ours, expected):
    """Each value is as frequent in one sample as in the other."""
    samples = [array(v).reshape(len(v), -1).sum(1).round(3) for v in (ours, expected)]
    values = np.unique(samples[1])
    assert set(samples[0]) == set(values)
    assert stats.chi2_contingency([(s[:, None] == values).sum(0) for s in samples]).pvalue > 1e-3


def test_depth(theirs):
    ones = np.ones((2000, 1), "float32")
    assert_close(L.StochasticDepth(0.3)([ones[:1], ones[:1]]), theirs["StochasticDepth"])
    assert_same_shares(L.DropPath(0.3)(ones, training=True), theirs["DropPath"])


def test_drop_block(theirs):
    ours = array(L.DropBlock(0.1, 3)(np.ones((50, 32, 32, 4), "float32"), training=True))
    # keras-cv's blocks overlap without making up for it, so it drops a little less than `rate`.
    assert (ours == 0).mean() == pytest.approx((theirs["DropBlock2D"] == 0).mean(), abs=0.01)
    assert ours.mean() == pytest.approx(theirs["DropBlock2D"].mean(), abs=0.01)


def test_chances(theirs):
    white, invert = np.full((1000, 1, 1, 3), 255, "float32"), one("invert")
    assert_same_shares(L.RandomApply(invert, prob=0.3)(white), theirs["RandomApply"])
    choice = L.RandomChoice([invert, stock.Rescaling(0.5)])
    assert_same_shares(choice(white), theirs["RandomChoice"])
    flipped = array(L.RandomFlip("horizontal")(np.tile(photographs()[:1, :2, :2], (1000, 1, 1, 1))))
    assert_same_shares(flipped[:, :, 0], theirs["RandomFlip"][:, :, 0])


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_mixing_a_dict(name, theirs):
    ours = array(getattr(L, name)(alpha=0.7)(coded_images()))
    assert {key: value.shape for key, value in ours.items()} == {
        key: theirs[f"{name}/{key}"].shape for key in ("images", "labels")
    }
    assert_close(ours["labels"][:, 1], ours["images"].mean((1, 2, 3)), 1e-4)
    own = coded_images()["labels"][:, 1]
    moved = [
        np.abs(images.mean((1, 2, 3)) - own)
        for images in (ours["images"], theirs[f"{name}/images"])
    ]
    assert stats.ks_2samp(*(m[m > 0.01] for m in moved)).statistic < 0.08
