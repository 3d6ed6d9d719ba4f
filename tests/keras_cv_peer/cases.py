"""The inputs and the keras-cv layers that both environments agree on."""

import numpy as np
from sklearn.datasets import load_sample_images

BYTES = {"value_range": (0, 255)}
#: Label -> a keras-cv layer, with arguments that leave nothing to chance but a sign.
FIXED = {
    **{
        f"rotate/{mode}/{how}": (
            "RandomRotation",
            {"factor": (0.13, 0.13), "fill_mode": mode, "interpolation": how, "fill_value": 9.0},
        )
        # TensorFlow's "wrap" skips a pixel at the seam, so ours is tested against SciPy instead.
        for mode in ("reflect", "constant", "nearest")
        for how in ("bilinear", "nearest")
    },
    "flip": ("RandomFlip", {"mode": "horizontal", "rate": 1.0}),
    "autocontrast": ("AutoContrast", BYTES),
    "equalize": ("Equalization", BYTES),
    "posterize": ("Posterization", {"bits": 3, **BYTES}),
    "solarize": ("Solarization", {"threshold_factor": (102, 102), **BYTES}),
    "color": ("RandomColorDegeneration", {"factor": (0.4, 0.4)}),
    "grey": ("Grayscale", {"output_channels": 3}),
    "sharpness": ("RandomSharpness", {"factor": (0.4, 0.4), **BYTES}),
    "hue": ("RandomHue", {"factor": (0.4, 0.4), **BYTES}),
    "brightness": ("RandomBrightness", {"factor": (0.2, 0.2)}),
    "shear": ("RandomShear", {"x_factor": (0.2, 0.2)}),
    "translate": ("RandomTranslation", {"height_factor": (0.1, 0.1), "width_factor": (0.2, 0.2)}),
    "zoom": ("RandomZoom", {"height_factor": (0.2, 0.2), "width_factor": (0.3, 0.3)}),
    "resize": ("Resizing", {"height": 20, "width": 30}),
}


def photographs():
    return np.stack(load_sample_images().images)[:, 100:325:5, 200:500:5].astype("float32")


def coded_images():
    """Black and white images, with their colour as the label."""
    ids = np.random.default_rng(0).integers(0, 2, 4000)
    images = np.broadcast_to(ids[:, None, None, None], (4000, 32, 32, 1)).astype("float32")
    return {"images": images, "labels": np.eye(2, dtype="float32")[ids]}
