"""`augmented`, and the dataset that it returns."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras

from keras_reg import checks
from keras_reg.data import sources
from keras_reg.data.steps import Steps
from keras_reg.maths import random

#: A batch as the source gave it, the label of its draws, and its step for schedules.
_Item = tuple[Any, tuple[int, int], int]


def augmented(
    source: Any,
    steps: Any,
    batch_size: int | None = None,
    seed: int | None = None,
    *,
    shuffle: bool | None = None,
    length: int | None = None,
    ignore_class: int | None = None,
) -> "AugmentedDataset":
    """Returns the batches of `source`, augmented and mixed as they are read.

    `fit` takes the result, and a loop over it gives one epoch of `(x, y[, w])` tensors.
    Each batch's draws depend on the seed, the epoch and its position alone.

    Args:
        source: Arrays as `x`, `(x, y)`, `(x, y, w)` or `{"images", "labels"}`; or a
            `tf.data.Dataset`, `PyDataset`, torch `DataLoader` or Grain dataset of such batches.
        steps: A layer or a list of layers, applied in order: ours, Keras's or your own.
            With several inputs, an item may be a dict from an input's key to its layers.
        batch_size: For arrays alone; 32 by default.
        seed: Seeds the order, and each layer that has no seed of its own.
        shuffle: Whether each epoch shuffles the samples of arrays, or the batches of a
            `PyDataset`. By default it does if there are targets.
        length: Batches in an epoch, each going on where the last stopped. By default
            an epoch is one pass, and a source that does not know its length is counted.
        ignore_class: Value of a mask where its image is filled, for layers without a
            `mask_fill_value`.
    """
    shuffle = None if shuffle is None else checks.boolean("shuffle", shuffle)
    length = None if length is None else checks.integer("length", length, 1)
    chain = Steps(steps, seed, ignore_class)
    return AugmentedDataset(sources.find(source, batch_size, shuffle), chain, length)


class AugmentedDataset(keras.utils.PyDataset):
    """What `augmented` returns.

    Attributes:
        epoch: The number of the next pass over the source. Set it to resume a run.
        source, steps: What it reads, and what it applies.
    """

    def __init__(self, source: sources.Source, steps: Steps, length: int | None) -> None:
        super().__init__()
        self.source, self.steps, self.epoch = source, steps, 0
        self._length = source.length() if length is None else length
        #: Whether an epoch is one pass over the source.
        self._restarts = length is None and self._length is not None
        self._cursor: Iterator[_Item] | None = None
        self._taken = self._ends = 0
        self._in_fit = self._epoch_begins = self._only_looked = False
        # Bad input is found here, since an error in the first step of `fit` on JAX loses weights.
        self._augment(next(self._stream()))
        self.epoch = 0

    @property
    def num_batches(self) -> int | None:
        """Batches in an epoch, or `None` if the source never ends."""
        if self._epoch_begins:
            self._drop(again=self._only_looked)
        return self._length

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The source never ends. Pass `length` to `kr.data.augmented`.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def _refuse_workers(self, value: Any) -> None:
        raise ValueError(
            "Give `workers` and `use_multiprocessing` to the source. The augmentation runs in this "
            "process, in order, on the backend's own threads."
        )

    workers = property(lambda self: 1, _refuse_workers)
    use_multiprocessing = property(lambda self: False, _refuse_workers)

    def _stream(self) -> Iterator[_Item]:
        """Pass after pass over the source."""
        steps = itertools.count(self.epoch * (self._length or 0))
        while True:
            epoch, index = self.epoch, -1
            self.epoch += 1
            order = random.child_seed(self.steps.seed, ("order", epoch))
            for index, data in enumerate(self.source.read(epoch, order)):
                yield data, (epoch, index), next(steps)
            if index < 0:
                raise ValueError("`source` must hold at least one batch. Received: none.")

    def _augment(self, item: _Item) -> Any:
        data, label, step = item
        return keras.utils.pack_x_y_sample_weight(*self.steps(sources.as_batch(data), label, step))

    def _take(self) -> _Item:
        self._cursor = self._cursor or self._stream()
        item = next(self._cursor)
        self._taken += 1
        if self._restarts and self._taken == self._length:
            self._drop()
        return item

    def _drop(self, again: bool = False) -> None:
        """Ends the present pass. With `again`, the next one repeats its draws."""
        if self._restarts and self._cursor is not None:
            self._cursor, self._taken, self.epoch = None, 0, self.epoch - again

    def __iter__(self) -> Iterator[Any]:
        stream = self._stream() if self._restarts else iter(self._take, None)
        return map(self._augment, itertools.islice(stream, self._length))

    # Keras asks for batches by index, in any order, which a stream cannot follow. So within its
    # epochs each request gets the next batch. Under `steps_per_epoch` a pass spans several epochs;
    # Keras starts a new one by reading `num_batches` between `on_epoch_begin` and a request.

    def on_epoch_begin(self) -> None:
        # A pass that Keras only looked into, to learn shapes, has not used up its draws.
        self._only_looked = not self._in_fit or self._ends < 2
        self._in_fit, self._epoch_begins, self._ends = True, True, 0

    def on_epoch_end(self) -> None:
        self._in_fit = self._in_fit and self._cursor is not None
        self._epoch_begins, self._ends = False, self._ends + 1

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        if self._length is not None and not 0 <= index < self._length:
            raise IndexError(f"`index` must be in [0, {self._length}). Received: index={index}.")
        self._epoch_begins = False
        if self._restarts and not self._in_fit:
            if index < self._taken:
                self._drop(again=True)
            for _ in range(index - self._taken):
                self._take()
        spread = keras.distribution.distribution()
        if self._in_fit and getattr(spread, "auto_shard_dataset", False):
            # Keras asks each process for its share of the indices.
            count = getattr(spread, "num_data_shards", 1)
            for _ in range((spread.data_shard_id - self._taken) % count):
                self._take()
        batch = self._augment(self._take())
        return batch if isinstance(batch, tuple) else (batch,)
