"""The mixing layers, used alone."""

import keras
import numpy as np
import pytest
from helpers import array, assert_chance, assert_close, dtype

import keras_reg as kr
from keras_reg.maths import random

L = kr.layers
MIXERS = [L.MixUp, L.CutMix, L.MixUpCutMix]
PAIR = np.array([[0.0], [4.0]], "float32")


@pytest.fixture
def three_quarters(monkeypatch):
    """A MixUp that always draws λ = 0.75."""
    monkeypatch.setattr(random, "to_beta", lambda u, alpha: u[0] * 0 + 0.75)
    # An alpha of its own keeps the patched sampler out of other tests' compiled code.
    return lambda **kwargs: L.MixUp(0.7575, **kwargs)


def numbered(*shape):
    """Samples filled with their own row number, and those numbers."""
    ids = np.arange(shape[0])
    return np.broadcast_to(ids.reshape(-1, *[1] * (len(shape) - 1)), shape).astype("float32"), ids


@pytest.mark.parametrize("name", ["uint8", "int64", "float32"])
@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_every_spelling_of_class_ids_gives_the_same_target(three_quarters, name, shape):
    x, y = three_quarters(num_classes=3)(PAIR, np.array([0, 2], name).reshape(shape))
    assert_close(x, [[1], [3]])
    assert_close(y, [[0.75, 0, 0.25], [0.25, 0, 0.75]])


@pytest.mark.parametrize(("name", "classes"), [("float32", None), ("float32", 3), ("int32", 3)])
def test_multi_hot_targets_are_blended(three_quarters, name, classes):
    _, y = three_quarters(num_classes=classes)(PAIR, np.array([[1, 1, 0], [0, 1, 1]], name))
    assert_close(y[0], [0.75, 1, 0.25])


def test_regression_targets_are_blended(three_quarters):
    assert_close(three_quarters()(PAIR, np.array([10.0, 20.0]))[1], [12.5, 17.5])


def test_weighted_targets_give_the_weighted_sum_of_both_losses(three_quarters):
    _, y, w = array(three_quarters(num_classes=3)(PAIR, np.array([0, 2]), np.array([2.0, 5.0])))
    losses = -np.log([0.7, 0.2, 0.1])
    assert_close(w[0] * (y[0] @ losses), 0.75 * 2 * losses[0] + 0.25 * 5 * losses[2])
    _, y, w = array(three_quarters(num_classes=3)(PAIR, np.array([0, 2]), np.zeros(2)))
    assert np.isfinite(y).all() and not w.any()


@pytest.mark.parametrize("cls", MIXERS)
def test_the_structure_that_goes_in_comes_out(cls):
    x, ids = numbered(4, 6, 6, 1)

    def mix(*args):
        return array(cls(num_classes=4, seed=0)(*args))

    expected = mix(x, ids)
    as_dict, as_list = mix({"images": x, "labels": ids}), mix([x, ids])
    assert isinstance(expected, tuple) and isinstance(as_list, list)
    triple = mix((x, ids, np.ones(4)))
    assert_close(triple[2], np.ones(4))
    for images, labels in (
        mix((x, ids)),
        as_list,
        (as_dict["images"], as_dict["labels"]),
        triple[:2],
    ):
        assert_close(images, expected[0])
        assert_close(labels, expected[1])


@pytest.mark.parametrize("cls", MIXERS)
@pytest.mark.parametrize(
    "pack", [lambda *v: list(v), lambda *v: dict(zip("abcd", v, strict=False))]
)
def test_all_inputs_and_targets_share_one_partner_and_share(cls, pack):
    (image, ids), (table, _) = numbered(8, 10, 12, 3), numbered(8, 4)
    tokens, pixels = table.astype("int32"), (30 * image).astype("uint8")
    x, y = cls(num_classes=8, seed=1)(pack(image, table, tokens, pixels), pack(ids, table[:, :1]))
    (image, table, new_tokens, pixels), (soft, value) = map(keras.tree.flatten, array((x, y)))
    expected = soft @ ids
    assert np.abs(expected - ids).max() > 0.5
    for mean in (image.mean((1, 2, 3)), table[:, 0], value[:, 0]):
        assert_close(mean, expected)
    assert pixels.dtype == "uint8" and np.abs(pixels.mean((1, 2, 3)) - 30 * expected).max() <= 0.501
    np.testing.assert_array_equal(new_tokens, tokens)


