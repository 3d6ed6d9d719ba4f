"""Training again on all the data, for as long as early stopping found best."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_reg import checks
from keras_reg.callbacks import EarlyStopping, siblings
from keras_reg.callbacks.counting import Counting
from keras_reg.callbacks.progress import Progress
from keras_reg.data import held_out, sources
from keras_reg.data.dataset import AugmentedDataset
from keras_reg.data.steps import Steps
from keras_reg.layers import batches, masks
from keras_reg.optimizers import state
from keras_reg.training import compiling
from keras_reg.training.model import RegularizedModel

_DECIDED = ("x", "y", "sample_weight", "epochs", "initial_epoch", "validation_split")


def refit(
    model: keras.Model,
    stopping: EarlyStopping,
    train: Any,
    validation: Any = None,
    *,
    budget: str | None = None,
    batch_size: int | None = None,
    **fit_arguments: Any,
) -> keras.callbacks.History:
    """Trains `model` again on `train` plus `validation`, for the budget that `stopping` found.

    It starts from the weights with which that run began, and with a fresh optimizer.
    `stopping.restore()` brings the early-stopped weights back.

    Args:
        model: The model that was trained with `stopping`.
        stopping: Its `kr.callbacks.EarlyStopping`.
        train: `(x, y[, w])`, or a dataset of such batches.
        validation: Likewise. Omit it if `train` holds everything, as after `validation_split`.
        budget: `"epochs"` for as many passes as the best weights had, or `"steps"` for as many
            batches. By default the latter under `every_n_steps`, and else the former.
        batch_size: For arrays. By default that of the first run.
        **fit_arguments: Others of `fit`, such as `callbacks`, `class_weight` and `verbose`.
    """
    if not isinstance(stopping, EarlyStopping):
        raise checks.invalid("stopping", "a `kr.callbacks.EarlyStopping`", stopping)
    storage = stopping.storage
    if storage is None or storage.model is not model or storage.progress.best is None:
        raise ValueError(
            "`stopping` must have found a best result in a `fit` of this `model`. Received: one "
            "that has not."
        )
    if not storage.initial.taken:
        raise ValueError(
            "`model` must have been built before `fit`, so that its initial weights are known. "
            "Give it a `keras.Input`, or call it on a batch. Received: one that `fit` built."
        )
    for name in set(_DECIDED) & set(fit_arguments):
        raise checks.invalid(name, "left to `refit`", fit_arguments[name])
    budget = budget or ("steps" if stopping.every_n_steps else "epochs")
    checks.choice("budget", budget, ("epochs", "steps"))
    progress, best = storage.progress, storage.progress.best
    parts = {"train": train} if validation is None else {"train": train, "validation": validation}
    data = _joined(parts, _batch_size(batch_size, train, progress))
    callbacks = [*keras.tree.flatten(fit_arguments.pop("callbacks", None) or [])]
    if stopping in callbacks:
        raise checks.invalid("callbacks", "without `stopping`, whose work is done", callbacks)
    epochs = best.epoch + 1 - progress.first_epoch
    if budget == "steps":
        callbacks.append(_StopAt(best.step))
        epochs += 1  # The data is no shorter than before, so this is enough.
    storage.initial.restore()
    _reset_optimizer(model, progress)
    siblings.forget_resumed_epoch(model)
    try:
        first = progress.first_epoch
        return model.fit(
            **data, initial_epoch=first, epochs=first + epochs, callbacks=callbacks, **fit_arguments
        )
    except BaseException:
        if storage.best.taken:
            stopping.restore()
        raise


class _StopAt(Counting):
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.count_from(epoch, self.step)

    def on_interval(self, logs: Any) -> None:
        self.model.stop_training = True


def _reset_optimizer(model: keras.Model, progress: Progress) -> None:
    """In place, which keeps its exclusions from decay, and the compiled step."""
    fresh = state.fresh(model.optimizer)
    if isinstance(model, RegularizedModel):
        compiling.attach(fresh, model.model, model.penalties)
    fresh.build(model.trainable_variables)
    state.copy(fresh, model.optimizer)
    for variable, rate in zip(state.learning_rates(model), progress.learning_rates, strict=True):
        variable.assign(rate)


def _batch_size(given: int | None, train: Any, progress: Progress) -> int:
    if given is not None:
        return checks.integer("batch_size", given, 1)
    if progress.batch_size is None and sources.is_arrays(train):
        raise checks.invalid("batch_size", "given, since the first run read a dataset", None)
    return progress.batch_size or 32


def _joined(parts: dict[str, Any], batch_size: int) -> dict[str, Any]:
    """The arguments of `fit` for all the data."""
    found = [held_out.source(name, part, batch_size) for name, part in parts.items()]
    firsts = [sources.as_batch(next(source.read(0, 0))) for source in found]
    forms = [[(p, len(v.shape)) for p, v in keras.tree.flatten_with_path(b[:2])] for b in firsts]
    if forms[0] != forms[-1]:
        raise ValueError(
            "`validation` must have inputs and targets of the same form as `train`, "
            f"{batches.shapes(firsts[0])}. Received: shapes {batches.shapes(firsts[-1])}."
        )
    weighted = next((first.weight for first in firsts if first.weight is not None), None)

    def complete(data: Any) -> Any:
        x, y, weight = sources.as_batch(data)
        if weight is None and weighted is not None:
            count = len(keras.tree.flatten(x)[0])
            weight = masks.each(lambda _, w: np.ones((count, *w.shape[1:]), "float32"), weighted)
        return masks.each(lambda _, v: held_out.to_numpy(v), (x, y, weight))

    if all(map(sources.is_arrays, parts.values())):
        x, y, weight = keras.tree.map_structure(
            lambda *arrays: None if arrays[0] is None else np.concatenate(arrays),
            *map(complete, parts.values()),
        )
        return {"x": x, "y": y, "sample_weight": weight, "batch_size": batch_size}
    if len(parts) == 1:
        return {"x": parts["train"]}
    lengths = [source.length() or 0 for source in found]
    if not all(lengths):
        raise ValueError(
            "`train` and `validation` must end, to be joined. Pass one dataset with both as "
            "`train`, and `steps_per_epoch`. Received: an endless one."
        )

    def read(epoch: int, seed: int) -> Iterator[Any]:
        streams = [source.read(epoch, seed) for source in found]
        for index in np.random.default_rng(seed).permutation(np.repeat([0, 1], lengths)):
            yield complete(next(streams[index]))

    steps = Steps([], None, None)
    return {"x": AugmentedDataset(sources.Source(read, lambda: sum(lengths)), steps, None)}
