"""Where early stopping keeps its progress and weights, and how it finds them again."""

import dataclasses
import uuid
from pathlib import Path
from urllib.parse import quote

import keras

from keras_reg import backend
from keras_reg.callbacks import snapshots
from keras_reg.callbacks.progress import Evaluation, Progress
from keras_reg.callbacks.siblings import Backup
from keras_reg.callbacks.snapshots import Snapshot
from keras_reg.optimizers import state

SUFFIX = ".weights.h5"


def _beside(path: Path | None, suffix: str) -> Path | None:
    return path and path.with_name(path.name.removesuffix(SUFFIX) + suffix)


class Storage:
    """The progress, best weights and initial weights of a run that begins or resumes at `epoch`.

    It goes on from `previous`, the callback's last run, if that began earlier and had the
    same model and optimizer.
    """

    def __init__(
        self,
        model: keras.Model,
        monitor: str,
        epoch: int,
        batch_size: int | None,
        filepath: Path | None,
        backup: Backup | None,
        with_optimizer: bool,
        previous: "Storage | None",
    ) -> None:
        self.model, in_backup = model, _in_backup(monitor, filepath, backup)
        self._optimizer = model.optimizer
        if previous is not None and not previous.leads_to(model, epoch):
            previous = None
        # Progress lasts as long as the backup, or without one until the run has ended.
        self._outlives_run = in_backup is not None
        self._path = _beside(in_backup or filepath, ".progress.json")
        path = filepath or in_backup
        if self._path and self._path.exists() and (in_backup or epoch):
            self.progress, self.resumed = Progress.read(self._path), True
        elif previous is not None:
            self.progress = dataclasses.replace(previous.progress, evaluations=[])
            self.resumed = False
        else:
            rates = [float(rate.numpy()) for rate in state.learning_rates(model)]
            self.progress = Progress(uuid.uuid4().hex, monitor, epoch, batch_size, rates)
            self.resumed = False
        run, in_memory = self.progress.run, filepath is None
        self.best = Snapshot(model, run, path, in_memory, with_optimizer)
        self.initial = Snapshot(model, run, _beside(path, f".initial{SUFFIX}"), in_memory, False)
        if self.resumed:
            self._resume(monitor, epoch)
            return
        for snapshot in (self.best, self.initial):
            if snapshot.path and snapshot.path.exists():
                snapshots.read_note(snapshot.path)  # What is not ours is never overwritten.
        if previous is not None:
            for new, old in ((self.initial, previous.initial), (self.best, previous.best)):
                if old.taken:
                    new.take_from(old, self.progress.best if new is self.best else None)
        elif model.built:  # TensorFlow makes the weights of an unbuilt model within its first step.
            self.initial.take()
        self.save()

    def leads_to(self, model: keras.Model, epoch: int) -> bool:
        """Whether a `fit` of `model` that begins at `epoch` goes on with this run."""
        same = model is self.model and model.optimizer is self._optimizer
        return same and epoch > self.progress.first_epoch

    def _resume(self, monitor: str, epoch: int) -> None:
        progress = self.progress
        if progress.monitor != monitor:
            raise ValueError(
                f"`monitor` must be {progress.monitor!r}, as in the run that {self._path} holds. "
                f"Delete that file to count afresh. Received: monitor={monitor!r}."
            )
        progress.rewind(epoch, state.iterations(self.model))
        if self.initial.path and self.initial.path.exists():
            self.initial.adopt()
        assert self.best.path is not None
        # The weights are written first, so their file knows best.
        exists = self.best.path.exists()
        if progress.best or (exists and snapshots.read_note(self.best.path)["run"] == progress.run):
            progress.best = Evaluation(*self.best.adopt())

    def save(self) -> None:
        """Writes the progress, if it has a file."""
        if self._path and not backend.process():
            self.progress.write(self._path)

    def close(self) -> None:
        """Marks the run as ended."""
        if self._path and not (self._outlives_run or backend.process()):
            self._path.unlink(missing_ok=True)


def _in_backup(monitor: str, filepath: Path | None, backup: Backup | None) -> Path | None:
    """The path of the best weights within a backup's folder."""
    if backup is None or (filepath and not backup.is_local):
        return None
    if not backup.is_local:
        raise ValueError(
            f"Beside a backup in {backup.callback.backup_dir}, EarlyStopping needs a local "
            "`filepath` to resume from. Received: filepath=None."
        )
    if filepath and filepath.resolve().is_relative_to(backup.folder.resolve()):
        raise ValueError(
            f"`filepath` must lie outside {backup.folder}, which BackupAndRestore deletes. "
            f"Received: filepath={str(filepath)!r}."
        )
    return backup.folder / f"best_{quote(monitor, safe='')}{SUFFIX}"
