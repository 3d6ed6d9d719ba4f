"""What happens to a batch between `fit` and Keras's own training step."""

import functools
from collections.abc import Sequence
from typing import Any

import keras

from keras_reg import inspection
from keras_reg.backend import Tensor, ops
from keras_reg.layers import chain, masks
from keras_reg.layers.batches import Batch
from keras_reg.layers.images import ImageLayer
from keras_reg.layers.manifold import ManifoldMixUp
from keras_reg.layers.mixing import is_blendable
from keras_reg.maths.tensors import dtype_of, is_float, same_shape
from keras_reg.training.mixed import MixedTarget


def size(x: Any) -> Tensor:
    """The number of samples in the inputs."""
    return ops.shape(next(leaf for leaf in keras.tree.flatten(x) if leaf is not None))[0]


def with_channels(model: keras.Model, x: Any) -> Any:
    """Adds the channel axis that the model would add, so that width is not taken for it."""
    leaves = [
        v[..., None]
        if v is not None and spec is not None and spec.shape[len(v.shape) :] == (1,)
        else v
        for v, spec in zip(keras.tree.flatten(x), inspection.declared_inputs(model, x), strict=True)
    ]
    return keras.tree.pack_sequence_as(x, leaves)


def to_declared_size(regularized: keras.Model, steps: Sequence[chain.Step], batch: Batch) -> Batch:
    """Crops and resizes as `steps` do at inference, if the model cannot take images whole."""
    for key, layer in steps:
        if isinstance(layer, ImageLayer) and layer.output_size():
            x = with_channels(regularized.model, batch.x)
            index, leaves = chain.locate(key, x), keras.tree.flatten(x)
            spec = inspection.declared_inputs(regularized.model, x)[index]
            if spec is not None and not same_shape(spec.shape[1:], leaves[index].shape[1:]):
                ignored = functools.partial(_ignored_class, regularized)
                batch = chain.apply([(key, layer)], batch._replace(x=x), ignored, training=False)
    return batch


def continuous(model: keras.Model, x: Any) -> list[bool]:
    """For each leaf of the inputs, whether it holds quantities and not ids."""

    def holds_quantities(x: Tensor, spec: keras.KerasTensor | None) -> bool:
        if x is None or spec is None:
            return x is not None and is_blendable(x)
        if inspection.holds_ids(model, spec):
            return False
        if is_float(spec):
            return is_blendable(x) or dtype_of(x) == "uint8"
        return is_blendable(spec)

    return list(map(holds_quantities, keras.tree.flatten(x), inspection.declared_inputs(model, x)))


def loss_config(model: keras.Model, path: masks.Path) -> dict[str, Any]:
    """The arguments of the compiled loss for the target at `path`, or its name alone."""
    losses = dict(keras.tree.flatten_with_path(getattr(model, "loss", None)))
    # Targets and losses may each go by position or by name.
    twins = [((i,), (name,)) for i, name in enumerate(getattr(model, "output_names", None) or ())]
    paths = next((pair for pair in twins if (path or (0,)) in pair), (path,))
    loss = next((losses[p] for p in (*paths, ()) if p in losses), None)
    if isinstance(loss, keras.Loss):
        return dict(loss.get_config())
    return {"name": loss if isinstance(loss, str) else getattr(loss, "__name__", "")}


def _ignored_class(model: keras.Model, path: masks.Path) -> int | None:
    return loss_config(model, path).get("ignore_class")


def prepare(regularized: keras.Model, steps: Sequence[chain.Step], data: Any) -> Any:
    """Augments a batch with `steps`, mixes it, and marks its targets for the loss."""
    model, layer, noise = regularized.model, regularized.mix, regularized.label_noise
    x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
    # On PyTorch, batches from a DataLoader are still on the host.
    x, y, weight = keras.tree.map_structure(
        lambda v: v if v is None else ops.convert_to_tensor(v), (x, y, weight)
    )
    ignored = functools.partial(_ignored_class, regularized)
    x, y, weight = chain.apply(steps, Batch(with_channels(model, x), y, weight), ignored)
    if layer is None and noise is None:
        return x, y, weight
    if y is None:
        name = "label_noise" if layer is None else "mix"
        raise ValueError(f"`{name}` needs targets. Received: a batch of inputs alone.")
    targets, mix, grid = keras.tree.flatten(y), None, None
    if isinstance(layer, ManifoldMixUp):
        like = next(target for target in targets if target is not None)
        mix = layer.draw(like, len(regularized.mixing_points))
    elif layer is not None:
        blendable = continuous(model, x)
        x, undo = chain.as_images(steps, x)
        x, mix, grid = layer.mix_inputs(x, blendable)
        x = undo(x)

    def mark(target: Tensor, noisy: Any) -> Any:
        if target is None:
            return None
        start = None if grid is None else layer.target_start(target, grid, not is_float(target))
        return MixedTarget(target, mix, start, noisy)

    marked = map(mark, targets, [None] * len(targets) if noise is None else noise.draw(y))
    return x, keras.tree.pack_sequence_as(y, list(marked)), weight
