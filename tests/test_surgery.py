"""What `stochastic_depth=` and `dropout=` do to training, and that they do nothing else."""

import keras
import numpy as np
import pytest
from helpers import JIT, Spy, array, assert_chance, assert_close, descend, reloaded, steps_seen
from keras import layers
from test_residuals import RESIDUAL, block, model_of, stack

import keras_reg as kr


def kept_samples(trained, shortcut, full, rate):
    """Checks that each sample is its shortcut, or that plus its branch / (1 − rate)."""
    trained, shortcut, full = (array(v).reshape(len(v), -1) for v in (trained, shortcut, full))
    assert np.abs(full - shortcut).max(1).min() > 1e-2
    kept = np.abs(trained - shortcut).max(1) > 1e-3
    assert_close(trained, shortcut + kept[:, None] * (full - shortcut) / (1 - rate), 1e-4)
    return kept


@pytest.mark.parametrize(
    ("name", "position"),
    [
        ("branch first", 1),
        ("projection", 1),
        ("pre-activation", 0),
        ("two branches", 1),
        ("tapped", 0),
    ],
)
def test_each_sample_has_its_shortcut_and_by_chance_its_branch(name, position, rng):
    model = model_of(RESIDUAL[name])
    model.trainable = False  # So that BatchNormalization does not depend on the subset.
    join, x = model.get_layer("block"), rng.normal(size=(8, 4, 4, 4)).astype("float32")
    shortcut, full = keras.Model(model.input, [join.input[position], join.output])(x)
    regularized = kr.regularize(model, stochastic_depth=0.25)
    trained, *taps = keras.tree.flatten(regularized(x, training=True))
    assert kept_samples(trained, shortcut, full, 0.25).sum() == 6
    for tap, expected in zip(taps, keras.tree.flatten(model(x))[1:], strict=True):
        assert_close(tap, array(expected))
    assert not regularized.trainable_weights


@pytest.mark.parametrize("batch_size", [None, 16])
def test_in_fit_the_branch_runs_on_the_survivors_alone_with_fresh_draws(batch_size):
    inputs, inside, after = keras.Input((1,), batch_size), Spy(batch_size or 12), Spy(16)
    own_drop = layers.Dropout(0.5, noise_shape=(None, 1))
    branch = own_drop(layers.Dense(1, kernel_initializer="ones")(inside(inputs)))
    model = kr.regularize(keras.Model(inputs, after(branch + inputs)), stochastic_depth=0.25)
    assert "replaces the model's own drop" in str(model.blocks)
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=JIT)
    x = np.arange(1, 17, dtype="float32")[:, None]
    first, second = (kept_samples(seen, x, 2 * x, 0.25) for seen in steps_seen(model, after, x, x))
    assert (first != second).any()
    assert set(inside.seen.numpy()[:, 0]) == set(x[:, 0] if batch_size else x[second, 0])


def transformer(explicit_mask, add):
    tokens, memory = keras.Input((5,), dtype="int32"), keras.Input((3, 4))
    h = layers.Embedding(9, 4, "normal", mask_zero=not explicit_mask)(tokens)
    h = layers.LayerNormalization()(h)
    mask = {"attention_mask": keras.ops.not_equal(tokens, 0)[:, None]} if explicit_mask else {}
    attended = layers.MultiHeadAttention(2, 2)(h, h, **mask)
    h = add(h, layers.MultiHeadAttention(2, 2)(attended, layers.Dense(4)(memory)))
    return keras.Model([tokens, memory], [h, layers.GlobalAveragePooling1D()(h)])


@pytest.mark.parametrize(
    ("explicit_mask", "add"), [(True, block), (False, block), (False, keras.ops.add)]
)
def test_masks_and_other_tensors_follow_their_samples(explicit_mask, add, rng):
    model = transformer(explicit_mask, add)
    tokens = rng.integers(1, 9, (8, 5)) * (np.arange(5) <= rng.integers(0, 4, (8, 1)))
    x = [tokens, rng.normal(size=(8, 3, 4)).astype("float32")]
    norm = next(layer for layer in model.layers if isinstance(layer, layers.LayerNormalization))
    shortcut, full = keras.Model(model.input, [norm.output, model.outputs[0]])(x)
    trained, pooled = array(kr.regularize(model, stochastic_depth=0.5)(x, training=True))
    assert kept_samples(trained, shortcut, full, 0.5).sum() == 4
    # As at inference, `Add` passes the mask on to the pooling, and `+` does not.
    weights = (tokens > 0 if add is block and not explicit_mask else tokens >= 0)[..., None]
    assert_close(pooled, (trained * weights).sum(1) / weights.sum(1))


