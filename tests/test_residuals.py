"""Which sums `stochastic_depth` takes for residual blocks."""

import sys

import keras
import numpy as np
import pytest
from helpers import BACKEND, JIT, array
from keras import layers

import keras_reg as kr


def conv(x, filters=4, size=3, **kwargs):
    return layers.Conv2D(filters, size, padding="same", **kwargs)(x)


def deep(x, filters=4, **kwargs):
    return conv(layers.ReLU()(layers.BatchNormalization()(conv(x, filters, **kwargs))), filters)


def block(*terms):
    return layers.Add(name="block")(list(terms))


def excite(x):
    gate = conv(layers.GlobalAveragePooling2D(keepdims=True)(x), size=1, activation="sigmoid")
    return x * gate


class Table(keras.Layer):
    """A position embedding that starts at zero and reads only its input's shape."""

    def build(self, shape):
        self.w = self.add_weight(shape=shape[1:], initializer="zeros")

    def call(self, x):
        return keras.ops.broadcast_to(self.w, keras.ops.shape(x))


class OwnLinear(Table):
    def call(self, x):
        return x * self.w


class Doubling(keras.Layer):
    def call(self, x):
        return keras.ops.tile(x, (1, 2, 2, 1))


def pyramid(x):
    coarse = conv(deep(x, strides=2))
    return [conv(x, size=1) + layers.UpSampling2D()(coarse), coarse]


def tapped(x):
    inner = conv(x)
    return [block(x, conv(inner)), inner]


RESIDUAL = {
    "identity": lambda x: block(x, deep(x)),
    "branch first": lambda x: block(deep(x), x),
    "one layer": lambda x: block(x, conv(x)),
    "projection": lambda x: block(
        deep(x, 6, strides=2), layers.BatchNormalization()(conv(x, 6, 1, strides=2))
    ),
    "pooled projection": lambda x: block(
        conv(layers.AveragePooling2D(2)(x), 6, 1), deep(x, 6, strides=2)
    ),
    "pre-activation": lambda x: block(conv(h := layers.ReLU()(x), 6, 1), deep(h, 6)),
    "squeeze and excite": lambda x: block(excite(deep(x)), x),
    "post-normalization": lambda x: layers.LayerNormalization()(block(x, deep(x))),
    "two branches": lambda x: block(deep(x), x, conv(x)),
    "under a long skip": lambda x: x + conv(block(h := conv(x), deep(h))),
    "own weights": lambda x: block(x, OwnLinear()(x)),
    "tapped": tapped,
}
NOT_RESIDUAL = {
    "towers": lambda x: deep(x) + deep(x),
    "unequal towers": lambda x: conv(x) + deep(x),
    "activated tower": lambda x: conv(x, size=1, activation="relu") + deep(x),
    "linear towers": lambda x: conv(x, size=1) + conv(x),
    "three towers": lambda x: layers.Add()([layers.BatchNormalization()(x), conv(x), deep(x)]),
    "positions": lambda x: x + Table()(x),
    "u-net": lambda x: x + layers.Conv2DTranspose(4, 2, 2)(deep(x, strides=2)),
    "u-net with its own upsampling": lambda x: x + Doubling()(deep(x, strides=2)),
    "pyramid": pyramid,
    "concatenation": lambda x: layers.Concatenate()([x, deep(x)]),
    "no weights": lambda x: x + layers.ReLU()(x) + 3.0,
    "broadcast": lambda x: x + conv(layers.GlobalAveragePooling2D(keepdims=True)(x)),
}


def model_of(body):
    inputs = keras.Input((4, 4, 4))
    return keras.Model(inputs, body(inputs))


@pytest.mark.parametrize("name", RESIDUAL)
def test_a_residual_block_is_found(name):
    blocks = kr.regularize(model_of(RESIDUAL[name]), stochastic_depth=0.2).blocks
    assert [(each.name, each.rate) for each in blocks] == [("block", 0.2)]


