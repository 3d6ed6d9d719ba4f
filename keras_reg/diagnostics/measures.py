"""What a model does on one set of data: its errors, its calibration and its activations."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_reg import checks, inspection, scores, selection
from keras_reg.data import held_out
from keras_reg.data.held_out import Array
from keras_reg.layers.gates import L0Gate
from keras_reg.training.network import Overrides

MOST_SAMPLES, _MOST_PROBED, _MOST_FEATURES = 10_000, 512, 4096
_WITHOUT_ZEROS = (keras.activations.linear, keras.activations.softmax)


class Errors(NamedTuple):
    """The error rate of a classifier, or the mean squared error of any other model."""

    mean: float
    #: The variance of that mean.
    variance: float
    #: The error of the best constant prediction.
    baseline: float


class Bins(NamedTuple):
    """For each bin of confidence that holds predictions: its position, share, and two means."""

    position: Array
    share: Array
    confidence: Array
    accuracy: Array

    @property
    def ece(self) -> float:
        """The expected calibration error."""
        return float(self.share @ np.abs(self.accuracy - self.confidence))


class Clusters(NamedTuple):
    """What the last layer with a kernel reads, with each sample's class."""

    layer: str
    features: Array
    labels: Array

    def means(self) -> Array:
        """For each sample, the mean of its class."""
        _, inverse, counts = np.unique(self.labels, return_inverse=True, return_counts=True)
        sums = np.zeros((len(counts), self.features.shape[1]))
        np.add.at(sums, inverse, self.features)
        return np.asarray((sums / counts[:, None])[inverse])

    @property
    def within_share(self) -> float:
        """The share of the variance that lies within classes: 0 if each is a point."""
        # Each sum has its own degrees of freedom, or classes of few samples would look tight.
        count, classes = len(self.labels), len(np.unique(self.labels))
        within = np.square(self.features - self.means()).sum() / max(count - classes, 1)
        total = np.square(self.features - self.features.mean(0)).sum() / max(count - 1, 1)
        return float(min(within / total, 1.0)) if total else 1.0


def weight_zeros(model: keras.Model) -> dict[str, tuple[int, int]]:
    """Path -> the exact zeros and the size of each weight but for biases and normalization."""
    weights = model.weights
    chosen = [w for w in weights if "float" in w.dtype and not selection.is_bias_or_norm(w)]
    values = ((path, weight.numpy()) for path, weight in selection.by_path(chosen).items())
    return {path: (int((value == 0).sum()), value.size) for path, value in values}


def _activates(layer: keras.Layer) -> bool:
    activation = getattr(layer, "activation", None)
    own = callable(activation) and activation not in _WITHOUT_ZEROS
    kinds = keras.layers.ReLU | keras.layers.LeakyReLU | keras.layers.PReLU | keras.layers.ELU
    return own or isinstance(layer, kinds | L0Gate) or bool(layer.activity_regularizer)


