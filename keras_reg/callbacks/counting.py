"""The base of callbacks that act after each epoch, or after every so many steps."""

from typing import Any

import keras

from keras_reg import checks


class Counting(keras.callbacks.Callback):
    """Abstract. Counts the batches of a run in `step`."""

    def __init__(self, every_n_steps: int | None) -> None:
        super().__init__()
        self.params: dict[str, Any] = {}
        self.every_n_steps = (
            None if every_n_steps is None else checks.integer("every_n_steps", every_n_steps, 1)
        )
        self.count_from(0, 0)

    @property
    def async_safe(self) -> bool:
        """Counting alone need not make Keras wait for the device after each step."""
        own = type(self).on_train_batch_end is Counting.on_train_batch_end
        return own and self.every_n_steps is None

    def count_from(self, epoch: int, step: int) -> None:
        """Begins an epoch that follows `step` batches."""
        self.epoch = epoch
        self.step = self._before_epoch = step

    def on_interval(self, logs: dict[str, Any]) -> None:
        """Called after every `every_n_steps` batches."""
        raise NotImplementedError

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Under `steps_per_execution`, the last call of an epoch can name a batch past its end.
        step = self._before_epoch + min(batch + 1, self.params.get("steps") or batch + 1)
        every = self.every_n_steps
        due = every is not None and step // every > self.step // every
        if step > self.step:  # Keras's threads can come out of order.
            self.step = step
        if due:
            self.on_interval(logs or {})
