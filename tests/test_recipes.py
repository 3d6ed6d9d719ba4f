import copy
import dataclasses
import json
import pickle

import numpy as np
import pytest

from keras_reg import Recipe
from keras_reg.recipes.presets import PRESETS
from keras_reg.recipes.recipe import STRENGTHS


def random_recipes(rng, count=50):
    for _ in range(count):
        strengths = {name: rng.random() * 0.99 for name in STRENGTHS if rng.random() < 0.6}
        yield Recipe(
            **{**strengths, "crop": rng.integers(5)},
            flip=rng.random() < 0.5,
            mix_prob=1 - rng.random(),
            optimizer=str(rng.choice(["adamw", "sgd"])),
        )


def test_a_recipe_survives_json_printing_and_copying(rng):
    for recipe in (*random_recipes(rng), *map(Recipe.preset, PRESETS), Recipe()):
        text = recipe.to_json()
        assert json.loads(text)["format_version"] == 1
        twins = [Recipe.from_json(text), eval(repr(recipe)), copy.deepcopy(recipe)]
        twins.append(pickle.loads(pickle.dumps(recipe)))
        assert {recipe, *twins} == {recipe}


def test_a_recipe_is_immutable():
    recipe = Recipe(mixup=0.2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.mixup = 0.4
    assert recipe.replace(dropout=0.1) == Recipe(mixup=0.2, dropout=0.1)
    assert recipe == Recipe(mixup=0.2)


def test_scaling_multiplies_each_strength_and_keeps_the_settings():
    half = Recipe.preset("deit").replace(crop=3, flip=True, mix_prob=0.5).scaled(0.5)
    assert half == Recipe(
        weight_decay=0.025,
        label_smoothing=0.05,
        mixup=0.4,
        cutmix=0.5,
        stochastic_depth=0.05,
        rand_augment=0.45,
        erasing=0.125,
        crop=2,
        flip=True,
        mix_prob=0.5,
        operations="timm",
    )
    assert Recipe(erasing=0.5, dropout=0.5, mixup=0.1).scaled(3) == Recipe(
        erasing=1, dropout=0.9, mixup=0.3
    )


def test_scaling_starts_at_none_never_falls_and_stays_valid(rng):
    for recipe in random_recipes(rng):
        assert recipe.scaled(1) == recipe
        steps = [recipe.scaled(factor) for factor in (0, 0.3, 1, 2.5, 1000)]
        values = np.array([[getattr(r, name) for name in (*STRENGTHS, "flip")] for r in steps])
        assert not values[0].any()
        assert (np.diff(values, axis=0) >= 0).all()


def test_the_published_presets_have_the_published_values():
    shared = {"label_smoothing": 0.1, "cutmix": 1.0}
    assert Recipe.preset("deit") == Recipe(
        weight_decay=0.05,
        mixup=0.8,
        stochastic_depth=0.1,
        rand_augment=9 / 10,
        operations="timm",
        erasing=0.25,
        **shared,
    )
    assert Recipe.preset("Torchvision_ResNet") == Recipe(
        weight_decay=2e-5, optimizer="sgd", mixup=0.2, trivial_augment=1, erasing=0.1, **shared
    )
    assert not Recipe.preset("digits").flip


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Recipe(weigth_decay=0.1), "Did you mean 'weight_decay'"),
        (lambda: Recipe().replace(smoothing=0.1), "Did you mean 'label_smoothing'"),
        (lambda: Recipe(depth=0.1), "Did you mean 'stochastic_depth'"),
        (lambda: Recipe.preset("small-image"), "Did you mean 'small-images'"),
        (lambda: Recipe.preset(None), "None is not a preset.*tabular"),
        (lambda: Recipe(dropout=1), r"`dropout` must be a number in \[0, 1\).*dropout=1"),
        (lambda: Recipe(rand_augment=9), "rand_augment=9"),
        (lambda: Recipe(mixup=float("nan")), "mixup=nan"),
        (lambda: Recipe(crop=0.1), "`crop` must be an integer"),
        (lambda: Recipe(flip="vertical"), "True or False"),
        (lambda: Recipe(mix_prob=0), "mix_prob=0"),
        (lambda: Recipe(optimizer="adam"), "'adamw', 'sgd'"),
        (lambda: Recipe().scaled(-1), "factor=-1"),
        (lambda: Recipe.from_json("recipe.json"), "a file's content"),
        (lambda: Recipe.from_json("[" * 100_000), "JSON of a recipe"),
        (lambda: Recipe.from_json('{"mixup": 1}'), "format_version"),
        (lambda: Recipe.from_json('{"format_version": 2, "new": 1}'), "newer keras_reg"),
        (lambda: Recipe.from_json('{"format_version": 1, "mixpu": 1}'), "Did you mean 'mixup'"),
        (lambda: Recipe.from_json('{"format_version": 1, "crop": 1, "crop": 2}'), "given twice"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_as_editors_save_it(encoding):
    text = '{\r\n"format_version": 1, "crop": 2.0, "mixup": 1}\r\n'
    assert Recipe.from_json(text.encode(encoding)) == Recipe(crop=2, mixup=1.0)
    assert Recipe.from_json("\ufeff" + text) == Recipe(crop=2, mixup=1.0)