def test_each_target_may_have_its_own_classes(three_quarters):
    y = {"a": np.array([0.0, 1.0]), "b": np.array([0, 2]), "value": np.array([0.0, 4.0])}
    _, out = three_quarters(num_classes={"a": 2, "b": 3})(PAIR, y)
    assert_close(out["a"][0], [0.75, 0.25])
    assert_close(out["b"][0], [0.75, 0, 0.25])
    assert_close(out["value"], [1, 3])
    with pytest.raises(ValueError, match="`num_classes` must be keyed"):
        three_quarters(num_classes={"typo": 2})(PAIR, y)


@pytest.mark.parametrize("cls", MIXERS)
def test_a_batch_of_one_is_unchanged_and_other_samples_never_meet_themselves(cls, rng):
    x = rng.random((1, 6, 6, 3), "float32")
    out, y = array(cls(num_classes=3)(x, np.array([1])))
    np.testing.assert_array_equal(out, x)
    np.testing.assert_array_equal(y, [[0, 1, 0]])
    alphas = {"mixup_alpha": 50, "cutmix_alpha": 50} if cls is L.MixUpCutMix else {"alpha": 50}
    layer = cls(num_classes=3, **alphas)
    targets = np.stack([array(layer(*numbered(3, 6, 6, 1))[1]) for _ in range(20)])
    assert ((targets > 0).sum(2) == 2).all() and (targets.max(0) > 0).all()


@pytest.mark.parametrize(
    ("shape", "options", "channel_axis"),
    [
        ((20, 60, 1), {}, 3),
        ((50, 2), {}, 2),
        ((6, 7, 8, 2), {}, 4),
        ((3, 20, 60), {"data_format": "channels_first"}, 1),
        ((5, 9, 11, 3), {"axes": (2, -2)}, 1),  # One box through time.
        ((20, 60), {"axes": (1, 2)}, None),
    ],
)
def test_the_label_share_is_the_pasted_share_of_one_box(shape, options, channel_axis):
    x, ids = numbered(64, *shape)
    out, y = array(L.CutMix(num_classes=64, seed=0, **options)(x, ids))
    pasted = out != x
    assert_close(1 - y[ids, ids], pasted.reshape(64, -1).mean(1))
    assert_close(y @ ids, out.reshape(64, -1).mean(1), 1e-4)
    assert len(np.unique(y[ids, ids])) > 16
    if channel_axis:
        assert (pasted.all(channel_axis) == pasted.any(channel_axis)).all()
    boxes = [np.argwhere(sample) for sample in pasted if sample.any()]
    assert all(len(box) == np.prod(np.ptp(box, axis=0) + 1) for box in boxes)
    assert any(not box.min(0).any() for box in boxes), "no box met the border"


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_box_sides_follow_the_formula(rank):
    # A side s, centred uniformly and clipped, keeps s − s²/4 on average, and s^rank ~ U(0, 1).
    side = np.linspace(0, 1, 100_001) ** (1 / rank)
    _, y = L.CutMix(seed=0)(
        np.zeros((4000, *[16] * rank, 1), "uint8"), np.eye(4000, dtype="float32")
    )
    assert abs(1 - np.diag(array(y)).mean() - ((side - side**2 / 4) ** rank).mean()) < 0.018


@pytest.mark.parametrize("tail", [(), (1,)])
@pytest.mark.parametrize("classes", [None, 8])
def test_a_mask_gets_the_same_box_and_keeps_its_dtype(tail, classes):
    x, ids = numbered(8, 10, 14, 3)
    mask = x[..., 0].astype("uint8").reshape(8, 10, 14, *tail)
    out, new_mask, weight = array(L.CutMix(num_classes=classes, seed=0)(x, mask, ids * 1.0))
    assert new_mask.dtype == "uint8" and new_mask.shape == mask.shape and (new_mask != mask).any()
    np.testing.assert_array_equal(new_mask.reshape(8, 10, 14), out[..., 0])
    np.testing.assert_array_equal(weight, out[..., 0])


@pytest.mark.parametrize("cls", [L.MixUp, L.MixUpCutMix])
@pytest.mark.parametrize(("data_format", "axis"), [("channels_last", -1), ("channels_first", 1)])
def test_a_blended_mask_is_soft_and_agrees_with_each_pixel(cls, data_format, axis):
    mask = numbered(8, 6, 8)[0]
    x = np.expand_dims(mask, axis)
    out, soft = array(cls(num_classes=8, data_format=data_format, seed=0)(x, mask.astype("int32")))
    assert_close(np.moveaxis(soft, axis, -1) @ np.arange(8), out.squeeze(axis))


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_lambda_is_beta_distributed_for_each_sample(policy):
    keras.config.set_dtype_policy(policy)
    n = 100_000
    x = np.arange(n, dtype="float32")[:, None]
    layer = L.MixUp(0.2, seed=0)
    share = array(layer.mix_inputs(keras.ops.array(x), [True])[1].share)
    assert np.isfinite(share).all()
    assert abs(share.mean() - 0.5) < 4.5 * np.sqrt(0.179 / n)
    assert abs(share.var() - 1 / (4 * (2 * 0.2 + 1))) < 0.0015