class Measures:
    """Each is taken on first use. They concern the first output with classes, or else the first."""

    def __init__(self, model: keras.Model, name: str, data: Any, batch_size: int = 32) -> None:
        self._model, self._read = model, (name, data, checks.integer("batch_size", batch_size, 1))
        outputs = held_out.predict(model, *self._read, MOST_SAMPLES)
        self.output, self.scores = outputs[0], None
        for output in outputs:
            try:
                self.output, self.scores = output, scores.read(output)
                break
            except scores.NotClasses as error:
                loss = output.loss.get("name", "")
                if "categorical" in loss.lower() or loss == "smoothed_crossentropy":
                    raise ValueError(
                        f"`{name}` must hold classes from 0 up, as {loss} needs. Received: {error}."
                    ) from None
        self.count = sum(len(batch[1]) for batch in self.output.batches)
        self.one_of_several = len(outputs) > 1

    @classmethod
    def of(cls, model: keras.Model, name: str, data: Any) -> "Measures":
        """The measures of data, unless they have been taken."""
        return data if isinstance(data, cls) else cls(model, name, data)

    @functools.cached_property
    def errors(self) -> Errors:
        """How wrong the predictions are."""
        if self.scores is None:
            try:
                y, pred, w = scores.rows(self.output)
            except scores.NotClasses as error:
                raise ValueError(f"Targets must fit the output. Received: {error}.") from None
            y = y.astype("float64")
            each = np.square(y - pred).mean(1)
            if not np.isfinite(each).all():
                raise ValueError(
                    "Targets and predictions must be finite. Received: NaN or infinity."
                )
            baseline = np.average(np.square(y - np.average(y, 0, w)).mean(1), weights=w)
        else:
            each, w = 1 - self.scores.correct, self.scores.weights
            baseline = 1 - np.bincount(self.scores.labels, w).max() / w.sum()
        mean = np.average(each, weights=w)
        variance = np.average(np.square(each - mean), weights=w) / self.count
        return Errors(float(mean), float(variance), float(baseline))

    def classes(self) -> scores.Scores:
        """The scores, which exist for a classifier alone."""
        if self.scores is None:
            raise ValueError("This needs a classifier. Received: targets that are not classes.")
        return self.scores

    def crossentropy(self) -> float:
        """Without smoothing or penalties."""
        found = self.classes()
        return found.mean(found.log_partition() - found.target_logits)

    def bins(self, count: int = 15) -> Bins:
        """The reliability diagram."""
        found = self.classes()
        confidence = np.exp(-found.log_partition())
        ids = np.clip(np.ceil(confidence * count).astype(int) - 1, 0, count - 1)
        total, *sums = (np.bincount(ids, found.weights * v) for v in (1, confidence, found.correct))
        index = np.flatnonzero(total)
        return Bins(index, total[index] / total.sum(), *(s[index] / total[index] for s in sums))

    @functools.cached_property
    def _probed(self) -> tuple[dict[str, list[int]], Clusters | None]:
        zeros: dict[str, list[int]] = {}
        last: list[Any] = []

        def watch(place: inspection.Place, call: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any, **kwargs: Any) -> Any:
                result = call(*args, **kwargs)
                if _activates(place.layer):
                    value = held_out.to_numpy(keras.tree.flatten(result)[0])
                    counts = zeros.setdefault(place.path, [0, 0])
                    counts[:] = counts[0] + int((value == 0).sum()), counts[1] + value.size
                if args and hasattr(place.layer, "kernel"):
                    last[:] = place.layer.name, args[0]
                return result

            return run

        # Not a recurrent cell, which runs inside a compiled loop.
        places = [
            p
            for p in inspection.places(self._model)
            if not hasattr(p.layer, "state_size") or hasattr(p.layer, "cell")
        ]
        features, labels, overrides = [], [], Overrides()
        overrides.enter([(p.layer, "call", watch(p, p.layer.call)) for p in places[1:]])
        try:
            for batch in held_out.batches(*self._read, _MOST_PROBED):
                x = keras.tree.map_structure(keras.ops.convert_to_tensor, batch.x)
                self._model(x, training=False)
                if last and self._has_one_class_each():
                    value = held_out.to_numpy(last[1]).astype("float32")
                    value = value.mean(tuple(range(1, value.ndim - 1)))
                    features.append(value[:, :: -(-value.shape[1] // _MOST_FEATURES)])
                    y = held_out.to_numpy(keras.tree.flatten(batch.y)[0]).reshape(len(value), -1)
                    labels.append(y[:, 0].astype(int) if y.shape[1] == 1 else y.argmax(1))
        finally:
            overrides.leave()
        if not features:
            return zeros, None
        return zeros, Clusters(last[0], np.concatenate(features), np.concatenate(labels))

    def _has_one_class_each(self) -> bool:
        found = self.scores
        return (
            found is not None
            and not self.one_of_several
            and self.output.batches[0][1].ndim <= 2
            and len(found.labels) <= self.count
        )

    @property
    def activation_zeros(self) -> dict[str, list[int]]:
        """Path -> the exact zeros and the number of outputs of each layer with an activation."""
        return self._probed[0]

    @property
    def clusters(self) -> Clusters | None:
        """`None` unless the model has one output, and each sample one class."""
        return self._probed[1]
