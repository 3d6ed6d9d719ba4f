"""What the policies draw, and that each image gets what was drawn for it."""

import collections

import keras
import numpy as np
import PIL.Image
import pytest
import torch
from helpers import array, assert_chance, assert_close, gradients, tensor
from scipy import stats
from test_image_operations import run_amount
from timm.data import auto_augment
from torchvision.transforms import AutoAugmentPolicy, v2

import keras_reg as kr
from keras_reg import backend
from keras_reg.layers import tables
from keras_reg.maths import groups, policy
from keras_reg.maths.geometry import Sampling
from keras_reg.maths.rounds import apply as apply_rounds
from keras_reg.maths.rounds import augmix

L = kr.layers
TORCHVISION = tables.entries(tables.RAND_AUGMENT["torchvision"], {})
SCALE = {"shift_x": "TranslateX", "shift_y": "TranslateY"}


def key(step=1):
    return tensor(np.array([7, step], "int32"))


@backend.compiled
def compiled_draw(key, **options):
    return policy.draw(key, **options)


def draw(batch, rounds, step=1, **options):
    """Names and amounts, as `(rounds, batch)`."""
    drawn = array(compiled_draw(key(step), batch=batch, tables=tuple(rounds), **options))
    names = [np.array(policy.names(t))[r[0]] for t, r in zip(rounds, drawn, strict=True)]
    return np.array(names), np.array([r[1].reshape(-1) for r in drawn])


def torchvision_amounts(transform, name, bins):
    """Our amounts at each of a transform's magnitudes, for images of side 331."""
    space = transform._AUGMENTATION_SPACE  # noqa: SLF001
    (theirs,) = [k for k in space if k.lower() == SCALE.get(name, name).lower().replace("_", "")]
    values = space[theirs][0](bins, 331, 331)
    values = np.zeros(bins) if values is None else values.numpy()
    if name.startswith("translate"):
        return values / 331
    return {"posterize": 8 - values, "solarize": 1 - values}.get(name, values)


@pytest.mark.parametrize(
    ("ranges", "transform"),
    [
        (tables.RAND_AUGMENT["torchvision"], v2.RandAugment),
        (tables.TRIVIAL_AUGMENT, v2.TrivialAugmentWide),
        (tables.AUGMIX, v2.AugMix),
    ],
)
def test_the_ranges_are_torchvisions(ranges, transform):
    assert len(ranges) == len(transform._AUGMENTATION_SPACE)  # noqa: SLF001
    for name, least, most, _ in tables.entries(ranges, {}):
        assert torchvision_amounts(transform, name, 31)[[0, -1]] == pytest.approx([least, most])


@pytest.mark.parametrize("name", ["imagenet", "cifar10", "svhn"])
def test_autoaugment_draws_torchvisions_sub_policies(name):
    published = v2.AutoAugment(AutoAugmentPolicy(name))._policies  # noqa: SLF001
    ours = {n.replace("_", ""): n for n in kr.maths.operations.OPERATIONS}

    def outcomes(theirs, chance, index):
        op = ours[theirs.lower()]
        amount = torchvision_amounts(v2.AutoAugment, op, 10)[index or 0]
        return [((op, round(float(amount), 3)), chance), (("identity", 0), 1 - chance)]

    expected = collections.Counter()
    for first, second in published:
        for a, p in outcomes(*first):
            for b, q in outcomes(*second):
                expected[a, b] += p * q / 25
    seen = collections.Counter()
    for step in range(200):
        names, amounts = draw(40, tables.sub_policies(name), step, magnitude=1.0, dealt_once=True)
        amounts = np.where(names == "posterize", amounts.round(), np.abs(amounts).astype(float))
        amounts = np.where(names == "identity", 0, amounts.round(3))
        seen.update(
            zip(*(zip(n, a, strict=True) for n, a in zip(names, amounts, strict=True)), strict=True)
        )
    possible = [pair for pair, p in expected.items() if p]
    counts = [seen[pair] for pair in possible]
    assert sum(counts) == 8000
    assert stats.chisquare(counts, [8000 * expected[pair] for pair in possible]).pvalue > 1e-3


