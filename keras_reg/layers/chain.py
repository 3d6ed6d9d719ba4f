"""Lists of augmentation layers, and how they meet a batch with any number of inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import keras

from keras_reg.backend import Tensor, ops
from keras_reg.layers import masks, steps
from keras_reg.layers.batches import Batch
from keras_reg.layers.images import Ignored, ImageLayer

#: The input that a layer acts on: a key or position in the data, or `None` for the only image.
InputKey: TypeAlias = str | int | None
Step: TypeAlias = tuple[InputKey, keras.Layer]


def parse(name: str, value: Any, advice: str) -> list[Step]:
    """Checks layers, or a dict of them by input, and lists each with the key of its input."""
    keyed = value.items() if isinstance(value, Mapping) else [(None, value)]
    return [(key, layer) for key, part in keyed for layer in steps.flatten(name, part, advice)]


def locate(key: InputKey, x: Any) -> int:
    """The position, among the leaves of `x`, of the input that `key` names."""
    leaves = keras.tree.flatten_with_path(x)
    if key is not None:
        found = [i for i, (path, _) in enumerate(leaves) if path == (key,)]
    else:
        found = [i for i, (_, v) in enumerate(leaves) if len(leaves) == 1 or _rank(v) == 4]
    if len(found) != 1:
        inputs = {path[0] if path else None: tuple(v.shape) for path, v in leaves if v is not None}
        problem = "must name its input" if key is None else f"names no input with {key!r}"
        raise ValueError(
            f"The augmentation {problem}. Pass `{{key: layers}}`, with a key or position of the "
            f"inputs. Received: inputs {inputs}."
        )
    return found[0]


def _rank(x: Tensor) -> int:
    return 0 if x is None else len(x.shape)


def apply(chain: Sequence[Step], batch: Batch, ignored: Ignored | None = None) -> Batch:
    """Runs each layer on its input, in training mode. Targets that lie on it move along."""
    for key, layer in chain:
        index, leaves = locate(key, batch.x), keras.tree.flatten(batch.x)
        before = keras.tree.flatten(batch.y)
        leaves[index], y, weight = _run(layer, batch._replace(x=leaves[index]), ignored)
        moved = any(a is not b for a, b in zip(before, keras.tree.flatten(y), strict=True))
        if moved and sum(_rank(leaf) >= _rank(leaves[index]) for leaf in leaves) > 1:
            raise ValueError(
                f"{type(layer).__name__} would move a mask with one image input, and away from "
                "another. Join the images along their channels, and split them in the model."
            )
        batch = Batch(keras.tree.pack_sequence_as(batch.x, leaves), y, weight)
    return batch


def _run(layer: keras.Layer, batch: Batch, ignored: Ignored | None) -> Batch:
    x, first = batch.x, getattr(layer, "data_format", keras.config.image_data_format())
    first = first == "channels_first"
    if _rank(x) == 3 and (isinstance(layer, ImageLayer) or hasattr(layer, "transform_images")):
        # It could take these for one image, and move samples away from their targets.
        out = _run(layer, batch._replace(x=ops.expand_dims(x, 1 if first else -1)), ignored)
        return out._replace(x=ops.squeeze(out.x, 1 if first else -1))
    if isinstance(layer, ImageLayer):
        return layer.apply(batch, ignored=ignored)
    if _rank(x) == 4:
        for path, target in keras.tree.flatten_with_path(batch.y):
            if masks.may_lie_on(path, target, x, first) and steps.may_move(layer):
                steps.refuse_masks(layer, target)
    return batch._replace(x=steps.call(layer, x))
