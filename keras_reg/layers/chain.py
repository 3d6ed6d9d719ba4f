"""Lists of augmentation layers, and how they meet a batch with any number of inputs."""

import functools
from collections.abc import Callable, Mapping, Sequence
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
        images = [v for _, v in leaves if _rank(v) == 4]
        found = [i for i, (_, v) in enumerate(leaves) if len(leaves) == 1 or _is_image(v, images)]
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


def _is_image(x: Tensor, images: Sequence[Tensor]) -> bool:
    """Whether an input is of rank 4, or grey with the height and width of one of `images`."""
    sizes = [tuple(image.shape)[start : start + 2] for image in images for start in (1, 2)]
    return _rank(x) == 4 or (
        _rank(x) == 3 and None not in x.shape[1:] and tuple(x.shape[1:]) in sizes
    )


def as_images(chain: Sequence[Step], x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Gives a channel axis to the grey inputs of image layers, which CutMix would take for signals.

    Also returns the function that takes it off again.
    """
    leaves, axes = keras.tree.flatten(x), {}
    for key, layer in chain:
        if isinstance(layer, ImageLayer) and _rank(leaves[locate(key, x)]) == 3:
            axes[locate(key, x)] = 1 if layer.data_format == "channels_first" else -1

    def each(function: Callable[[Tensor, int], Tensor], x: Any) -> Any:
        changed = [
            function(v, axes[i]) if i in axes else v for i, v in enumerate(keras.tree.flatten(x))
        ]
        return keras.tree.pack_sequence_as(x, changed)

    return each(ops.expand_dims, x), functools.partial(each, ops.squeeze)


def apply(
    chain: Sequence[Step], batch: Batch, ignored: Ignored | None = None, training: bool = True
) -> Batch:
    """Runs each layer on its input. Targets that lie on it move along."""
    for key, layer in chain:
        index, leaves = locate(key, batch.x), keras.tree.flatten(batch.x)
        before, image = keras.tree.flatten(batch.y), leaves[index]
        leaves[index], y, weight = _run(layer, batch._replace(x=image), ignored, training)
        moved = any(a is not b for a, b in zip(before, keras.tree.flatten(y), strict=True))
        others = leaves[:index] + leaves[index + 1 :]
        if moved and any(_rank(v) >= _rank(image) or _is_image(v, [image]) for v in others):
            raise ValueError(
                f"{type(layer).__name__} would move a mask with one image input, and away from "
                "another. Join the images along their channels, and split them in the model."
            )
        batch = Batch(keras.tree.pack_sequence_as(batch.x, leaves), y, weight)
    return batch


def _run(layer: keras.Layer, batch: Batch, ignored: Ignored | None, training: bool) -> Batch:
    x, first = batch.x, getattr(layer, "data_format", keras.config.image_data_format())
    first = first == "channels_first"
    if _rank(x) == 3 and (isinstance(layer, ImageLayer) or hasattr(layer, "transform_images")):
        if x.shape[-1] == 3 and not first:
            raise ValueError(
                f"{type(layer).__name__} needs a batch here, but this is one RGB image, or grey "
                f"ones 3 pixels wide. Batch the data. Received: shape {tuple(x.shape)}."
            )
        # It could take these for one image, and move samples away from their targets.
        out = _run(
            layer, batch._replace(x=ops.expand_dims(x, 1 if first else -1)), ignored, training
        )
        return out._replace(x=ops.squeeze(out.x, 1 if first else -1))
    if isinstance(layer, ImageLayer):
        return layer.apply(batch, training, ignored)
    if _rank(x) == 4:
        for path, target in keras.tree.flatten_with_path(batch.y):
            if masks.may_lie_on(path, target, x, first) and steps.may_move(layer):
                steps.refuse_masks(layer, target)
    return batch._replace(x=steps.call(layer, x))
