"""Reads the history of a `fit`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_reg import checks
from keras_reg.callbacks.progress import Outcome
from keras_reg.data.held_out import Array


class Curves(NamedTuple):
    """The results that are one number an epoch, and what early stopping made of them."""

    results: Mapping[str, Array]
    epochs: Sequence[int]
    outcome: Outcome | None

    @classmethod
    def of(cls, history: Any) -> "Curves":
        """From what `fit` returns, or its `history` dict."""
        logs = getattr(history, "history", history)
        if not isinstance(logs, Mapping):
            raise checks.invalid("history", "what `fit` returned, or its `history` dict", history)
        results = {k: np.array(v, "float64") for k, v in logs.items() if np.ndim(v) == 1 and len(v)}
        epochs = getattr(history, "epoch", None) or range(
            max(map(len, results.values()), default=0)
        )
        return cls(results, epochs, getattr(history, "early_stopping", None))

    @property
    def restored(self) -> int | None:
        """The epoch whose weights were restored, counted from 0."""
        return self.outcome.restored_epoch if self.outcome else None

    def points(self, name: str) -> tuple[Array, Array]:
        """The epochs and values of a result. Keras does not log which epochs were validated."""
        values, epochs = self.results[name], np.array(self.epochs)
        for every in range(1, epochs[-1] + 2):
            if len(validated := epochs[(epochs + 1) % every == 0]) == len(values):
                return validated, values
        return np.linspace(epochs[0], epochs[-1], len(values)), values

    def trend(self) -> tuple[float, bool]:
        """By what share the validation loss is over its best, and whether it was still falling."""
        if "val_loss" not in self.results:
            return 0.0, False
        epochs, values = self.points("val_loss")
        if self.restored is not None:
            values = values[epochs <= self.restored]
        values = values[np.isfinite(values)]
        if not len(values) or values.min() <= 0:
            return 0.0, False
        earlier = values[: -max(len(values) // 5, 1)].min(initial=np.inf)
        falling = len(values) == len(epochs) and values[-1] < 0.98 * earlier
        return float(values[-1] / values.min() - 1), bool(falling)