@pytest.mark.parametrize("name", NOT_RESIDUAL)
def test_other_sums_are_left_alone(name):
    with pytest.raises(ValueError, match=r"found no residual block.*name it"):
        kr.regularize(model_of(NOT_RESIDUAL[name]), stochastic_depth=0.2)


def stack(count, name=None):
    x = inputs = keras.Input((2,))
    for i in range(count):
        x = layers.Add(name=f"sum{i}")([layers.Dense(2)(layers.ReLU()(layers.Dense(2)(x))), x])
    return keras.Model(inputs, x, name=name)


def test_rates_rise_through_nested_models_and_can_be_printed():
    model = keras.Sequential(
        [keras.Input((2,)), stack(2, "a"), keras.Sequential([stack(2, "c")], name="b")]
    )
    assert str(kr.regularize(model, stochastic_depth=0.4).blocks).splitlines() == [
        "Block     Rate",
        "a/sum0    0.1000",
        "a/sum1    0.2000",
        "b/c/sum0  0.3000",
        "b/c/sum1  0.4000",
        "Expected depth: 3.00 of 4 blocks",
    ]
    named = kr.regularize(model, stochastic_depth={model.layers[1]: 0.4, "a/sum0": 0.3}).blocks
    assert {b.name: b.rate for b in named} == {"b/c/sum0": 0.2, "b/c/sum1": 0.4, "a/sum0": 0.3}


def test_a_shared_backbone_counts_once_and_a_shared_sum_each_time():
    shared, inputs = stack(2), [keras.Input((2,)), keras.Input((2,))]
    siamese = keras.Model(inputs, shared(inputs[0]) + shared(inputs[1]))
    assert [b.rate for b in kr.regularize(siamese, stochastic_depth=0.2).blocks] == [0.1, 0.2]
    add, x = layers.Add(name="sum"), inputs[0]
    for _ in range(2):
        x = add([x, layers.Dense(2)(x)])
    blocks = kr.regularize(keras.Model(inputs[0], x), stochastic_depth=0.2).blocks
    assert [(b.name, b.rate) for b in blocks] == [("sum#1", 0.1), ("sum#2", 0.2)]


def test_a_named_sum_is_taken_on_trust_if_one_term_is_shallower():
    model = model_of(lambda x: block(deep(x), conv(x)))
    assert len(kr.regularize(model, stochastic_depth={"block": 0.1}).blocks) == 1
    with pytest.raises(ValueError, match="equally deep"):
        kr.regularize(model_of(lambda x: block(deep(x), deep(x))), stochastic_depth={"block": 0.1})


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (1.0, r"`stochastic_depth` must be a number in \[0, 1\)"),
        (True, "`stochastic_depth` must be"),
        ({}, "`stochastic_depth` must be"),
        ({"blok": 0.1}, "'blok', which matches no layer or sum.*block"),
        ({"wide": 0.1}, "shape of its first input"),
    ],
)
def test_bad_arguments_are_refused(argument, message):
    model = model_of(lambda x: conv(block(x, deep(x)), 9, name="wide"))
    with pytest.raises(ValueError, match=message):
        kr.regularize(model, stochastic_depth=argument)


def test_a_thousand_layers_in_a_row_need_no_deeper_recursion():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(5000)  # For Keras, to build it.
    try:
        model = stack(250)
        sys.setrecursionlimit(1000)
        regularized = kr.regularize(model, stochastic_depth=0.5, mix=kr.layers.ManifoldMixUp())
        assert sys.getrecursionlimit() == 1000
    finally:
        sys.setrecursionlimit(limit)
    assert regularized.blocks.expected_depth == pytest.approx(250 - 0.5 * 251 / 2)


