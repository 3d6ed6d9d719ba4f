"""Each operation at fixed parameters, against torchvision, timm and Keras on photographs."""

import math

import keras
import numpy as np
import PIL.Image
import pytest
import torch
from helpers import array, assert_close, tensor
from timm.data import auto_augment
from torchvision.transforms.v2 import functional as F

import keras_reg as kr
from keras_reg import backend
from keras_reg.maths import geometry, operations
from keras_reg.maths.geometry import Box, Sampling
from keras_reg.maths.operations import OPERATIONS

MEASURED = [name for name, operation in OPERATIONS.items() if operation.limit]
WARPS = list(filter(operations.moves, OPERATIONS))
EXACT = ("identity", "posterize", "solarize", "equalize", "invert", "solarize_add")


def affine(image, translate=(0, 0), slope=(0, 0), **options):
    shear = [math.degrees(math.atan(s)) for s in slope]
    return F.affine(image, 0.0, [int(t) for t in translate], 1.0, shear, center=[0, 0], **options)


def solarize_add(x, m):
    pictures = [auto_augment.solarize_add(F.to_pil_image(v), int(110 * abs(m))) for v in x]
    return torch.stack(list(map(F.pil_to_tensor, pictures)))


# The operations as torchvision's RandAugment applies them, at a signed magnitude m in [-1, 1].
REFERENCE = {
    "identity": lambda x, m: x,
    "shear_x": lambda x, m, **k: affine(x, slope=(0.3 * m, 0), **k),
    "shear_y": lambda x, m, **k: affine(x, slope=(0, 0.3 * m), **k),
    "translate_x": lambda x, m, **k: affine(x, (150 / 331 * x.shape[-1] * m, 0), **k),
    "translate_y": lambda x, m, **k: affine(x, (0, 150 / 331 * x.shape[-2] * m), **k),
    "shift_x": lambda x, m, **k: affine(x, (32 * m, 0), **k),
    "shift_y": lambda x, m, **k: affine(x, (0, 32 * m), **k),
    "rotate": lambda x, m, **k: F.rotate(x, 30 * m, **k),
    "brightness": lambda x, m: F.adjust_brightness(x, 1 + 0.9 * m),
    "color": lambda x, m: F.adjust_saturation(x, 1 + 0.9 * m),
    "contrast": lambda x, m: F.adjust_contrast(x, 1 + 0.9 * m),
    "sharpness": lambda x, m: F.adjust_sharpness(x, 1 + 0.9 * m),
    "hue": lambda x, m: F.adjust_hue(x, 0.5 * m),
    "posterize": lambda x, m: F.posterize(x, 8 - round(4 * abs(m))),
    "solarize": lambda x, m: F.solarize(x, 255 * (1 - abs(m))),
    "solarize_add": solarize_add,
    "autocontrast": lambda x, m: F.autocontrast(x),
    "equalize": lambda x, m: F.equalize(x),
    "invert": lambda x, m: F.invert(x),
}


@backend.compiled
def apply(images, amount, *, name, how):
    return operations.apply(name, images, amount, how)


def run_amount(name, images, amount, *how):
    amounts = tensor(np.full((len(images), 1, 1, 1), amount, "float32"))
    return array(apply(tensor(images), amounts, name=name, how=Sampling(*how)))


def run(name, images, level, *how):
    operation = OPERATIONS[name]
    return run_amount(
        name, images, operation.limit * (level if operation.signed else abs(level)), *how
    )


def by_torchvision(function, images, *args, **kwargs):
    out = function(torch.from_numpy(images).permute(0, 3, 1, 2), *args, **kwargs)
    return out.permute(0, 2, 3, 1).numpy().astype(float)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("channels", [1, 3])
def test_operation_matches_torchvision(name, channels, photos):
    images = photos[..., :channels]
    for level in (0.3, -0.3, 0.77, -0.97):
        error = np.abs(run(name, images, level) - by_torchvision(REFERENCE[name], images, level))
        if name in WARPS:
            # Exact, but where a point falls on the edge between two pixels.
            assert (error > 0).mean() <= 0.001
        else:
            # We round once, to the nearest level; torchvision rounds down, twice with grey.
            assert error.max() <= (
                0 if name in EXACT else 2 if name in ("color", "contrast") else 1
            )


@pytest.mark.parametrize("name", ["shear_x", "shear_y", "translate_x", "rotate"])
def test_bilinear_warps_and_fill_values_match_torchvision(name, photos):
    fill, smooth = (10.0, 128.0, 250.0), {"interpolation": F.InterpolationMode.BILINEAR}
    expected = by_torchvision(REFERENCE[name], photos, 0.77, **smooth)
    assert np.abs(run(name, photos, 0.77, "bilinear") - expected).max() <= 1
    expected = by_torchvision(REFERENCE[name], photos, 0.77, fill=list(fill))
    assert (run(name, photos, 0.77, "nearest", "constant", fill) != expected).mean() <= 0.001
    # torchvision darkens the edge where it fills, so shift the picture to fill with 0.
    expected = by_torchvision(REFERENCE[name], photos - np.float32(fill), 0.77, **smooth) + fill
    assert np.abs(run(name, photos, 0.77, "bilinear", "constant", fill) - expected).max() <= 0.51