def test_the_timm_set_matches_timm(photos):
    entries = tables.entries(tables.RAND_AUGMENT["timm"], {})
    options = {"interpolation": PIL.Image.Resampling.NEAREST, "img_mean": (0, 0, 0)}
    theirs = auto_augment.rand_augment_transform("rand-m9-p1-inc1", options).ops
    theirs = {op.name.lower().removesuffix("increasing").removesuffix("rel"): op for op in theirs}
    assert sorted(theirs) == sorted(entry.name.replace("_", "") for entry in entries)
    for name, least, most, _ in entries:
        amount, op = least + 0.9 * (most - least), theirs[name.replace("_", "")]
        expected = np.array(op(PIL.Image.fromarray(photos[0])), int)
        signs = (1, -1) if kr.maths.operations.OPERATIONS[name].signed else (1,)
        errors = [np.abs(run_amount(name, photos, s * amount)[0] - expected) for s in signs]
        assert min((error > 2).mean() for error in errors) <= 0.005, name


@pytest.mark.parametrize("size", [3, 64])
def test_each_operation_and_sign_is_equally_likely_at_each_position(size):
    each = [draw(size, [TORCHVISION], step, magnitude=0.7) for step in range(500)]
    names, amounts = np.array([n[0] for n, _ in each]), np.array([a[0] for _, a in each])
    counts = (names[..., None] == np.array([entry.name for entry in TORCHVISION])).sum(0)
    assert stats.chisquare(counts, axis=1).pvalue.min() > 1e-3 / size
    assert len(set(names[0])) == min(size, 14)
    signed = np.isin(names, ["rotate", "shear_x", "shear_y", "translate_x", "brightness", "color"])
    assert_chance(amounts[signed] > 0, 0.5)
    assert (amounts[names == "solarize"] == np.float32(0.7)).all()


def test_rounds_are_independent():
    names, _ = draw(14_000, [TORCHVISION] * 2, magnitude=0.3)
    counts = collections.Counter(zip(*names, strict=True))
    assert len(counts) == 14 * 14 and stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("size", [1, 5, 64])
