"""The whole recipe under `jit_compile=True`, which on PyTorch is `torch.compile`."""

import keras
import numpy as np
from helpers import assert_close, classifier

import keras_reg as kr

L, R = kr.layers, kr.regularizers


def train(jit_compile, x, y):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((8, 8, 3))
    dense, ramp = keras.layers.Dense(3), keras.optimizers.schedules.PolynomialDecay(0.0, 8, 1.0)
    h = L.StochasticBlock(dense, 0.5)(L.GaussianNoise(1.0)(inputs))
    h = L.StochasticDepth(0.5)([h, L.DropPath(0.5)(h)])
    h = keras.layers.Dense(3, name="whole")(h)
    h = keras.layers.Add(name="sum")([h, keras.layers.Dense(3)(h)])
    model = kr.regularize(
        keras.Model(inputs, classifier()(h)),
        augment=[L.RandomCrop(padding=1), L.RandomFlip("vertical"), L.RandAugment(num_ops=1)],
        mix=L.MixUpCutMix(),
        stochastic_depth={("sum", "whole"): 0.5},
        label_noise=0.2,
        penalties={dense: [R.L1(ramp), R.ActivityL1(1e-3), kr.constraints.L2Ball(1.0)]},
    )
    loss = kr.losses.SmoothedCrossentropy(from_logits=True)
    model.compile(kr.optimizers.AdamW(), loss, metrics=["accuracy"], jit_compile=jit_compile)
    assert model.jit_compile == jit_compile
    return model.fit(x, y, batch_size=16, epochs=4, shuffle=False, verbose=0).history["loss"]


def test_compiled_training_equals_uncompiled_training(rng):
    x, y = rng.integers(0, 256, (19, 8, 8, 3), dtype="uint8"), rng.integers(0, 3, 19)
    losses = train(True, x, y)
    assert np.abs(np.diff(losses)).min() > 0.01
    assert_close(np.array(losses), train(False, x, y), 2e-3)