@pytest.mark.parametrize(
    "name", ["brightness", "color", "contrast", "sharpness", "autocontrast", "hue"]
)
def test_float_operation_matches_torchvision_without_rounding(name, photos, rng):
    images = (photos * 0.99 + rng.random(photos.shape)).astype("float32")
    for level in (0.3, -0.9):
        expected = by_torchvision(REFERENCE[name], images / 255, level)
        assert_close(run(name, images, level) / 255, expected)


@pytest.mark.parametrize("name", MEASURED)
def test_magnitude_0_is_the_identity_and_more_is_never_weaker(name, photos, rng):
    photos = photos.copy()
    photos[:, 0, 0] = 255
    for images in (photos, (rng.random(photos.shape) * 255).astype("float32")):
        np.testing.assert_array_equal(run(name, images, 0.0), images)
    for sign in (1, -1):
        outputs = [run(name, photos, sign * m) for m in np.linspace(0, 1, 6).tolist()]
        change = [np.abs(out.astype(int) - photos).mean() for out in outputs]
        if name == "hue":
            change = change[:4]  # Channels differ most well before the opposite hue.
        assert change == sorted(change) and change[-1] > 0


@pytest.mark.parametrize("name", OPERATIONS)
def test_constant_and_tiny_images_stay_finite(name):
    for images in (np.full((4, 45, 60, 3), 100, "float32"), np.full((2, 1, 2, 1), 100, "float32")):
        out = run(name, images, 0.5)
        assert out.shape == images.shape and np.isfinite(out).all()
        if name in ("identity", "autocontrast", "equalize", "hue"):
            assert (out == 100).all()


def test_bilinear_sampling_of_one_row_fills_around_it():
    out = run_amount("shear_y", np.full((1, 1, 4, 1), 80, "float32"), 0.25, "bilinear")
    assert_close(out[0, 0, :, 0], 80 * (1 - 0.25 * np.array([0.5, 1.5, 2.5, 3.5])), 1e-4)


@pytest.mark.parametrize("fill_mode", ["reflect", "constant", "wrap", "nearest"])
@pytest.mark.parametrize("interpolation", ["bilinear", "nearest"])
def test_rotation_matches_scipy(fill_mode, interpolation, photos):
    from scipy import ndimage

    mode = {"constant": "grid-constant", "wrap": "grid-wrap"}.get(fill_mode, fill_mode)
    order = int(interpolation == "bilinear")
    expected = ndimage.rotate(photos / 1, 0.13 * 360, (1, 2), False, None, order, mode, 9)
    out = kr.layers.RandomRotation((0.13, 0.13), fill_mode, interpolation, fill_value=9)(photos)
    assert (np.abs(array(out) - expected) > 0.51).mean() <= 0.001


def test_rotation_reads_its_arguments_as_keras_does(photos):
    expected = array(keras.layers.RandomRotation((0.13, 0.13))(photos.astype("float32")))
    assert np.abs(array(kr.layers.RandomRotation((0.13, 0.13))(photos)) - expected).max() <= 0.6


@pytest.mark.parametrize("size", [(45, 60), (11, 70)])
def test_resizing_a_box_matches_pil(size, photos):
    boxes = np.array([(0, 0, 45, 60), (3, 7, 20, 51), (44, 2, 1, 5), (9, 30, 33, 30)], "float32")
    box = Box(*tensor(boxes.T[..., None, None, None]))
    smooth = array(backend.compiled(geometry.resize)(tensor(photos), box, size=size))
    window = backend.compiled(geometry.window)
    nearest = array(window(tensor(photos), box, frame=(45, 60), size=size, fill=(0,)))
    for i, (top, left, height, width) in enumerate(boxes.astype(int).tolist()):
        part = PIL.Image.fromarray(photos[i]).crop((left, top, left + width, top + height))
        assert np.abs(smooth[i] - np.array(part.resize(size[::-1], 2), int)).max() <= 1
        # Ties between two pixels fill whole rows and columns.
        assert (nearest[i] != np.array(part.resize(size[::-1], 0))).mean() <= 0.1


def test_colour_jitter_matches_torchvision(photos):
    def jitter(x):
        x = F.adjust_contrast(F.adjust_brightness(x, 1.2), 0.7)
        return F.adjust_hue(F.adjust_saturation(x, 1.5), -0.1)

    layer = kr.layers.ColorJitter((1.2, 1.2), (0.7, 0.7), (1.5, 1.5), (-0.1, -0.1))
    expected = by_torchvision(jitter, photos / np.float32(255)) * 255
    assert np.abs(array(layer(photos)) - expected).max() <= 0.51
