"""Copies of a model's variables, in memory and in weights files."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from keras_reg import backend, files, inspection
from keras_reg.training.model import RegularizedModel

_FORMAT, _NOTE, _DIGEST = 1, "keras_reg_early_stopping", "keras_reg_digest"


class Copy:
    """The values that some variables have now."""

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._pairs = [(variable, variable.numpy()) for variable in variables]

    def assign(self) -> None:
        """Gives the variables these values again."""
        for variable, value in self._pairs:
            variable.assign(value)


@contextlib.contextmanager
def borrowed(variables: Sequence[keras.Variable]) -> Iterator[None]:
    """A context after which the variables are as before."""
    before = Copy(variables)
    try:
        yield
    finally:
        before.assign()


@contextlib.contextmanager
def _optimizers(model: keras.Model, included: bool) -> Iterator[None]:
    """Keras saves and loads each optimizer that it can reach, so those are hidden meanwhile."""
    owners = [] if included else [vars(part) for part in inspection.walk(model)]
    hidden = [(owner, owner["optimizer"]) for owner in owners if "optimizer" in owner]
    for owner, _ in hidden:
        owner["optimizer"] = None
    try:
        yield
    finally:
        for owner, optimizer in hidden:
            owner["optimizer"] = optimizer


def _digest(file: h5py.File) -> str:
    """HDF5 has no checksum on its data, so damaged weights would load without a sign."""
    digest = hashlib.sha256(file.attrs[_NOTE].encode())

    def add(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            value = np.asarray(item[()])
            digest.update(name.encode())
            digest.update(
                repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
            )

    file.visititems(add)
    return digest.hexdigest()


def read_note(path: Path) -> dict[str, Any]:
    """What `Snapshot.take` noted in a file. Raises unless the file is whole, and one of its."""
    try:
        with h5py.File(path) as file:
            if _NOTE not in file.attrs:
                raise ValueError("something else wrote it")
            if _digest(file) != file.attrs[_DIGEST]:
                raise ValueError("its checksum is wrong")
            note: dict[str, Any] = json.loads(file.attrs[_NOTE])
        if note["format"] != _FORMAT:
            raise ValueError(f"it has format {note['format']!r}")
    except (OSError, KeyError, ValueError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"{path} must hold weights from `kr.callbacks.EarlyStopping`, but it is missing, "
            f"damaged or foreign: {error}. Nothing was changed. Move it away, or choose another "
            "`filepath`."
        ) from error
    return note


class Snapshot:
    """A model at one moment of a run: in memory, in a file that `load_weights` opens, or both."""

    def __init__(
        self, model: keras.Model, run: str, path: Path | None, in_memory: bool, optimizer: bool
    ) -> None:
        self.path, self.taken = path, False
        self._model, self._run, self._optimizer = model, run, optimizer
        # Process 0 alone writes, and the others read only to resume.
        self._in_memory = in_memory or backend.process() > 0
        self._copy: Copy | None = None

    def _variables(self) -> list[keras.Variable]:
        slots = self._model.optimizer.variables if self._optimizer else []
        steps = (
            [self._model.random_states.steps] if isinstance(self._model, RegularizedModel) else []
        )
        return [*self._model.variables, *slots, *steps]

    def _signature(self) -> dict[str, Any]:
        shapes = [list(weight.shape) for weight in self._model.weights]
        return {"run": self._run, "shapes": shapes, "optimizer": self._optimizer}

    def _most_bytes(self) -> int:
        variables, layers = self._variables(), list(inspection.walk(self._model))
        sizes = (math.prod(v.shape) * (8 if "64" in v.dtype else 4) for v in variables)
        return int(sum(sizes)) + 2**13 * (len(variables) + len(layers) + 16)

    def take(self, content: Any = None) -> None:
        """Replaces it by the model as it is now, and notes `content` in the file."""
        if self.path is not None and not backend.process():
            with files.replacing(self.path) as partial:
                # HDF5 can crash the process once a write has failed.
                files.try_room(partial, self._most_bytes())
                with _optimizers(self._model, self._optimizer):
                    self._model.save_weights(partial)
                with h5py.File(partial, "r+") as file:
                    note = {"format": _FORMAT, "content": content, **self._signature()}
                    file.attrs[_NOTE] = json.dumps(note)
                    file.attrs[_DIGEST] = _digest(file)
        self._copy = Copy(self._variables()) if self._in_memory else None
        self.taken = True

    def take_from(self, other: "Snapshot", content: Any = None) -> None:
        """Replaces it by another snapshot of the model."""
        with borrowed(self._variables()):
            other.restore()
            self.take(content)

    def _check(self) -> Any:
        assert self.path is not None
        note = read_note(self.path)
        kinds = {"shapes": "another model", "run": "another run"}
        for key, kind in {**kinds, "optimizer": "another `restore_optimizer`"}.items():
            if note[key] != self._signature()[key]:
                raise ValueError(
                    f"{self.path} must hold weights from this run, but it was written with {kind}. "
                    "Nothing was changed. Give each run its own `filepath` and `backup_dir`."
                )
        return note["content"]

    def adopt(self) -> Any:
        """Takes over the file that this run wrote in another process, and returns its content."""
        content = self._check()
        if self._in_memory:
            with borrowed(self._variables()):
                self.restore()
                self._copy = Copy(self._variables())
        self.taken = True
        return content

    def restore(self) -> None:
        """Puts it into the model."""
        if self._copy is not None:
            self._copy.assign()
            return
        self._check()
        with _optimizers(self._model, self._optimizer):
            self._model.load_weights(self.path)
