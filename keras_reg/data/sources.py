"""Reads batches from each kind of source, without importing the framework it belongs to."""

import collections
import itertools
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_reg import checks
from keras_reg.layers import batches, masks
from keras_reg.layers.batches import Batch

_MOST_TO_COUNT = 100_000
# tf.data's cardinalities.
_INFINITE, _UNKNOWN = -1, -2


class Source(NamedTuple):
    """Something that can be read again and again."""

    #: One pass over its batches, given its number and the seed of their order.
    read: Callable[[int, int], Iterator[Any]]
    #: The batches in a pass, or `None` if it never ends. Finding out may take a pass.
    length: Callable[[], int | None]


def as_batch(data: Any) -> Batch:
    """Any spelling of a batch, with NumPy arrays for what the backend cannot take."""
    batch, _ = batches.read("kr.data.augmented", data)

    def convert(part: Any) -> Any:
        if isinstance(part, list) and part and all(isinstance(v, numbers.Number) for v in part):
            return np.asarray(part)
        return masks.each(lambda _, v: v if keras.ops.is_tensor(v) else np.asarray(v), part)

    batch = Batch(*map(convert, batch))
    if isinstance(data, Mapping) and data.keys() == {"images", batches.MASKS}:
        batch = batch._replace(y=batch.y[batches.MASKS])  # As a model with one output takes it.
    batches.check_rows(batch)
    return batch


def is_arrays(source: Any) -> bool:
    """Whether a source is arrays of samples, and not something that yields batches."""
    return isinstance(source, tuple | list | dict) or hasattr(source, "shape")


def find(source: Any, batch_size: int | None, shuffle: bool | None) -> Source:
    """Wraps arrays, a PyDataset, a tf.data.Dataset, or any other iterable of batches."""
    if is_arrays(source):
        return _arrays(as_batch(source), 32 if batch_size is None else batch_size, shuffle)
    if not isinstance(source, Iterable) or isinstance(source, Iterator | str):
        expected = "arrays, a tf.data.Dataset, a PyDataset, a torch DataLoader or a Grain dataset"
        raise checks.invalid("source", expected, source)
    if batch_size is not None:
        expected = f"None for a {type(source).__name__}, which must yield batches itself"
        raise checks.invalid("batch_size", expected, batch_size)
    if isinstance(source, keras.utils.PyDataset):
        return _py_dataset(source, shuffle)
    if shuffle:
        expected = f"None for a {type(source).__name__}, which must shuffle itself"
        raise checks.invalid("shuffle", expected, shuffle)

    def read(epoch: int, seed: int) -> Iterator[Any]:
        # Without this, a DistributedSampler repeats its order.
        if hasattr(getattr(source, "sampler", None), "set_epoch"):
            source.sampler.set_epoch(epoch)  # type: ignore[attr-defined]
        return iter(source)

    return Source(read, lambda: _length(source))


def _length(source: Any) -> int | None:
    try:
        length = int(source.cardinality()) if hasattr(source, "cardinality") else len(source)
    except TypeError:
        length = _UNKNOWN
    if length == _UNKNOWN:
        length = sum(1 for _ in itertools.islice(source, _MOST_TO_COUNT + 1))
        if length > _MOST_TO_COUNT:
            expected = f"given for a source of unknown length with over {_MOST_TO_COUNT} batches"
            raise checks.invalid("length", expected, None)
    # Grain gives the largest length there is to a dataset that repeats, less what it batches.
    return None if length == _INFINITE or length > sys.maxsize**0.5 else length


def _order(count: int, seed: int, shuffle: bool) -> np.ndarray[Any, Any]:
    return np.random.default_rng(seed).permutation(count) if shuffle else np.arange(count)


def _arrays(data: Batch, batch_size: int, shuffle: bool | None) -> Source:
    size = checks.integer("batch_size", batch_size, 1)
    arrays = masks.each(
        lambda _, v: keras.ops.convert_to_numpy(v) if keras.ops.is_tensor(v) else v, tuple(data)
    )
    count = len(keras.tree.flatten(arrays)[0])

    def read(epoch: int, seed: int) -> Iterator[Any]:
        order = _order(count, seed, data.y is not None if shuffle is None else shuffle)
        for rows in np.split(order, range(size, count, size)):
            yield masks.each(lambda _, v, rows=rows: v[rows], arrays)  # type: ignore[misc]

    return Source(read, lambda: -(-count // size))


_adopted: list[keras.utils.PyDataset] = []


def _adopt(source: keras.utils.PyDataset) -> None:
    _adopted[:] = [source]


def _from_adopted(index: int) -> Any:
    return _adopted[0][index]


def _prefetched(source: keras.utils.PyDataset, order: Iterable[int]) -> Iterator[Any]:
    """The batches in `order`, loaded by as many workers as the dataset asks for."""
    pool: Executor
    if source.use_multiprocessing and source.workers > 0:
        pool = ProcessPoolExecutor(source.workers, initializer=_adopt, initargs=(source,))
        load = _from_adopted
    elif source.workers > 1:
        pool, load = ThreadPoolExecutor(source.workers), source.__getitem__
    else:
        yield from (source[index] for index in order)
        return
    pending = (pool.submit(load, index) for index in order)
    try:
        queue = collections.deque(itertools.islice(pending, max(source.max_queue_size, 1)))
        while queue:
            queue.extend(itertools.islice(pending, 1))
            yield queue.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _py_dataset(source: keras.utils.PyDataset, shuffle: bool | None) -> Source:
    if shuffle is None:
        shuffle = bool(source.num_batches) and as_batch(source[0]).y is not None

    def read(epoch: int, seed: int) -> Iterator[Any]:
        source.on_epoch_begin()
        count = source.num_batches
        order = itertools.count() if count is None else _order(count, seed, shuffle).tolist()
        try:
            yield from _prefetched(source, order)
        finally:
            source.on_epoch_end()

    return Source(read, lambda: source.num_batches)