# The blocks of each stage that have a shortcut, from the papers' tables.
APPLICATIONS = {
    "ResNet50": 3 + 4 + 6 + 3,
    "ResNet50V2": 3 + 4 + 6 + 3,
    "MobileNetV2": 1 + 2 + 3 + 2 + 2,
    "MobileNetV3Small": 1 + 2 + 1 + 2,
    "MobileNetV3Large": 1 + 2 + 3 + 1 + 2 + 1,
    "EfficientNetB0": 1 + 1 + 2 + 2 + 3,
    "EfficientNetV2B0": 1 + 1 + 2 + 4 + 7,
    "ConvNeXtTiny": 3 + 3 + 9 + 3,
    "Xception": 3 + 8 + 1,
}


def application(name):
    shape = (71, 71, 3) if name == "Xception" else (32, 32, 3)
    return getattr(keras.applications, name)(weights=None, include_top=False, input_shape=shape)


# Detection is the same on every backend, and PyTorch builds these fastest.
quick_on_torch = (lambda test: test) if BACKEND == "torch" else pytest.mark.slow


@quick_on_torch
@pytest.mark.parametrize("name", APPLICATIONS)
def test_an_application_has_the_blocks_of_its_definition(name):
    assert len(kr.regularize(application(name), stochastic_depth=0.2).blocks) == APPLICATIONS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", APPLICATIONS)
def test_an_application_trains_a_step_and_predicts_as_the_plain_model(name, rng):
    backbone = application(name)
    head = [layers.GlobalAveragePooling2D(), layers.Dense(3)]
    model = keras.Sequential([keras.Input(backbone.input_shape[1:]), backbone, *head])
    x, y = rng.uniform(0, 255, (8, *model.input_shape[1:])).astype("float32"), np.arange(8) % 3
    # At their initial values, statistics and layer scales shrink every branch to nothing.
    for layer in backbone.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
        if type(layer).__name__ == "LayerScale":
            layer.gamma.assign(np.full(layer.gamma.shape, 0.5))
    regularized = kr.regularize(model, stochastic_depth=0.2)
    assert len(regularized.blocks) == APPLICATIONS[name]
    loss = kr.losses.SmoothedCrossentropy(from_logits=True)
    regularized.compile(keras.optimizers.SGD(1e-5), loss, jit_compile=JIT)
    before = [w.numpy() for w in model.trainable_weights]
    assert np.isfinite(regularized.train_on_batch(x, y))
    changed = [
        (w.numpy() != old).any() for w, old in zip(model.trainable_weights, before, strict=True)
    ]
    assert np.mean(changed) > 0.6
    model.jit_compile = JIT
    expected = model.predict_on_batch(x)
    assert expected.std(0).min() > 0.01
    np.testing.assert_allclose(array(regularized.predict_on_batch(x)), expected, 1e-4, 1e-4)


@quick_on_torch
@pytest.mark.parametrize("name", ["VGG16", "DenseNet121"])
def test_an_application_without_shortcuts_gets_advice(name):
    with pytest.raises(ValueError, match=r"no residual block.*`dropout=`"):
        kr.regularize(application(name), stochastic_depth=0.1)


def test_parallel_branches_in_a_chain_of_sums_are_each_a_block():
    model = model_of(lambda x: block(layers.Add(name="first")([x, deep(x)]), deep(x)))
    blocks = kr.regularize(model, stochastic_depth=0.2).blocks
    assert [(each.name, each.note) for each in blocks] == [("first", ""), ("block", "")]


def test_a_pattern_names_a_layer_and_not_the_layers_inside_it():
    model = model_of(lambda x: layers.MultiHeadAttention(1, 2, name="block_1")(x, x))
    blocks = kr.regularize(model, stochastic_depth={"block_.*": 0.1}).blocks
    assert [each.name for each in blocks] == ["block_1"]


def test_a_model_whose_blocks_are_out_of_reach_is_not_dropped_whole():
    inner = stack(2)
    model = keras.Sequential([keras.Input((3, 2)), layers.TimeDistributed(inner)])
    with pytest.raises(ValueError, match="cannot be reached"):
        kr.regularize(model, stochastic_depth={inner: 0.1})
