"""`tune`, a joint search over the strengths of a recipe."""

import inspect
import math
import os
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_reg import checks
from keras_reg.data import held_out
from keras_reg.recipes import space
from keras_reg.recipes.recipe import Recipe
from keras_reg.recipes.trials import Trials
from keras_reg.training.model import check_model

_FOR_FIT = (
    "sample_weight",
    "class_weight",
    "shuffle",
    "callbacks",
    "steps_per_epoch",
    "validation_steps",
)


def tune(
    model: keras.Model | Callable[[], keras.Model],
    x: Any,
    y: Any = None,
    *,
    preset: str | Recipe,
    epochs: int,
    validation_data: Any = None,
    validation_split: float | None = None,
    trials: int = 20,
    search: Any = None,
    monitor: str | None = None,
    mode: str = "auto",
    batch_size: int | None = None,
    storage: str | os.PathLike[str] | None = None,
    seed: int = 0,
    verbose: bool = True,
    **arguments: Any,
) -> Recipe:
    """Returns the recipe that scores best on validation data, among `trials` near a preset.

    The first trial is the preset, so the result is never worse than that. Each trial starts from
    the weights that `model` has now, and it has them again afterwards. Needs the `tune` extra.

    Args:
        model: A model, or a function that makes one.
        x: Training inputs, or a dataset of batches, as in `fit`.
        y: Their targets.
        preset: The name of a preset, or any `Recipe`.
        epochs: For each trial. Use those of the final run, since the best strengths depend on it.
        validation_data: `(x, y[, w])`, or a dataset of such batches.
        validation_split: In place of that, the share at the end of the arrays to hold out.
        trials: How many to have finished, those in `storage` included.
        search: Names of strengths, or a dict from names to `(low, high)`. By default all that
            the preset has, each around its value there.
        monitor: The result to judge by: `"val_accuracy"` for a classifier, else `"val_loss"`.
        mode: `"min"`, `"max"` or `"auto"`, as in `EarlyStopping`.
        batch_size: For arrays.
        storage: An SQLite file for the trials. The same call then goes on where a search ended.
        seed: Seeds the search, and through `keras.utils.set_random_seed` each trial alike.
        verbose: Whether to show progress.
        **arguments: Those of `Recipe.apply`, such as `learning_rate` and `metrics`, and `fit`'s
            `sample_weight`, `class_weight`, `shuffle`, `callbacks`, `steps_per_epoch` and
            `validation_steps`.
    """
    try:
        from keras_reg.recipes.study import Study
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"`tune` needs Optuna, which comes with keras_reg's `tune` extra: {error}"
        ) from None
    start = preset if isinstance(preset, Recipe) else Recipe.preset(preset)
    bounds = space.around(start, search)
    epochs, trials = checks.integer("epochs", epochs, 1), checks.integer("trials", trials, 1)
    seed = checks.integer("seed", seed, 0)
    if storage is not None and (
        not isinstance(storage, str | os.PathLike) or "://" in str(storage)
    ):
        raise checks.invalid("storage", "the path of a file", storage)
    keras.utils.set_random_seed(seed)
    model = model() if callable(model) and not isinstance(model, keras.Layer) else model
    check_model(model)
    fit = {name: arguments.pop(name) for name in _FOR_FIT if name in arguments}
    known = {*_parameters(Recipe.apply), *_parameters(keras.Model.compile), *_FOR_FIT}
    for name in arguments:
        checks.known("keyword of `tune`", name, sorted(known | _parameters(tune)))
    train, validation = _split(
        (x, y, fit.pop("sample_weight", None)), validation_data, validation_split
    )
    fit.update(epochs=epochs, batch_size=batch_size)
    runs = Trials(model, start, train, validation, fit, arguments, seed)
    runs.judge_by(monitor, mode, bounds)
    study = Study(storage, start, bounds, epochs, seed, runs.setting())
    for number in range(len(study.finished()), trials):
        trial, recipe = study.ask()
        if verbose:
            print(f"Trial {number + 1}/{trials}: {recipe}", flush=True)
        score, outcome = runs.run(recipe, trial, verbose)
        study.tell(trial, score)
        if verbose:
            best = study.best() == recipe
            print(f"{outcome}{', the best so far' if best else ''}", flush=True)
    if (found := study.best()) is None:
        raise ValueError(
            f"No trial gave a finite loss and {runs.monitor.name}. Check the learning rate, and "
            "that the targets fit the loss."
        )
    return found


def _parameters(function: Any) -> set[str]:
    found = inspect.signature(function).parameters.values()
    return {p.name for p in found if p.kind != p.VAR_KEYWORD} - {"self", "optimizer"}


def _split(train: tuple[Any, ...], validation: Any, share: float | None) -> tuple[Any, Any]:
    """The training and the validation data."""
    if (validation is None) == (share is None):
        raise ValueError(
            "One of `validation_data` and `validation_split` must be given. Received: "
            f"{'neither' if share is None else 'both'}."
        )
    if share is None:
        return train, validation
    share = checks.number("validation_split", share, "(0, 1)")
    if train[1] is None:
        raise checks.invalid("validation_split", "used with arrays `x` and `y` only", share)
    count = len(keras.tree.flatten(train[0])[0])
    if not 0 < (cut := math.floor(count * (1 - share))) < count:
        raise checks.invalid("validation_split", f"a part of the {count} samples", share)
    y = held_out.to_numpy(keras.tree.flatten(train[1])[0])
    runs = 1 + (y[1:] != y[:-1]).reshape(count - 1, -1).any(1).sum()
    if 1 < runs <= count // 10 and runs == len(np.unique(y, axis=0)):
        raise ValueError(
            "`validation_split` takes the end of the arrays, so they must be shuffled. Received: "
            "samples that are sorted by class."
        )
    return tuple(
        keras.tree.map_structure(lambda v, part=part: v if v is None else v[part], train)
        for part in (slice(cut), slice(cut, None))
    )
