"""Temperature scaling."""

import math
import sys
from typing import Any

import keras
import numpy as np

from keras_reg import checks, inspection, scores
from keras_reg.data import held_out, sources
from keras_reg.scores import Scores
from keras_reg.stripping import exportable, strip

_HOTTEST = 100.0


def calibrate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    batch_size: int = 32,
    from_logits: bool | None = None,
    ignore_class: int | None = None,
) -> keras.Model:
    """Returns the stripped model with its logits divided by the T that best fits held-out data.

    At T the mean confidence equals the accuracy. The result is made of stock layers, shares its
    weights with `model`, predicts the same classes, and gives logits or probabilities as it does.
    1 / T is the `scale` of its layer `"temperature"`, or `"OUTPUT_temperature"` among several.

    Args:
        model: A classifier. With several outputs, each whose targets are classes gets its own T.
        x: Inputs that it was not trained on, or a dataset of `(x, y[, w])` batches.
        y: Class ids, one-hot or soft rows, or 0 and 1 for binary and multi-label outputs.
        sample_weight: A weight for each sample or position.
        batch_size: For arrays.
        from_logits: Whether the model gives logits. By default its outputs and loss tell.
        ignore_class: An id whose positions do not count. By default that of the compiled loss.
    """
    stripped = strip(model)
    if from_logits is not None:
        from_logits = checks.boolean("from_logits", from_logits)
    if ignore_class is not None:
        ignore_class = checks.integer("ignore_class", ignore_class)
    if y is None and (sample_weight is not None or hasattr(x, "shape")):
        raise checks.invalid("y", "the targets, unless `x` is a dataset", y)
    data = x if y is None else (x, y, sample_weight)
    heads: list[Scores | None] = []
    names = []
    for output in held_out.predict(model, "x", data, batch_size, sys.maxsize):
        names.append(output.name)
        try:
            heads.append(scores.read(output, from_logits, ignore_class))
        except scores.NotClasses as error:
            heads.append(None)
            received = error
    if not any(heads):
        raise ValueError(
            "`y` must hold classes of the model's output: ids, one-hot or soft rows, or 0 and 1. "
            f"Received: {received}."
        )
    if inspection.has_graph(stripped):
        graph = stripped
        if isinstance(stripped, keras.Sequential):
            graph = keras.Model(stripped.inputs[0], stripped.outputs[0])
        inputs, outputs = graph.input, graph.output
    else:
        like = sources.as_batch(next(held_out.batches("x", data, batch_size, 1))).x
        inputs = keras.tree.map_structure(lambda v: keras.Input(v.shape[1:], dtype=v.dtype), like)
        outputs = stripped(inputs)
    taken = {layer.name for layer in stripped.layers}
    prefixes = [f"{name.replace('/', '_')}_" * (len(heads) > 1) for name in names]
    scaled = [
        output if head is None else _scaled(output, head, f"{prefix}temperature", taken)
        for output, head, prefix in zip(keras.tree.flatten(outputs), heads, prefixes, strict=True)
    ]
    outputs = keras.tree.pack_sequence_as(outputs, scaled)
    return exportable(keras.Model(inputs, outputs, name=f"calibrated_{stripped.name}"))


def _inverse_temperature(found: Scores) -> float:
    """Confidence rises with 1 / T, so this bisects."""
    z, accuracy = found.logits, found.mean(found.correct)
    if found.correct.min() == 1:
        # With no error to learn from, T would be 0. Expect one in n + 2, as Laplace's rule does.
        accuracy = 1 - 1 / (len(z) + 2)
    low, high = -math.log(_HOTTEST), math.log(_HOTTEST)
    for _ in range(24):
        middle = (low + high) / 2
        confidence = found.mean(1 / np.exp(z * math.exp(middle)).sum(1))
        low, high = (low, middle) if confidence > accuracy else (middle, high)
    return math.exp((low + high) / 2)


def _scaled(output: Any, found: Scores, name: str, taken: set[str]) -> Any:
    names = (name, *(f"{name}_{i + 1}" for i in range(len(taken))))
    name = next(name for name in names if name not in taken)
    taken.add(name)
    divide = keras.layers.Rescaling(_inverse_temperature(found), name=name, dtype="float32")
    if found.floor is None:
        return divide(output)
    p = keras.ops.cast(output, "float32")
    logits = keras.ops.log(keras.ops.maximum(p, found.floor))
    if not found.binary:
        return keras.layers.Softmax(found.axis, dtype="float32")(divide(logits))
    logits -= keras.ops.log(keras.ops.maximum(1 - p, found.floor))
    return keras.layers.Activation("sigmoid", dtype="float32")(divide(logits))