def test_prob_and_switch_prob_hold_for_each_sample():
    x, _ = numbered(8000, 8, 8, 1)
    layer = L.MixUpCutMix(50, 50, prob=0.6, switch_prob=0.25, seed=0)
    out = array(layer(x, np.zeros(8000))[0]).reshape(8000, -1)
    assert_chance(np.abs(out - x[:, 0, 0]).max(1) > 0.1, 0.6)
    assert_chance(np.ptp(out, axis=1) > 0, 0.6 * 0.25)


def test_large_labels_survive_bfloat16():
    keras.config.set_dtype_policy("mixed_bfloat16")
    for name in ("int32", "float32"):
        _, y = L.MixUp(5.0, num_classes=1000)(PAIR, np.array([257, 999], name))
        assert dtype(y) == "float32" and np.flatnonzero(array(y)[0]).tolist() == [257, 999]


def test_inference_encodes_labels_and_mixes_nothing():
    x, y = L.MixUp(num_classes=3)(PAIR, np.array([0, 2]), training=False)
    assert_close(x, PAIR)
    assert_close(y, [[1, 0, 0], [0, 0, 1]])


@pytest.mark.parametrize("label", [3, -1, 0.5])
def test_a_label_that_is_no_class_gives_nan(label):
    _, y = L.MixUp(num_classes=3)(PAIR, np.array([0, label]), training=False)
    assert np.isnan(array(y)).all(1).tolist() == [False, True]


IMAGES, SIGNALS = np.zeros((2, 8, 8, 1), "float32"), np.zeros((2, 5, 1), "float32")


@pytest.mark.parametrize(
    ("layer", "args", "message"),
    [
        (L.MixUp, (PAIR, np.array([0, 2])), "needs `num_classes`"),
        (L.MixUp, (PAIR,), "needs inputs and targets"),
        (L.MixUp, ({"images": PAIR, "label": PAIR},), r"Received: keys \['images', 'label'\]"),
        (L.MixUp, (np.ones((2, 7), "int32"), PAIR), "manifold mixup"),
        (L.MixUp, (PAIR, np.zeros(3)), "one row for each sample"),
        (L.CutMix, (np.zeros((2, 20)), PAIR), r"spatial axis.*\(2, 20\).*use MixUp"),
        (lambda: L.CutMix(axes=5), (IMAGES, PAIR), "`axes` must"),
        (L.CutMix, (SIGNALS, np.zeros((2, 5))), "dense_targets"),
        (L.CutMix, (IMAGES, np.zeros((2, 4, 4, 1))), "dense_targets"),
        (lambda: L.CutMix(dense_targets=True), (IMAGES, PAIR), "spatial shape"),
    ],
)
def test_unclear_input_is_refused(layer, args, message):
    with pytest.raises(ValueError, match=message):
        layer()(*args)


def test_dense_targets_settles_a_target_as_long_as_the_signal():
    x, _ = numbered(16, 5, 1)
    out, y = array(L.CutMix(dense_targets=True, seed=0)(x, x[..., 0]))
    assert_close(y, out[..., 0])
    out, y = array(L.CutMix(dense_targets=False, seed=0)(x, x[..., 0]))
    assert_close(y, np.tile(out.mean(1), 5))


@pytest.mark.parametrize(
    "make",
    [*MIXERS, lambda seed: L.GaussianNoise(1.0, seed), lambda seed: L.DropBlock(0.3, 2, seed=seed)],
)
def test_working_in_blocks_changes_nothing(make, monkeypatch, rng):
    x = rng.random((7, 6, 6, 3), "float32")
    args = (x, x[:, 0, 0]) if make in MIXERS else (x,)
    expected = array(make(seed=0)(*args, training=True))
    monkeypatch.setattr("keras_reg.backend.execution.BLOCK_VALUES", 2 * x[0].size)
    monkeypatch.setattr("keras_reg.maths.mixing._LARGE", 1)
    np.testing.assert_equal(array(make(seed=0)(*args, training=True)), expected)
