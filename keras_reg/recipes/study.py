"""The Optuna study behind `tune`: its storage, and where a killed search goes on."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import sqlalchemy
from optuna.trial import TrialState

from keras_reg.recipes import space as spaces
from keras_reg.recipes.recipe import Recipe

_NAME, _FORMAT = "keras_reg", 1
_RANDOM_TRIALS = 5


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            yield
    finally:
        optuna.logging.set_verbosity(before)


def _storage(path: str | os.PathLike[str] | None) -> Any:
    if path is None:
        return None
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    url = sqlalchemy.URL.create("sqlite", database=str(path)).render_as_string()
    try:
        # With no pool, the file is open only during a read or write.
        return optuna.storages.RDBStorage(url, {"poolclass": sqlalchemy.NullPool})
    except sqlalchemy.exc.DatabaseError as error:
        raise ValueError(
            f"`storage` must be a new file, or one that `tune` wrote: {error.orig}. Nothing was "
            f"changed. Received: storage={str(path)!r}."
        ) from None


class Study:
    """Hands out recipes to try, and keeps their scores. Lower is better."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        start: Recipe,
        space: spaces.Space,
        epochs: int,
        seed: int,
        setting: dict[str, Any],
    ) -> None:
        self._start, self._space, self._seed = start, space, seed
        # Strong regularization learns slowly at first, so no trial is judged before half way.
        pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=epochs // 2)
        with _quiet():
            self._study = optuna.create_study(
                storage=_storage(path), pruner=pruner, study_name=_NAME, load_if_exists=True
            )
        setting = {
            "preset": repr(start),
            "search": space,
            "epochs": epochs,
            "seed": seed,
            **setting,
        }
        setting = json.loads(json.dumps({"format": _FORMAT, **setting}))
        if self.finished():
            stored = self._study.user_attrs["setting"]
            if changed := [key for key in setting if stored.get(key) != setting[key]]:
                raise ValueError(
                    "`storage` must hold this search, but its scores come from another "
                    f"{', and another '.join(changed)}. Nothing was changed. Give each search its "
                    f"own file. Received: storage={str(path)!r}."
                )
        self._study.set_user_attr("setting", setting)
        for trial in self._study.get_trials(False, [TrialState.RUNNING]):
            self._study.tell(trial.number, state=TrialState.FAIL)

    def finished(self) -> list[optuna.trial.FrozenTrial]:
        """The trials that were scored or pruned."""
        return self._study.get_trials(False, [TrialState.COMPLETE, TrialState.PRUNED])

    def ask(self) -> tuple[optuna.Trial, Recipe]:
        """The next trial. It depends on the finished ones alone, so a kill does not change it."""
        count, space = len(self.finished()), self._space
        if count == 0:
            start = {name: getattr(self._start, name) for name in space}
            space = {k: (low, high) for k, (low, high) in space.items() if low <= start[k] <= high}
            self._study.enqueue_trial({name: start[name] for name in space})
        seed = int(np.random.SeedSequence([self._seed, count]).generate_state(1)[0])
        with _quiet():
            self._study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS,
                multivariate=True,
                group=True,
                constant_liar=False,
                seed=seed,
            )
            trial = self._study.ask(spaces.distributions(space))
        return trial, self._recipe(trial.params)

    def _recipe(self, strengths: dict[str, Any]) -> Recipe:
        """What was drawn is cut to three digits, which is finer than any search can tell apart."""
        drawn = {k: v for k, v in strengths.items() if v != getattr(self._start, k)}
        return self._start.replace(
            **{k: np.clip(float(f"{v:.3g}"), *self._space[k]) for k, v in drawn.items()}
        )

    def tell(self, trial: optuna.Trial, score: float | None) -> None:
        """Ends a trial, as pruned if it has no score."""
        state = TrialState.PRUNED if score is None else TrialState.COMPLETE
        self._study.tell(trial, score, state)

    def best(self) -> Recipe | None:
        """That with the lowest score. Of equals the earliest wins, and the preset is first."""
        scored = self._study.get_trials(False, [TrialState.COMPLETE])
        return self._recipe(min(scored, key=lambda t: t.values[0]).params) if scored else None
