"""Works beside the other callbacks of a `fit`, above all `BackupAndRestore`."""

import inspect
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import keras

from keras_reg import backend
from keras_reg.data import sources

_BACKUP_FILES = ("latest.weights.h5", "training_metadata.json")


def caller() -> tuple[keras.callbacks.CallbackList | None, FrameType | None]:
    """The list that is calling a callback's hook, and the frame that called the list.

    Keras tells a callback nothing of the others, but their list is on the stack.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        owner = frame.f_locals.get("self") if frame.f_code.co_argcount else None
        if isinstance(owner, keras.callbacks.CallbackList):
            return owner, frame.f_back
        if isinstance(owner, keras.Model):
            break
    return None, None


def batch_size(fit: FrameType | None) -> int | None:
    """The size of the batches into which a running `fit` cuts arrays, if it has arrays."""
    given = fit.f_locals if fit else {}
    return int(given.get("batch_size") or 32) if sources.is_arrays(given.get("x")) else None


def of_kind(callbacks: keras.callbacks.CallbackList | None, kind: type) -> list[Any]:
    """The callbacks of a class."""
    return [c for c in (callbacks.callbacks if callbacks else ()) if isinstance(c, kind)]


def forget_resumed_epoch(model: keras.Model) -> None:
    """After resuming once, Keras begins every later `fit` of the model at that same epoch.

    Only a backup can set that epoch, so this has it read one that says 0.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _BACKUP_FILES[1]).write_text('{"epoch": 0}')
        backup = keras.callbacks.BackupAndRestore(folder)
        backup.set_model(model)
        backup.on_train_begin()


class _AtEpochEnd(keras.callbacks.Callback):
    def __init__(self, action: Callable[[int], None]) -> None:
        super().__init__()
        self.action = action

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.action(epoch)


class Backup:
    """A `BackupAndRestore` whose files change in one step.

    Keras overwrites them in place, so a kill at that moment would leave nothing to resume from.
    """

    def __init__(self, callback: keras.callbacks.BackupAndRestore) -> None:
        self.callback, self.folder = callback, Path(callback.backup_dir)
        self._flag = self.folder / "being_written"
        self._files = [(self.folder / name, self.folder / f"{name}.old") for name in _BACKUP_FILES]

    @classmethod
    def among(cls, callbacks: keras.callbacks.CallbackList | None) -> "Backup | None":
        """The one in a list, if there is one."""
        return next(map(cls, of_kind(callbacks, keras.callbacks.BackupAndRestore)), None)

    @property
    def is_local(self) -> bool:
        """Whether its folder is a path, and not a URL."""
        return "://" not in str(self.callback.backup_dir)

    def follow(self, leader: Any, callbacks: keras.callbacks.CallbackList) -> None:
        """Makes it save after `leader` has, and delete its folder after `leader` has read it."""
        order = [c for c in callbacks.callbacks if not isinstance(c, _AtEpochEnd)]
        place = max(order.index(leader), order.index(self.callback))
        saving = [self.callback]
        if self.is_local and self.callback.save_freq == "epoch":
            saving = [_AtEpochEnd(self._set_aside), self.callback, _AtEpochEnd(self._commit)]
        order.remove(self.callback)
        for swap in order[:place]:
            if isinstance(swap, keras.callbacks.SwapEMAWeights):
                # It has swapped the averages in, and a resumed run would not swap them out.
                saving = [_AtEpochEnd(swap.on_epoch_begin), *saving, _AtEpochEnd(swap.on_epoch_end)]
        saving = [] if backend.process() else saving  # The others would write the same files.
        # A new list, so that the hook which is running now goes on in the user's order.
        callbacks.callbacks = [*order[:place], *saving, *order[place:]]

    def _set_aside(self, epoch: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for file, old in self._files:
            if file.exists():
                file.replace(old)
        self._flag.touch()

    def _commit(self, epoch: int) -> None:
        self._flag.unlink()
        for _, old in self._files:
            old.unlink(missing_ok=True)

    def recover(self) -> None:
        """Undoes a save that was cut short. Other processes wait for process 0 to do so."""
        if not backend.process():
            self._recover()
        backend.agreed(0.0)

    def _recover(self) -> None:
        if self._flag.exists():
            for file, _ in self._files:
                file.unlink(missing_ok=True)
            self._flag.unlink()
        for file, old in self._files:
            if old.exists() and not file.exists():
                old.replace(file)
