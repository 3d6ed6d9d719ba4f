"""Callbacks."""

import math
import warnings
from typing import Any

import keras

from keras_reg import checks

__all__ = ["EarlyStopping"]


class EarlyStopping(keras.callbacks.Callback):
    """Stops when a result no longer improves, and ends with the best weights that were seen.

    The best weights are restored whether or not patience ran out. A result
    that is not finite stops training at once, and is never the best.

    Args:
        monitor: Name of the result in the logs.
        min_delta: How much a result must gain on the last improvement to count as
            one. It governs patience alone: the best result is restored in any case.
        patience: Evaluations without improvement after which training stops.
        verbose: If 1, print the epochs at which it stopped and that it restored.
        mode: `"min"`, `"max"`, or `"auto"` to take the direction from the metric.
        baseline: Patience is renewed only by results better than this.
        restore_best_weights: Whether to restore the best weights.
        start_from_epoch: Number of warm-up epochs, whose results are not compared.

    Attributes:
        best: The best result, or `None`.
        best_epoch: Its epoch, counted from 0.
        stopped_epoch: The epoch at which it stopped, or 0 if it did not.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = True,
        start_from_epoch: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(monitor, str):
            raise checks.invalid("monitor", 'the name of a result, such as "val_loss"', monitor)
        self.monitor = monitor
        self.min_delta = abs(checks.number("min_delta", min_delta))
        self.patience = checks.integer("patience", patience, 0)
        self.verbose = verbose
        self.mode = checks.choice("mode", mode, ("auto", "min", "max"))
        self.baseline = None if baseline is None else checks.number("baseline", baseline)
        self.restore_best_weights = checks.boolean("restore_best_weights", restore_best_weights)
        self.start_from_epoch = checks.integer("start_from_epoch", start_from_epoch, 0)
        self.on_train_begin()

    def on_train_begin(self, logs: Any = None) -> None:
        self.best: float | None = None
        self.best_weights: list[Any] | None = None
        self.best_epoch = self.stopped_epoch = self.wait = 0
        self._sign = 0  # Makes lower better; known from the first evaluation on.
        self._to_beat = math.inf
        self._unevaluated: list[str] | None = None

    def _find_sign(self) -> int:
        if self.mode != "auto":
            return 1 if self.mode == "min" else -1
        if self.monitor.endswith("loss"):
            return 1
        # A metric's direction is private to Keras, so ask its callback which of 0 and 1 is better.
        stock = keras.callbacks.EarlyStopping(self.monitor, patience=2)
        stock.set_model(self.model)
        for value in (0, 1):
            stock.on_epoch_end(value, {self.monitor: float(value)})
        return -1 if stock.best else 1

    def _missing(self, names: list[str]) -> str:
        return (
            f"`monitor` must be one of the logged results: {', '.join(names)}. "
            f"Received: monitor={self.monitor!r}."
        )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs = logs or {}
        if self.monitor not in logs:
            if not self.monitor.startswith("val_") or any(k.startswith("val_") for k in logs):
                raise ValueError(self._missing(sorted(logs)))
            # Under `validation_freq`, an evaluation may yet come.
            self._unevaluated = sorted(logs)
            return
        self._sign = self._sign or self._find_sign()
        value = float(logs[self.monitor])
        if not math.isfinite(value):
            outcome = "No finite result exists to restore."
            if self.best is not None:
                outcome = f"The best epoch was {self.best_epoch + 1}."
            warnings.warn(
                f"Training stops: {self.monitor} is {value} at epoch {epoch + 1}. {outcome}",
                stacklevel=2,
            )
            self._stop(epoch)
        elif epoch >= self.start_from_epoch:
            self._compare(epoch, value)

    def _compare(self, epoch: int, value: float) -> None:
        score = self._sign * value
        if self.best is None or score < self._sign * self.best:
            self.best, self.best_epoch = value, epoch
            if self.restore_best_weights:
                self.best_weights = self.model.get_weights()
        self.wait += 1
        if score < self._to_beat - self.min_delta:
            self._to_beat = score
            if self.baseline is None or score < self._sign * self.baseline - self.min_delta:
                self.wait = 0
        elif self.wait >= self.patience:
            self._stop(epoch)

    def _stop(self, epoch: int) -> None:
        self.stopped_epoch = epoch
        self.model.stop_training = True
        if self.verbose:
            print(f"Epoch {epoch + 1}: early stopping.")

    def on_train_end(self, logs: Any = None) -> None:
        if not self._sign and self._unevaluated is not None:
            raise ValueError(f"{self._missing(self._unevaluated)} No validation ran in `fit`.")
        if self.best_weights is not None:
            self.model.set_weights(self.best_weights)
            if self.verbose:
                print(f"Restored the weights of epoch {self.best_epoch + 1}.")
