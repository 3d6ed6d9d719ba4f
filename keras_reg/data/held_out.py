"""Reads labelled data of any kind without augmentation, and a model's predictions on it."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_reg import checks
from keras_reg.data import sources
from keras_reg.data.dataset import AugmentedDataset
from keras_reg.layers.batches import Batch
from keras_reg.training import batch as training_batch

Array = np.ndarray[Any, Any]
_MOST_VALUES = 2**26


def to_numpy(x: Any) -> Array:
    """A tensor of any backend, or an array, as an array."""
    return np.asarray(keras.ops.convert_to_numpy(x) if keras.ops.is_tensor(x) else x)


def source(name: str, data: Any, batch_size: int | None) -> sources.Source:
    """`sources.find`, for an argument that must hold targets. Arrays are shuffled."""
    expected = "`(x, y)`, `(x, y, sample_weight)`, or a dataset of such batches"
    arrays = sources.is_arrays(data)
    if hasattr(data, "shape") or isinstance(data, Iterator):
        kind = f"one array of shape {data.shape}" if arrays else "an iterator, which ends for good"
        raise ValueError(f"`{name}` must be {expected}. Received: {kind}.")
    try:
        found = sources.find(data, batch_size if arrays else None, None)
    except ValueError as error:
        raise ValueError(f"`{name}` must be {expected}. {error}") from None
    first = next(found.read(0, 0), None)
    if (
        first is None
        or (y := sources.as_batch(first).y) is None
        or not len(keras.tree.flatten(y)[0])
    ):
        raise ValueError(f"`{name}` must be {expected}. Received: no samples with targets.")
    return found


def batches(name: str, data: Any, batch_size: int, limit: int) -> Iterator[Batch]:
    """About `limit` samples at most, taken evenly, since data often comes sorted by class."""
    found = data.source if isinstance(data, AugmentedDataset) else source(name, data, batch_size)
    length, stream = found.length(), map(sources.as_batch, found.read(0, 0))
    first = next(stream)
    size = len(keras.tree.flatten(first.x)[0])
    count = math.ceil(min(limit, (length or math.inf) * size) / size)
    stride = 1 if length is None or sources.is_arrays(data) else math.ceil(length / count)
    return itertools.islice(itertools.chain([first], stream), 0, count * stride, stride)


class Output(NamedTuple):
    """One output of a model on some data, and what its compiled loss says about it."""

    name: str
    #: Targets, predictions and weights of each batch. Batches can differ in any size.
    batches: list[tuple[Array, Array, Array | None]]
    loss: Mapping[str, Any]


def _by_output(model: keras.Model, part: Any, paths: list[Any]) -> list[Any]:
    """Targets or weights in the order of the outputs. Each may go by position or by name."""
    leaves = dict(keras.tree.flatten_with_path(part))
    names = [(name,) for name in getattr(model, "output_names", None) or ()]
    for keys in (paths, names, [(i,) for i in range(len(paths))]):
        if len(keys) == len(paths) and all(key in leaves for key in keys):
            return [leaves[key] for key in keys]
    if len(leaves) != 1:
        raise ValueError(f"Targets must match the outputs {paths}. Received: {list(leaves)}.")
    return [*leaves.values()] * len(paths)


def predict(model: keras.Model, name: str, data: Any, batch_size: int, limit: int) -> list[Output]:
    """Each output on up to `limit` samples, or on fewer if those would give over 2^26 values."""
    if not isinstance(model, keras.Model):
        raise checks.invalid("model", "a Keras model", model)
    first = next(batches(name, data, batch_size, 1))
    # Called directly, since on JAX an error in a compiled function can lose the weights.
    one = model(
        keras.tree.map_structure(lambda v: keras.ops.convert_to_tensor(v[:1]), first.x),
        training=False,
    )
    paths, leaves = map(list, zip(*keras.tree.flatten_with_path(one), strict=True))
    most = _MOST_VALUES // sum(math.prod(leaf.shape[1:]) for leaf in leaves)
    names = getattr(model, "output_names", None) or ["/".join(map(str, p)) for p in paths]
    outputs = [
        Output(name, [], training_batch.loss_config(model, path))
        for name, path in zip(names, paths, strict=True)
    ]
    for batch in batches(name, data, batch_size, max(min(limit, most), 1)):
        predicted = keras.tree.flatten(model.predict_on_batch(batch.x))
        ys, weights = (_by_output(model, part, paths) for part in batch[1:])
        for output, y, p, w in zip(outputs, ys, predicted, weights, strict=True):
            output.batches.append((to_numpy(y), p, w if w is None else to_numpy(w)))
    return outputs
