import numpy as np
import pytest
from helpers import array

import keras_reg as kr

L = kr.layers
pyplot = pytest.importorskip("matplotlib.pyplot")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("labels", [[7, 2], np.eye(8)[[7, 2]]], ids=["ids", "one-hot"])
def test_each_title_gives_the_shares_of_its_picture(labels):
    images = np.repeat(np.uint8([0, 255]), 400).reshape(2, 20, 20)
    names = [*"ab", r"$\white", *"cdef", "$black$"]
    figure = kr.diagnostics.preview(L.CutMix(), images, labels, count=8, class_names=names, seed=1)
    figure.canvas.draw()
    shown = [axes for axes in figure.axes if axes.images]
    assert len(shown) == 8 and any("\n" in axes.get_title() for axes in shown)
    for axes in shown:
        shares = dict(line.split(": ") for line in axes.get_title().split("\n"))
        assert float(shares.get(names[2], 0)) == pytest.approx(
            axes.images[0].get_array().mean(), abs=0.01
        )


@pytest.mark.parametrize("mix", [[], [L.MixUp(prob=0)]], ids=["ids", "rows"])
def test_a_mask_tints_its_picture_except_where_it_is_filled(mix):
    images = np.full((2, 3, 12, 16), 0.5, "float32")
    images[:, 1] = 0
    steps = [L.RandomCrop(padding=3, data_format="channels_first", fill_value=-1)]
    mix = [L.MixUp(prob=0, data_format="channels_first") for _ in mix]
    masks = np.ones((2, 12, 16), "uint8")
    figure = kr.diagnostics.preview(steps + mix, images, masks, count=2, ignore_class=9, seed=0)
    for axes in figure.axes:
        picture, tint = (array(np.asarray(image.get_array())) for image in axes.images)
        np.testing.assert_array_equal(tint[..., 3] > 0, picture[..., 0] > 0)


def test_bad_input_is_named():
    flip, images = L.RandomFlip("vertical"), np.zeros((2, 4, 4, 3), "uint8")
    with pytest.raises(ValueError, match="`x` must be a batch of images"):
        kr.diagnostics.preview(flip, images[:, 0, 0])
    with pytest.raises(ValueError, match="`count`"):
        kr.diagnostics.preview(flip, images, count=1000)
    with pytest.raises(ValueError, match="`class_names`"):
        kr.diagnostics.preview(flip, images, [0, 5], class_names=["one"])
