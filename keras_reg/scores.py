"""A classifier's outputs on labelled data, in one form whatever the kind of output and target."""

from typing import Any, NamedTuple

import numpy as np

from keras_reg.data.held_out import Array, Output
from keras_reg.maths.calibration import SUM_TOLERANCE


class NotClasses(ValueError):
    """The targets of an output are not classes."""


class Scores(NamedTuple):
    """One row for each labelled position. A yes-or-no label is a row of two classes."""

    logits: Array
    #: The likeliest class of each target, the target's share in the predicted class, and Σ q·z.
    labels: Array
    correct: Array
    target_logits: Array
    weights: Array
    #: How the model gave them: whether each column is a label of its own, and on which axis.
    binary: bool
    axis: int
    #: The least probability that it can express, or `None` if it gave logits.
    floor: float | None

    def log_partition(self) -> Array:
        """log Σ exp z. The largest logit of each row is 0."""
        return np.asarray(np.log(np.exp(self.logits).sum(1)))

    def mean(self, values: Array) -> float:
        """The weighted mean of one value for each row."""
        return float(np.average(values.astype("float64"), weights=self.weights))


def _rows(y: Array, pred: Array, w: Array | None, axis: int) -> tuple[Array, Array, Array]:
    pred = pred[:, None] if pred.ndim == 1 else pred
    if y.dtype.kind not in "biuf":
        raise NotClasses(f"targets of dtype {y.dtype}")
    y = np.moveaxis(y, axis, -1) if y.ndim == pred.ndim else y[..., None]
    pred = np.moveaxis(pred, axis, -1)
    if y.shape[:-1] != pred.shape[:-1] or y.shape[-1] not in (1, pred.shape[-1]):
        raise NotClasses(f"targets of shape {y.shape} for predictions of shape {pred.shape}")
    w = np.ones(1) if w is None else w
    w = np.broadcast_to(w.reshape(w.shape + (1,) * (pred.ndim - w.ndim)), (*y.shape[:-1], 1))
    return y.reshape(-1, y.shape[-1]), pred.reshape(-1, pred.shape[-1]), w.reshape(-1)


def rows(output: Output, ignore_class: int | None = None) -> tuple[Array, Array, Array]:
    """Targets, predictions and weights, with a row for each position that counts."""
    parts = [_rows(*batch, output.loss.get("axis", -1)) for batch in output.batches]
    y, pred, w = map(np.concatenate, zip(*parts, strict=True))
    ignored = output.loss.get("ignore_class") if ignore_class is None else ignore_class
    kept = (w > 0) & (y[:, 0] != ignored if y.shape[1] == 1 else True)
    if not kept.any():
        raise ValueError(
            "The data must hold labels that count. Received: all ignored, or weight 0."
        )
    return y[kept], pred[kept], w[kept].astype("float64")


def _sums_to_one(x: Array) -> bool:
    return bool(x.shape[1] > 1 and x.min() >= 0 and np.abs(x.sum(1) - 1).max() < SUM_TOLERANCE)


def read(
    output: Output, from_logits: bool | None = None, ignore_class: int | None = None
) -> Scores:
    """Raises `NotClasses` unless the targets are class ids, rows of classes, or 0 and 1."""
    y, given, w = rows(output, ignore_class)
    pred, classes = given.astype("float32"), given.shape[1]
    loss = output.loss.get("name", "").lower()
    if "hinge" in loss:
        y, from_logits = np.where(y == -1, 0, y), from_logits is not False
    ids, one_class = y.shape[1] == 1, _sums_to_one(y)
    whole = (y == np.floor(y)).all() and y.min() >= 0 and y.max() < (max(classes, 2) if ids else 2)
    if not (whole or one_class):
        raise NotClasses(f"targets from {y.min()} to {y.max()} for {classes} columns")
    if np.isnan(pred).any() or np.isposinf(pred).any():
        raise ValueError("The predictions must be finite. Received: NaN or infinity.")
    in_range, softmax = pred.min() >= 0 and pred.max() <= 1, _sums_to_one(pred)
    if from_logits is None:
        from_logits = not softmax and (not in_range or output.loss.get("from_logits", False))
    elif not (from_logits or in_range):
        raise ValueError(
            f"The predictions run from {pred.min():.3g} to {pred.max():.3g}, so `from_logits` must "
            "be True. Received: from_logits=False."
        )
    # Keras also trains sigmoids under a categorical loss, as one distribution.
    one_class = (ids or one_class) and (from_logits or "binary" not in loss)
    binary = classes == 1 or not (one_class or (softmax and not from_logits))
    floor = None if from_logits else 1e-7 if binary or given.dtype == np.float16 else 1e-30
    z: Any = pred if floor is None else np.log(np.maximum(pred, floor))
    if binary:
        z = z if floor is None else z - np.log(np.maximum(1 - pred, floor))
        y = (y == np.arange(classes) if ids and classes > 1 else y).reshape(-1, 1).astype("float32")
        z, w = np.stack([np.zeros(z.size, z.dtype), z.reshape(-1)], 1), np.repeat(w, classes)
        y = np.concatenate([1 - y, y], 1)
    # A masked class has a logit of −∞, which no product survives.
    z = np.maximum(z - z.max(1, keepdims=True), -1e9)
    each, predicted = np.arange(len(z)), z.argmax(1)
    if y.shape[1] == 1:
        labels = y[:, 0].astype(int)
        correct, picked = labels == predicted, z[each, labels]
    else:
        labels, correct, picked = y.argmax(1), y[each, predicted], (y * z).sum(1)
    axis = output.loss.get("axis", -1)
    return Scores(z, labels, correct.astype("float64"), picked, w, binary, axis, floor)