def test_a_backbone_in_inference_mode_keeps_its_statistics_and_still_drops(rng):
    backbone, inputs = model_of(RESIDUAL["identity"]), keras.Input((4, 4, 4))
    model = keras.Model(inputs, backbone(inputs, training=False))
    x, before = rng.normal(size=(8, 4, 4, 4)).astype("float32"), model.get_weights()
    full = model(x, training=True)
    if any((a != b).any() for a, b in zip(before, model.get_weights(), strict=True)):
        pytest.skip("this Keras overrides the backbone's `training=False`")
    trained = kr.regularize(model, stochastic_depth=0.5)(x, training=True)
    assert kept_samples(trained, x, full, 0.5).sum() == 4


@keras.saving.register_keras_serializable("tests")
class Hidden(keras.Layer):
    """A block that joins inside its own code."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1], shape[-1]), initializer="ones")

    def call(self, x, scale, power=1, training=None):
        return x + keras.ops.matmul(x, self.w) * keras.ops.cast(scale, x.dtype) ** power


@keras.saving.register_keras_serializable("tests")
class Encoder(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden = [Hidden(), Hidden()]

    def call(self, x):
        return [layer(x, scale=x[:, :1], power=2) for layer in self.hidden]


def test_a_named_layer_is_dropped_whole_wherever_it_is_called(rng, tmp_path):
    model, x = Encoder(), rng.uniform(1, 2, (8, 2)).astype("float32")
    full = model(x)
    with pytest.raises(ValueError, match="own code hides its graph"):
        kr.regularize(model, stochastic_depth=0.5)
    regularized = kr.regularize(model, stochastic_depth={Hidden: 0.5})
    for each in (regularized, reloaded(regularized, tmp_path)):
        for trained, expected, rate in zip(each(x, training=True), full, (0.25, 0.5), strict=True):
            assert kept_samples(trained, x, expected, rate).sum() == 8 * (1 - rate)
    assert_close(model(x, training=True)[1], array(full[1]))


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_training_reaches_the_users_model_and_goes_on_after_loading(policy, rng, tmp_path):
    keras.config.set_dtype_policy(policy)

    def build():
        inputs = keras.Input((2,))
        h = stack(1, "frozen")(inputs)
        h = Hidden(name="hidden")(h + layers.Dense(2)(h), inputs[:, :1])
        model = keras.Model(inputs, layers.Dense(2)(h))
        model.get_layer("frozen").trainable = False
        return model

    model, x = build(), rng.random((8, 2), "float32")
    config, before = model.to_json(), [w.numpy() for w in model.weights]
    model.save_weights(tmp_path / "before.weights.h5")
    regularized = kr.regularize(
        model,
        stochastic_depth={(model, "hidden"): 0.5},
        dropout=0.1,
        label_noise=0.1,
        mix=kr.layers.ManifoldMixUp(),
    )
    assert [b.name.split("_")[0] for b in regularized.blocks] == ["frozen/sum0", "add", "hidden"]
    descend(regularized, keras.optimizers.SGD(0.01), x, x, 6)
    assert model.to_json() == config
    for weight, old in zip(model.weights, before, strict=True):
        assert (weight.numpy() != old).any() == weight.trainable
    np.testing.assert_array_equal(array(regularized(x)), array(model(x)))
    assert kr.strip(regularized) is model

    loaded = reloaded(regularized, tmp_path)
    assert str(loaded.blocks) == str(regularized.blocks)
    assert loaded.train_on_batch(x, x) == pytest.approx(regularized.train_on_batch(x, x), rel=1e-3)
    regularized.save_weights(tmp_path / "after.weights.h5")
    plain = build()
    plain.load_weights(tmp_path / "after.weights.h5")
    assert_close(plain(x), array(model(x)))
    with pytest.warns(match="Skipping variable loading for optimizer"):
        loaded.load_weights(tmp_path / "before.weights.h5")
    for weight, old in zip(loaded.weights, before, strict=True):
        np.testing.assert_array_equal(weight.numpy(), old)


def test_the_final_rate_and_dropout_may_be_schedules(tmp_path):
    inputs, spy, x = keras.Input((1,)), Spy(16), np.ones((16, 1), "float32")
    model = keras.Model(inputs, layers.Dense(1, kernel_initializer="ones")(inputs) + inputs)
    model = keras.Model(inputs, spy(layers.Dense(1, kernel_initializer="ones")(model(inputs))))
    steps = keras.optimizers.schedules.PiecewiseConstantDecay
    depth, dropout = steps([0, 1], [0.0, 0.5, 0.0]), steps([1], [0.0, 0.5])
    model = reloaded(kr.regularize(model, stochastic_depth=depth, dropout=dropout), tmp_path)
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=JIT)
    seen = steps_seen(model, model.layers[-1], x, x, 3)
    assert [set(each[:, 0]) for each in seen] == [{2}, {1, 3}, {0, 4}]


def test_dropout_goes_ahead_of_each_head_and_replaces_one_that_is_there():
    inputs = keras.Input((50,))
    h = layers.Dense(50, kernel_initializer="identity")(inputs)
    heads = [layers.Dense(50, kernel_initializer="identity") for _ in range(2)]
    model = keras.Model(inputs, [layers.ReLU()(heads[0](h)), heads[1](layers.Dropout(0.6)(h))])
    regularized, x = kr.regularize(model, dropout=0.2), np.ones((1000, 50), "float32")
    first, second = array(regularized(x, training=True))
    for out in (first, second):
        assert_chance(out == 0, 0.2)
        assert_close(out[out != 0], 1.25)
    assert_chance((first == 0) & (second == 0), 0.04)
    assert (array(regularized(x)[0]) == 1).all()
    with pytest.raises(ValueError, match="`dropout` goes ahead of the head"):
        kr.regularize(stack(1), dropout=0.1)
    with pytest.raises(ValueError, match="`dropout` needs the model's graph"):
        kr.regularize(Encoder(), dropout=0.1)


def test_the_seed_decides_the_draws_of_all_that_was_added():
    x, model = (
        np.arange(-8, 8, dtype="float32").reshape(2, 8).T,
        keras.Sequential([keras.Input((2,)), stack(1), layers.Dense(2)]),
    )
    for arguments in ({"dropout": 0.5}, {"stochastic_depth": 0.5}):
        a, b, c = (
            array(kr.regularize(model, **arguments, seed=s)(x, training=True)) for s in (1, 1, 2)
        )
        assert (a == b).all() and (a != c).any()


def test_the_blocks_of_keras_hubs_vit_are_dropped_whole(rng):
    hub = pytest.importorskip("keras_hub", exc_type=ImportError)
    backbone = hub.models.ViTBackbone(
        (8, 8, 3), 4, num_layers=2, num_heads=2, hidden_dim=8, mlp_dim=8
    )
    x = rng.normal(size=(8, 8, 8, 3)).astype("float32")
    blocks = backbone.layers[-1].encoder_layers
    full, same = backbone(x), blocks[1].get_weights()
    blocks[1].set_weights([0 * w for w in same])
    skipped = array(backbone(x))
    blocks[1].set_weights(same)
    trained = array(kr.regularize(backbone, stochastic_depth={blocks[1]: 0.5})(x, training=True))
    assert (np.abs(trained - skipped).max((1, 2)) < 1e-4).sum() == 4

    model = keras.Model(backbone.input, layers.Dense(2)(backbone.output[:, 0]))
    model = kr.regularize(model, stochastic_depth={tuple(blocks): 0.2})
    assert [each.rate for each in model.blocks] == [0.1, 0.2]
    descend(model, keras.optimizers.SGD(0.1), x, x[:, 0, 0, :2], 1)
    assert np.abs(array(backbone(x)) - array(full)).max() > 1e-3


def test_a_rate_of_zero_replaces_the_models_own_too():
    inputs, x = keras.Input((1,)), np.ones((16, 1), "float32")
    branch = kr.layers.DropPath(0.5)(layers.Dense(1, kernel_initializer="ones")(inputs))
    h = layers.Flatten()(layers.Dropout(0.5)(inputs + 0.5 * branch))
    model = keras.Model(inputs, layers.Dense(1, kernel_initializer="ones")(h))
    assert_close(kr.regularize(model, stochastic_depth=0, dropout=0)(x, training=True), 1.5)


def test_a_shared_table_as_long_as_the_batch_is_not_taken_for_samples(rng):
    inputs, x = keras.Input((4, 2)), rng.uniform(1, 2, (4, 4, 2)).astype("float32")
    table = keras.ops.mean(inputs * 0 + x[:1], axis=0)
    h = layers.Dense(2, kernel_initializer="ones")(inputs)
    model = keras.Model(inputs, [inputs + h * table, table])
    trained = kr.regularize(model, stochastic_depth=0.5)(x, training=True)[0]
    assert kept_samples(trained, x, model(x)[0], 0.5).sum() == 2
