"""Gets the result that early stopping watches, from the logs or by evaluating."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras

from keras_reg import backend, checks
from keras_reg.callbacks import snapshots
from keras_reg.data import sources
from keras_reg.metrics import ExpectedCalibrationError
from keras_reg.training.model import RegularizedModel


def _checked(name: str, data: Any) -> Any:
    if data is None:
        return None
    arrays = isinstance(data, tuple | list)
    dataset = isinstance(data, Iterable) and not isinstance(data, Iterator | Mapping | str)
    if len(data) not in (2, 3) if arrays else hasattr(data, "shape") or not dataset:
        expected = "`(x, y)`, `(x, y, sample_weight)`, or a dataset that can be read again"
        raise checks.invalid(name, expected, type(data).__name__)
    return sources.as_batch(data) if arrays else data


class Monitor:
    """Checks and holds the arguments of `EarlyStopping` that say what is measured."""

    def __init__(
        self,
        name: str,
        mode: str,
        every_n_steps: int | None,
        validation_data: Any,
        max_gap: float | None,
        train_data: Any,
        batch_size: int | None,
    ) -> None:
        if not isinstance(name, str):
            raise checks.invalid("monitor", 'the name of a result, such as "val_loss"', name)
        self.name, self.validates = name, name.startswith("val_")
        self._mode = checks.choice("mode", mode, ("auto", "min", "max"))
        self._validation = _checked("validation_data", validation_data)
        self._train, self._with_gap = _checked("train_data", train_data), max_gap is not None
        self._batch_size = (
            None if batch_size is None else checks.integer("batch_size", batch_size, 1)
        )
        if (validation_data is None) == bool(every_n_steps and self.validates):
            raise ValueError(
                '`validation_data` must be given exactly when `every_n_steps` is, for a "val_" '
                "result; otherwise give it to `fit`. Received: "
                f"{'none' if validation_data is None else 'some'}, with {every_n_steps=}, "
                f"monitor={name!r}."
            )
        if self._with_gap and not self.validates:
            raise checks.invalid("monitor", 'a "val_" result for `max_gap`', name)
        if train_data is not None and not self._with_gap:
            raise checks.invalid("max_gap", "given with `train_data`, which serves it alone", None)

    def check(self, model: keras.Model) -> None:
        """Raises if the model's training logs cannot be compared with validation."""
        distorts = isinstance(model, RegularizedModel) and (
            model.augment or model.mix is not None or model.label_noise is not None
        )
        if distorts and self._with_gap and self._train is None:
            raise ValueError(
                "`max_gap` needs `train_data`, such as a part of the training set, since this "
                "model's training logs are of augmented, mixed or noisy batches. "
                "Received: train_data=None."
            )

    def sign(self, model: keras.Model) -> int:
        """1 if lower is better, else −1."""
        if self._mode != "auto":
            return 1 if self._mode == "min" else -1
        metrics = [m for outer in model.metrics for m in getattr(outer, "metrics", [outer])]
        ours = [
            m.name for m in metrics if isinstance(getattr(m, "metric", m), ExpectedCalibrationError)
        ]
        if self.name.endswith(("loss", "penalty", *ours)):
            return 1
        # A metric's direction is private to Keras, so ask its callback which of 0 and 1 is better.
        stock = keras.callbacks.EarlyStopping(self.name, patience=2)
        stock.set_model(model)
        for value in (0, 1):
            stock.on_epoch_end(value, {self.name: float(value)})
        return -1 if stock.best else 1

    def missing(self, names: Iterable[str]) -> str:
        """The message for a result that is not among `names`."""
        return (
            f"`monitor` must be one of the logged results: {', '.join(sorted(names))}. "
            f"Received: monitor={self.name!r}."
        )

    def may_come_later(self, logs: Mapping[str, Any]) -> bool:
        """Whether this epoch was not validated, as under `validation_freq`."""
        return self.validates and not any(name.startswith("val_") for name in logs)

    def _evaluate(self, model: keras.Model, data: Any) -> dict[str, Any]:
        x, y, weight = data if isinstance(data, tuple) else (data, None, None)
        size = self._batch_size if isinstance(data, tuple) else None
        # `evaluate` resets the metrics, which hold the epoch so far.
        with snapshots.borrowed(model.metrics_variables), backend.keeping_mode(model):
            return dict(model.evaluate(x, y, size, 0, weight, return_dict=True))

    def read(self, model: keras.Model, logs: Mapping[str, Any]) -> tuple[float, float | None]:
        """The result, and its twin on training data for the gap, as process 0 has them."""
        if self._validation is not None:
            logs = {
                **logs,
                **{f"val_{k}": v for k, v in self._evaluate(model, self._validation).items()},
            }
        if self.name not in logs:
            raise ValueError(self.missing(logs))
        if not self._with_gap:
            return backend.agreed(float(logs[self.name])), None
        twin = self.name.removeprefix("val_")
        training = logs if self._train is None else self._evaluate(model, self._train)
        twin = "data_loss" if twin == "loss" and "data_loss" in training else twin
        if twin not in training:
            raise checks.invalid(
                "monitor", "a result that training has too, for `max_gap`", self.name
            )
        return backend.agreed(float(logs[self.name])), backend.agreed(float(training[twin]))
