"""Early stopping."""

import contextlib
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras

from keras_reg import checks
from keras_reg.callbacks import monitors, siblings, snapshots
from keras_reg.callbacks.counting import Counting
from keras_reg.callbacks.interrupts import Interrupt
from keras_reg.callbacks.progress import Evaluation, Outcome, Rule
from keras_reg.callbacks.storage import SUFFIX, Storage
from keras_reg.optimizers import state


class EarlyStopping(Counting):
    """Stops when a result no longer improves, and ends with the best weights that were seen.

    They are restored whether or not patience ran out, and on Ctrl-C. A result that is
    not finite stops training at once. Beside `BackupAndRestore`, it resumes with it.

    Args:
        monitor: Name of the result in the logs.
        min_delta: How much a result must gain on the last improvement to count as
            one. It governs patience alone: the best result is restored in any case.
        patience: Evaluations without improvement after which training stops.
        verbose: Whether to print `outcome`. By default it does unless `fit` is silent.
        mode: `"min"`, `"max"`, or `"auto"` to take the direction from the metric.
        baseline: Patience is renewed only by results better than this.
        restore_best_weights: Whether to restore the best weights.
        start_from_epoch: Number of warm-up epochs, whose results are not compared.
        filepath: A `.weights.h5` file that holds the best weights, in place of memory.
        restore_optimizer: Whether to restore the optimizer's state with them.
        every_n_steps: Evaluate after every so many batches, and not after each epoch.
        validation_data: What to evaluate on then: `(x, y[, w])` or a dataset.
        max_gap: Also stop once validation is worse than training by more than this.
        train_data: Clean training data on which to measure that, in place of the logs.
        batch_size: For evaluating those two, if they are arrays.

    Attributes:
        outcome: After a run, why it ended and what was restored.
        best: The best result, or `None`.
        best_epoch: Its epoch, counted from 0.
        stopped_epoch: The epoch at which it stopped, or 0 if it did not.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int | str = "auto",
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = True,
        start_from_epoch: int = 0,
        *,
        filepath: str | os.PathLike[str] | None = None,
        restore_optimizer: bool = False,
        every_n_steps: int | None = None,
        validation_data: Any = None,
        max_gap: float | None = None,
        train_data: Any = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(every_n_steps)
        self.monitor, self.mode, self.verbose = monitor, mode, verbose
        self.min_delta = abs(checks.number("min_delta", min_delta))
        self.patience = checks.integer("patience", patience, 0)
        self.baseline = None if baseline is None else checks.number("baseline", baseline)
        self.restore_best_weights = checks.boolean("restore_best_weights", restore_best_weights)
        self.start_from_epoch = checks.integer("start_from_epoch", start_from_epoch, 0)
        self.restore_optimizer = checks.boolean("restore_optimizer", restore_optimizer)
        if restore_optimizer and not restore_best_weights:
            raise checks.invalid("restore_optimizer", "False without `restore_best_weights`", True)
        if filepath is not None and (
            not str(filepath).endswith(SUFFIX) or re.search(r"://|\{.*\}", str(filepath))
        ):
            expected = f'a local path without placeholders that ends in "{SUFFIX}"'
            raise checks.invalid("filepath", expected, filepath)
        self.filepath = None if filepath is None else Path(filepath).expanduser().absolute()
        self.max_gap = None if max_gap is None else checks.number("max_gap", max_gap, "[0, inf)")
        self._monitor = monitors.Monitor(
            monitor, mode, self.every_n_steps, validation_data, self.max_gap, train_data, batch_size
        )
        self._reset(None, None)

    def _reset(self, previous: Storage | None, batch_size: int | None) -> None:
        self._previous, self._batch_size = previous, batch_size
        self.outcome: Outcome | None = None
        self.stopped_epoch = 0
        #: The progress and weights of the last run.
        self.storage: Storage | None = None
        self._rule = Rule(
            self.patience, self.min_delta, self.baseline, self.max_gap, self.start_from_epoch
        )
        self._stop: tuple[str, Evaluation] | None = None
        self._evaluated: snapshots.Copy | None = None
        self._at_stop: snapshots.Copy | None = None
        self._unevaluated: list[str] | None = None
        self._interrupt = Interrupt()
        self._backup: siblings.Backup | None = None
        self._swaps: list[keras.callbacks.Callback] = []

    @property
    def _best(self) -> Evaluation | None:
        return self.storage.progress.best if self.storage else None

    @property
    def best(self) -> float | None:
        """The best result, or `None`."""
        return self._best.value if self._best else None

    @property
    def best_epoch(self) -> int:
        """The epoch of the best result, counted from 0."""
        return self._best.epoch if self._best else 0

    @property
    def wait(self) -> int:
        """Evaluations since the last improvement."""
        return self._rule.wait

    def restore(self) -> None:
        """Gives the model the best weights of the last run, also after an error ended that."""
        if self.storage is None or not self.storage.best.taken:
            raise ValueError("EarlyStopping has no weights to restore: it has kept no result yet.")
        self.storage.best.restore()
        # As after any `fit`. On JAX, Keras also copies the averages back after an interrupt.
        for weight, average in state.averages(self.model):
            average.assign(weight.numpy())

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        # Here, since the backup is read in `on_train_begin`, which may come before ours.
        backup = siblings.Backup.among(siblings.caller()[0])
        if backup is not None and backup.is_local:
            backup.recover()

    def on_train_begin(self, logs: Any = None) -> None:
        callbacks, fit = siblings.caller()
        self._reset(self.storage or self._previous, siblings.batch_size(fit))
        self._monitor.check(self.model)
        self._swaps = siblings.of_kind(callbacks, keras.callbacks.SwapEMAWeights)
        self._backup = siblings.Backup.among(callbacks)
        if self._backup is not None and self in siblings.of_kind(callbacks, EarlyStopping):
            self._backup.follow(self, callbacks)
        if fit is not None and self.restore_best_weights:
            self._interrupt.listen(fit)

    def _open(self, epoch: int) -> Storage:
        """Begins or resumes the run. Only its first epoch tells which."""
        if self.storage is None:
            where = (self.filepath, self._backup, self.restore_optimizer, self._previous)
            self.storage = Storage(self.model, self.monitor, epoch, self._batch_size, *where)
            progress, self._previous = self.storage.progress, None
            self.count_from(epoch, progress.ends[-1] if progress.ends else 0)
            for evaluation in progress.evaluations:
                self._judge(evaluation, progress.sign)
            if self._stop and not (self.restore_best_weights and self._best):
                # It was killed after it had stopped, and Keras takes one step in any case.
                self._at_stop = snapshots.Copy(self.model.variables)
        return self.storage

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._open(epoch)
        self.count_from(epoch, self.step)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._interrupt.pending:
            self._finish("interrupt")
            raise KeyboardInterrupt

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._interrupt.pending and self.outcome is None:
            self.on_train_batch_begin(batch)
        # By the end of the epoch, the averages that are being evaluated are swapped out again.
        if batch == 0 and self._swaps and self.every_n_steps is None and self.outcome is None:
            self._evaluated = snapshots.Copy(self.model.trainable_weights)

    @contextlib.contextmanager
    def _as_evaluated(self) -> Iterator[None]:
        """A context in which the model has the weights that validation sees."""
        if self._evaluated is not None:
            with snapshots.borrowed(self.model.trainable_weights):
                self._evaluated.assign()
                yield
        elif self._swaps and self.every_n_steps and self._monitor.validates:
            with snapshots.borrowed(self.model.trainable_weights):
                for weight, average in state.averages(self.model):
                    weight.assign(average.numpy())
                yield
        else:
            yield

    def on_interval(self, logs: Mapping[str, Any]) -> None:
        self._consider(logs)
        self._open(self.epoch).save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        storage, logs = self._open(epoch), logs or {}
        self.epoch = epoch
        if self.every_n_steps is None and self._monitor.may_come_later(logs):
            self._unevaluated = sorted(logs)
        elif self.every_n_steps is None:
            self._consider(logs)
        self._evaluated = None
        storage.progress.ends.append(self.step)
        storage.save()

    def _consider(self, logs: Mapping[str, Any]) -> None:
        if self._stop:
            return
        storage = self._open(self.epoch)
        progress = storage.progress
        with self._as_evaluated():
            value, training = self._monitor.read(self.model, logs)
            sign = progress.sign = progress.sign or self._monitor.sign(self.model)
            gap = None if training is None else sign * (value - training)
            evaluation = Evaluation(self.epoch, self.step, state.iterations(self.model), value, gap)
            counts = math.isfinite(value) and self.epoch >= self.start_from_epoch
            if counts and (progress.best is None or sign * value < sign * progress.best.value):
                if self.restore_best_weights or storage.best.path:
                    storage.best.take(evaluation)
                progress.best = evaluation
        progress.evaluations.append(evaluation)
        self._judge(evaluation, sign)

    def _judge(self, evaluation: Evaluation, sign: int) -> None:
        reason = None if self._stop else self._rule(evaluation, sign)
        if reason is not None:
            self._stop, self.stopped_epoch = (reason, evaluation), evaluation.epoch
            self.model.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        storage = self._open(self.params.get("epochs", 0))
        seen = storage.progress.evaluations
        if self.every_n_steps and logs and self.step > (seen[-1].step if seen else 0):
            stop = self._stop, self.stopped_epoch
            self._consider({k: v for k, v in logs.items() if not k.startswith("val_")})
            self._stop, self.stopped_epoch = stop  # It has ended in any case.
        self._finish(self._stop[0] if self._stop else "ended")
        if self._interrupt.pending:
            raise KeyboardInterrupt
        storage.close()
        if not seen and self._unevaluated is not None:
            raise ValueError(
                f"{self._monitor.missing(self._unevaluated)} No validation ran in `fit`."
            )

    def _finish(self, reason: str) -> None:
        restored = self._best if self.restore_best_weights else None
        try:
            if restored:
                self.restore()
            elif self._at_stop:
                self._at_stop.assign()
        finally:
            self._interrupt.release()
        if self._backup is not None:
            siblings.forget_resumed_epoch(self.model)
        epoch, step = (restored.epoch, restored.step) if restored else (None, None)
        self.outcome = Outcome(reason, epoch, step, f"{self._why(reason)} {self._what()}")
        if getattr(self.model, "history", None) is not None:
            self.model.history.early_stopping = self.outcome
        if reason == "not_finite":
            warnings.warn(str(self.outcome), stacklevel=2)
        elif self.params.get("verbose") if self.verbose == "auto" else self.verbose:
            # A progress bar is still on its line.
            print("\n" * (reason == "interrupt"), self.outcome, sep="")

    def _when(self, epoch: int, step: int) -> str:
        return f"epoch {epoch + 1}" + (f", step {step}" if self.every_n_steps else "")

    def _why(self, reason: str) -> str:
        if self._stop is None or reason == "interrupt":
            verb = "was interrupted in" if reason == "interrupt" else "ended after"
            return f"Training {verb} {self._when(self.epoch, self.step)}."
        last, plural = self._stop[1], "s" * (self.wait != 1)
        cause = {
            "patience": f"did not improve in {self.wait} evaluation{plural}",
            "gap": f"is worse than training by {last.gap or 0:.4g}",
            "not_finite": f"is {last.value}",
        }[reason]
        return f"Stopped at {self._when(last.epoch, last.step)}: {self.monitor} {cause}."

    def _what(self) -> str:
        if self._best is None and self.epoch < self.start_from_epoch:
            return f"Kept the last weights, since `start_from_epoch` is {self.start_from_epoch}."
        if self._best is None:
            return "No finite result exists to restore."
        best = f"{self._when(self._best.epoch, self._best.step)} ({self.monitor} {self.best:.4g})"
        if not self.restore_best_weights:
            return f"Kept the last weights; the best was {best}."
        return f"Restored the weights{' and optimizer' * self.restore_optimizer} of {best}."
