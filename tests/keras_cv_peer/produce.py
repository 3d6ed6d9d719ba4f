"""Runs keras-cv 0.9, in its own environment, and writes its results for compare.py.

python tests/keras_cv_peer/produce.py FOLDER
"""

import sys
from pathlib import Path

import keras
import keras_cv
import numpy as np
from cases import FIXED, coded_images, photographs

CV, layers = keras_cv.layers, keras.layers


def functional():
    inputs = keras.Input((8, 8, 3))
    x = layers.Conv2D(4, 3, padding="same")(inputs)
    for rate in (0.1, 0.4):
        branch = layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(x))
        branch = CV.DropPath(rate, seed=1)(CV.DropBlock2D(rate, (2, 3))(branch))
        x = CV.StochasticDepth(rate)([x, branch])
    return keras.Model(inputs, layers.Dense(2)(layers.GlobalAveragePooling2D()(x)))


def nested():
    tail = [layers.Dense(5), CV.DropPath(), layers.Dense(2)]
    model = keras.Sequential([keras.Input((8, 8, 3)), CV.DropBlock2D(0.2, 3), functional(), *tail])
    model.compile("adam", "mse")
    return model


def save_models(folder):
    x = np.random.default_rng(0).random((4, 8, 8, 3), "float32")
    for name, make in (
        ("flat.keras", functional),
        ("flat.h5", functional),
        ("nested.keras", nested),
    ):
        model = make()
        model.set_weights([w + np.random.uniform(0, 0.1, w.shape) for w in model.get_weights()])
        model.save(folder / name)
        np.savez(folder / f"{name}.npz", x=x, y=model.predict(x, verbose=0))
    keras.Sequential([keras.Input((8, 8, 3)), CV.Grayscale()]).save(folder / "unknown.keras")


def random_results():
    ones, coded = np.ones((2000, 1), "float32"), coded_images()
    shares = [CV.StochasticDepth(0.3)([ones[0], ones[0]], training=False)]
    found = {
        "StochasticDepth": shares,
        "DropPath": CV.DropPath(0.3)(ones, training=True),
        "DropBlock2D": CV.DropBlock2D(0.1, 3)(np.ones((50, 32, 32, 4), "float32"), training=True),
    }
    invert, darken = CV.Solarization((0, 255)), CV.Rescaling(0.5)
    white = np.full((1000, 1, 1, 3), 255, "float32")
    found["RandomApply"] = CV.RandomApply(invert, rate=0.3)(white)
    found["RandomChoice"] = CV.RandomChoice([invert, darken])(white)
    found["RandomFlip"] = CV.RandomFlip("horizontal")(
        np.tile(photographs()[:1, :2, :2], (1000, 1, 1, 1))
    )
    for name in ("MixUp", "CutMix"):
        out = getattr(CV, name)(alpha=0.7)(
            keras.tree.map_structure(keras.ops.convert_to_tensor, coded)
        )
        found |= {f"{name}/{key}": value for key, value in out.items()}
    return found


def main():
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(0)
    save_models(folder)
    fixed = {
        label: getattr(CV, name)(**options)(photographs())
        for label, (name, options) in FIXED.items()
    }
    np.savez(folder / "outputs.npz", **fixed, **random_results())


if __name__ == "__main__":
    main()
