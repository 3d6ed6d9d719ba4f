"""Each operation at fixed parameters, against torchvision on photographs."""

import math

import numpy as np
import pytest
import torch
from helpers import array, assert_close, tensor
from torchvision.transforms.v2 import functional as F

from keras_reg.maths.policy import OPERATIONS

UNMEASURED = ("identity", "autocontrast", "equalize")
GEOMETRIC = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")


def affine(image, translate=(0, 0), slope=(0, 0)):
    shear = [math.degrees(math.atan(s)) for s in slope]
    return F.affine(image, 0.0, [int(t) for t in translate], 1.0, shear, center=[0, 0])


# torchvision's RandAugment at a signed magnitude m in [-1, 1].
REFERENCE = {
    "identity": lambda x, m: x,
    "shear_x": lambda x, m: affine(x, slope=(0.3 * m, 0)),
    "shear_y": lambda x, m: affine(x, slope=(0, 0.3 * m)),
    "translate_x": lambda x, m: affine(x, (150 / 331 * x.shape[-1] * m, 0)),
    "translate_y": lambda x, m: affine(x, (0, 150 / 331 * x.shape[-2] * m)),
    "rotate": lambda x, m: F.rotate(x, 30 * m),
    "brightness": lambda x, m: F.adjust_brightness(x, 1 + 0.9 * m),
    "color": lambda x, m: F.adjust_saturation(x, 1 + 0.9 * m),
    "contrast": lambda x, m: F.adjust_contrast(x, 1 + 0.9 * m),
    "sharpness": lambda x, m: F.adjust_sharpness(x, 1 + 0.9 * m),
    "posterize": lambda x, m: F.posterize(x, 8 - round(4 * abs(m))),
    "solarize": lambda x, m: F.solarize(x, 255 * (1 - abs(m))),
    "autocontrast": lambda x, m: F.autocontrast(x),
    "equalize": lambda x, m: F.equalize(x),
}


def run(name, images, level):
    sign = np.full((len(images), 1, 1, 1), math.copysign(1, level), "float32")
    return array(OPERATIONS[name](tensor(images), abs(level), tensor(sign)))


def test_the_table_is_torchvisions():
    assert OPERATIONS.keys() == REFERENCE.keys()


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("channels", [1, 3])
def test_operation_matches_torchvision(name, channels, photos):
    images = photos[..., :channels]
    for level in (0.3, -0.3, 0.77, -0.97):
        expected = REFERENCE[name](torch.from_numpy(images).permute(0, 3, 1, 2), level)
        error = np.abs(run(name, images, level) - expected.permute(0, 2, 3, 1).numpy().astype(int))
        if name in GEOMETRIC:
            # Exact, but where a point falls on the edge between two pixels.
            assert (error > 0).mean() <= 0.001
        elif name in ("identity", "posterize", "solarize", "equalize"):
            assert error.max() == 0
        else:
            # We round once, to the nearest level; torchvision rounds down, twice with grey.
            assert error.max() <= (2 if name in ("color", "contrast") else 1)


@pytest.mark.parametrize("name", ["brightness", "color", "contrast", "sharpness", "autocontrast"])
def test_float_operation_matches_torchvision_without_rounding(name, photos, rng):
    images = (photos * 0.99 + rng.random(photos.shape)).astype("float32")
    for level in (0.3, -0.9):
        expected = REFERENCE[name](torch.from_numpy(images / 255).permute(0, 3, 1, 2), level)
        assert_close(run(name, images, level) / 255, expected.permute(0, 2, 3, 1).numpy())


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name not in UNMEASURED])
def test_magnitude_0_is_the_identity_and_more_is_never_weaker(name, photos, rng):
    photos = photos.copy()
    photos[:, 0, 0] = 255
    for images in (photos, (rng.random(photos.shape) * 255).astype("float32")):
        np.testing.assert_array_equal(run(name, images, 0.0), images)
    for sign in (1, -1):
        outputs = [run(name, photos, sign * m) for m in np.linspace(0, 1, 6).tolist()]
        change = [np.abs(out.astype(int) - photos).mean() for out in outputs]
        assert change == sorted(change) and change[-1] > 0


@pytest.mark.parametrize("name", OPERATIONS)
def test_constant_and_tiny_images_stay_finite(name):
    for shape in ((2, 5, 4, 3), (2, 1, 2, 1)):
        out = run(name, np.full(shape, 100, "float32"), 0.5)
        assert out.shape == shape and np.isfinite(out).all()
        if name in UNMEASURED:
            assert (out == 100).all()