def test_each_operation_is_applied_with_its_own_chance_at_every_batch_size(size):
    entries = tables.entries({"rotate": 30, "solarize": 1}, {"rotate": 0.5, "solarize": 0.8})
    steps = range(max(2400 // size, 200))
    names = np.array([draw(size, [entries], step, magnitude=1.0)[0] for step in steps])
    assert_chance(names == "rotate", 0.25)
    assert_chance(names == "solarize", 0.4)


def brightness_amounts(layer, count=4000):
    """The amounts that a layer gives `brightness`, read off grey images."""
    return array(layer(np.full((count, 1, 1, 1), 0.25, "float32"))).reshape(-1) * 4 - 1


def test_magnitude_noise_is_normal_and_clipped():
    options = {"num_ops": 1, "operations": {"brightness": 1}, "value_range": (0, 1), "seed": 0}
    levels = np.abs(
        brightness_amounts(L.RandAugment(magnitude=0.9, magnitude_stddev=0.1, **options))
    )
    assert_chance(levels > 0.9999, stats.norm.sf(1))
    assert_chance(levels < 0.8, stats.norm.sf(1))
    assert levels.max() <= 1 + 1e-6


def test_trivialaugment_draws_one_of_31_magnitudes():
    layer = L.TrivialAugment(operations="brightness", value_range=(0, 1), seed=0)
    steps = np.abs(brightness_amounts(layer)) / 0.99 * 30
    assert np.abs(steps - steps.round()).max() < 1e-3
    assert stats.chisquare(np.bincount(steps.round().astype(int), minlength=31)).pvalue > 1e-3


def test_augmix_has_the_distribution_of_its_formula(rng):
    options = {"operations": {"brightness": 1}, "value_range": (0, 1), "seed": 0}
    ours = brightness_amounts(L.AugMix(severity=0.5, alpha=0.6, **options), 20_000) + 1
    factors = 1 + rng.uniform(-0.5, 0.5, (50_000, 3, 3))
    chains = np.where(np.arange(3) < rng.integers(1, 4, (50_000, 3, 1)), factors, 1).prod(2)
    m = rng.beta(0.6, 0.6, 50_000)
    expected = m + (1 - m) * (rng.dirichlet([0.6] * 3, 50_000) * chains).sum(1)
    assert stats.ks_2samp(ours, expected).pvalue > 1e-3


def test_augmix_is_the_same_by_either_route(photos, monkeypatch):
    images, results = np.concatenate([photos] * 2), []
    entries = tables.entries({"rotate": 30, "invert": 0, "translate_x": 0.3}, {})
    options = {"how": Sampling(), "severity": 1.0, "chains": 2, "depths": (1, 3), "alpha": 1.0}
    for large in (1, 2**20):
        monkeypatch.setattr("keras_reg.maths.rounds._LARGE", large)
        run = backend.compiled(lambda k, x: augmix(k, x, entries, **options))
        results.append(array(run(key(), tensor(images))).astype(int))
    assert (results[0] != images).mean() > 0.5
    assert (np.abs(results[0] - results[1]) > 1).mean() < 0.001


def test_augmix_mixes_each_image_with_its_own_chains(photos):
    out = L.AugMix(operations="invert", chain_depth=2, num_chains=2)(photos[:3])
    np.testing.assert_array_equal(array(out), photos[:3])


@pytest.mark.parametrize(
    ("size", "rounds", "options"),
    [
        (3, [TORCHVISION], {}),
        (15, [tables.entries(tables.RAND_AUGMENT["timm"], {"rotate": 0.5, "equalize": 0})], {}),
        (30, tables.sub_policies("svhn"), {"dealt_once": True}),
    ],
)
@pytest.mark.parametrize("large", [1, 2**20])
def test_each_image_gets_the_operations_that_it_drew(
    size, rounds, options, large, photos, monkeypatch
):
    monkeypatch.setattr("keras_reg.maths.rounds._LARGE", large)
    images = (
        np.resize(photos // 2, (size, 45, 60, 3))
        + np.arange(size, dtype="uint8")[:, None, None, None]
    )
    drawn = compiled_draw(key(), batch=size, tables=tuple(rounds), magnitude=0.53, **options)
    apply = backend.compiled(lambda x, drawn: apply_rounds(x, rounds, drawn, Sampling()))
    out, expected = array(apply(tensor(images), drawn)), images.copy()
    for names, amounts in zip(*draw(size, rounds, magnitude=0.53, **options), strict=True):
        for i, (name, amount) in enumerate(zip(names, amounts, strict=True)):
            expected[i] = run_amount(str(name), np.stack([expected[i]] * 4), amount)[0]
    assert (np.abs(out.astype(int) - expected) > 1).mean((1, 2, 3)).max() < 0.005


@pytest.mark.parametrize("batch", [1, 7, 10, 64])
def test_no_group_overflows_and_every_sample_finds_its_result(batch, rng):
    chances = (0.3, 0.1, 0.6)

    @backend.compiled
    def route(key):
        choice, capacities = groups.choose(key, batch, chances)
        return choice, *groups.split(choice, capacities)

    choices = []
    for step in range(max(3000 // batch, 300)):
        choice, slots, homes = array(route(key(step)))
        owner = np.concatenate([np.full(len(slot), job) for job, slot in enumerate(slots)])
        assert (np.concatenate(slots)[homes] == np.arange(batch)).all()
        assert (owner[homes] == choice).all() and len(owner) <= batch + 3
        choices.append(choice)
    assert_chance(np.array(choices) == 0, 0.3)
    assert_chance(np.array(choices) == 2, 0.6)


@pytest.mark.parametrize(
    "make",
    [L.RandAugment, L.TrivialAugment, lambda magnitude, **k: L.AugMix(severity=magnitude, **k)],
)
def test_magnitude_0_leaves_images_alone(make, photos):
    layer = make(magnitude=0, operations=["rotate", "posterize"], interpolation="bilinear")
    np.testing.assert_array_equal(array(layer(photos)), photos)


def test_the_fill_value_is_in_the_units_of_the_images():
    shift = {"num_ops": 1, "magnitude": 1, "operations": {"translate_x": 0.5}}
    images = np.zeros((2, 2, 4, 2), "float32")
    for fill, expected in ((None, [-1, -2]), ((0.5, 1), [0.5, 1])):
        out = array(L.RandAugment(**shift, value_range=((-1, -2), 2), fill_value=fill)(images))
        assert out.sum((1, 2)) / 4 == pytest.approx(np.array([expected] * 2), abs=1e-5)


def test_operations_that_need_colour_refuse_other_channel_counts_by_name():
    images = np.arange(160, dtype="uint8").reshape(2, 4, 4, 5)
    for layer in (L.RandAugment(), L.TrivialAugment(), L.AutoAugment(), L.AugMix()):
        with pytest.raises(ValueError, match=r"1 or 3 channels for color, contrast.*5 channels"):
            layer(images)
    with pytest.raises(ValueError, match="1 or 3 channels for saturation, hue"):
        L.ColorJitter(0.1, saturation=0.1, hue=0.1)(images)
    with pytest.raises(ValueError, match="would do nothing"):
        L.ColorJitter(hue=0.1)(images[..., :1])
    out = L.RandAugment(num_ops=1, operations="invert")(images)
    np.testing.assert_array_equal(array(out), 255 - images)


def boxes_of(images):
    """Height and width of the zeros in each image."""
    zero = images[..., 0] == 0
    return zero.any(2).sum(1), zero.any(1).sum(1), zero.any(2).argmax(1)


def test_erasing_draws_torchvisions_boxes():
    torch.manual_seed(0)
    theirs, image = v2.RandomErasing(1.0), torch.ones(1, 12, 30)
    expected = boxes_of(np.stack([theirs(image)[0, ..., None] for _ in range(3000)]))
    out = array(L.RandomErasing(prob=0.25, seed=0)(np.ones((12_000, 12, 30, 1), "uint8")))
    erased = (out == 0).any((1, 2, 3))
    assert_chance(erased, 0.25)
    for ours, wanted in zip(boxes_of(out[erased]), expected, strict=True):
        assert stats.ks_2samp(ours, wanted).pvalue > 1e-3


def test_erasing_can_fill_with_uniform_noise():
    layer = L.RandomErasing(prob=1, fill_value=None, value_range=(2, (3, 4)), seed=0)
    out = array(layer(np.zeros((50, 16, 16, 2), "float32")))
    for channel, span in enumerate((1, 2)):
        noise = out[..., channel][out[..., channel] != 0]
        assert stats.kstest(noise, stats.uniform(2, span).cdf).pvalue > 1e-3
    with pytest.raises(ValueError, match="`area` must be small enough"):
        L.RandomErasing(area=(0.9, 1), ratio=(3, 4))(out)


@pytest.mark.parametrize("shape", [(20, 30), (4, 60)])
def test_resized_crops_are_torchvisions(shape):
    torch.manual_seed(0)
    theirs = [v2.RandomResizedCrop(8).make_params([torch.ones(1, *shape)]) for _ in range(3000)]
    grid = np.moveaxis(np.indices(shape, "uint8"), 0, -1)
    layer = L.RandomResizedCrop(interpolation="nearest", seed=0)
    out = array(layer(np.tile(grid, (3000, 1, 1, 1))))
    corner, sides = out.min((1, 2)).T, np.ptp(out, (1, 2)).T + 1
    for name, ours in zip(("top", "left", "height", "width"), (*corner, *sides), strict=True):
        assert stats.ks_2samp(ours, [box[name] for box in theirs]).pvalue > 1e-3, name


def test_jitter_factors_and_rotation_angles_are_uniform():
    amounts = brightness_amounts(L.ColorJitter(0.4, value_range=(0, 1), seed=0))
    assert stats.kstest(amounts, stats.uniform(-0.4, 0.8).cdf).pvalue > 1e-3
    ramp = np.tile(np.arange(5, dtype="float32")[:, None], (2000, 5, 1, 1))
    out = array(L.RandomRotation((-0.1, 0.3), seed=0)(ramp))[..., 0]
    turns = np.arctan2(out[:, 1, 2] - 2, out[:, 2, 3] - 2) / (2 * np.pi)
    assert stats.kstest(turns, stats.uniform(-0.1, 0.4).cdf).pvalue > 1e-3


@pytest.mark.parametrize("batch", [2, 6])
def test_a_gradient_passes_through_large_images(batch):
    x = np.full((batch, 64, 64, 3), 0.25, "float32")
    layer = L.RandAugment(operations="invert", num_ops=1, value_range=(0, 1))
    assert_close(gradients(lambda x: keras.ops.sum(layer(x)), x)[0], np.full_like(x, -1))
