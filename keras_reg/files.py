"""Writes files so that a kill or a full disk leaves the last whole copy."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path` in one step."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # One name for each target, so that kills leave no more than one behind.
    partial = path.with_name(f".partial.{path.name}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def try_room(path: Path, size: int) -> None:
    """Fills a file with zeros, to raise `OSError` if `size` bytes do not fit."""
    with path.open("wb") as file:
        for start in range(0, size, 2**24):
            file.write(bytes(min(size - start, 2**24)))
