"""A grid of augmented samples."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_reg import checks, drawing, inspection
from keras_reg.data import sources
from keras_reg.data.held_out import Array, to_numpy
from keras_reg.data.steps import Steps
from keras_reg.layers.batches import Batch
from keras_reg.layers.mixing import MixingLayer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS, _MOST_SAMPLES = 6, 256
# Ids are drawn in a mask only if they are below this, which leaves out the usual ignored class.
_MOST_MASK_CLASSES = 255


def preview(
    steps: Any,
    x: Any,
    y: Any = None,
    *,
    count: int = 12,
    class_names: Sequence[str] | None = None,
    seed: int | None = None,
    ignore_class: int | None = None,
) -> "Figure":
    """Draws `count` augmented images, each under its mixed label or tinted by its mask.

    Returns the matplotlib figure: call its `savefig`, or `matplotlib.pyplot.show()`.

    Args:
        steps, seed, ignore_class: As in `kr.data.augmented`. Mixing layers need no
            `num_classes` for integer labels.
        x: Images. The first `count` are used, repeated if there are fewer.
        y: Class ids, one-hot rows, values or masks.
        count: Number of samples, up to 256.
        class_names: The name of each class id.
    """
    from matplotlib import pyplot

    chain = Steps(steps, seed, ignore_class)
    count = int(checks.number("count", checks.integer("count", count), f"[1, {_MOST_SAMPLES}]"))
    given = sources.as_batch((x, y))
    repeats = np.random.default_rng(0).integers(0, len(given.x), count)
    order = np.concatenate([np.arange(len(given.x))[:count], repeats])[:count]
    images = to_numpy(given.x[:count])[order]
    targets = None if y is None else to_numpy(given.y[:count])[order]
    if targets is not None and targets.dtype.kind not in "biuf":
        raise checks.invalid("y", "numbers; name the classes in `class_names`", targets.dtype)
    formats = {getattr(p, "data_format", None) for _, s in chain.steps for p in inspection.walk(s)}
    first = "channels_first" in (formats - {None} or {keras.config.image_data_format()})
    if images.ndim == 3 and images.shape[-1] != 3:
        images = np.expand_dims(images, 1 if first else -1)
    if images.ndim != 4:
        raise ValueError(f"`x` must be a batch of images. Received: shape {np.shape(x)}.")
    mixers = [layer for _, layer in chain.steps if isinstance(layer, MixingLayer)]
    classes = None
    if targets is not None and not any(layer.num_classes for layer in mixers):
        is_mask = _is_mask(targets)
        if not is_mask or any(layer.mixup_alpha for layer in mixers):
            targets, classes = _encode(targets, first and is_mask)
            # Rows are filled with zeros, which stand for no class.
            chain.ignore_class = chain.ignore_class if classes is None else 0

    result = chain(Batch(images, targets))
    out, mixed = to_numpy(result.x), None if y is None else to_numpy(result.y)
    out = np.moveaxis(out, 1, -1) if first else out
    low, high = (0, 255) if images.dtype == np.uint8 else (images.min(), images.max())
    if out.dtype != np.uint8 and (out.max() - out.min()) * 16 < high - low:
        low, high = out.min(), out.max()  # A step has rescaled them.
    out = np.clip((out.astype("float32") - low) / (high - low or 1), 0, 1)

    columns = min(count, _COLUMNS)
    rows = math.ceil(count / columns)
    size = (1.7 * columns, rows * (1.7 * min(out.shape[1] / out.shape[2], 2) + 0.45))
    figure, grid = pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
    for axes in grid.flat:
        axes.set_axis_off()
    for i, axes in enumerate(grid.flat[:count]):
        picture = axes.imshow(out[i, ..., :3] if out.shape[-1] >= 3 else out[i, ..., 0], "gray")
        picture.set_clim(0, 1)
        if mixed is not None and _is_mask(mixed):
            tint = _tint(mixed[i], first, classes, ignore_class, pyplot.get_cmap("tab10"))
            axes.imshow(tint, extent=picture.get_extent(), interpolation="nearest")
        elif mixed is not None:
            axes.set_title(_label(mixed[i], classes, class_names), fontsize=9, parse_math=False)
    return figure


def _is_mask(targets: Array) -> bool:
    return sum(n > 1 for n in targets.shape[1:]) > 1


def _encode(targets: Array, first: bool) -> tuple[Array, Array | None]:
    """One-hot rows over the ids that occur, and those ids. Other targets become floats."""
    ids = targets.reshape(len(targets), *(n for n in targets.shape[1:] if n > 1))
    if targets.dtype.kind == "f" or ids.ndim not in (1, 3):
        return targets.astype("float32"), None
    classes = np.unique(ids)
    rows = (ids[..., None] == classes).astype("float32")
    return np.moveaxis(rows, -1, 1) if first else rows, classes


def _label(row: Array, classes: Array | None, names: Sequence[str] | None) -> str:
    row = row.reshape(-1)
    if classes is None and len(row) == 1:
        return f"{row[0]:.3g}"
    lines = []
    for column in np.argsort(-row, kind="stable")[:2]:
        id_ = int(column if classes is None else classes[column])
        if row[column] >= 0.005:
            lines.append(f"{drawing.class_name(names, id_)}: {row[column]:.2f}")
    return "\n".join(lines)


def _tint(
    mask: Array, first: bool, classes: Array | None, ignored: int | None, colours: Any
) -> Any:
    """A translucent colour for each pixel's class, and none for the ignored class."""
    if mask.ndim == 3:
        mask = np.moveaxis(mask, 0, -1) if first else mask
        one = mask.shape[-1] == 1 and classes is None
        mask = mask[..., 0] if one else np.where(mask.sum(-1) > 0, mask.argmax(-1), -1)
    ids = np.round(mask).astype(int)
    ids = ids if classes is None else np.where(ids < 0, ids, classes[ids])
    tint = colours(ids % colours.N)
    tint[..., 3] = 0.45 * ((ids >= 0) & (ids < _MOST_MASK_CLASSES) & (ids != ignored))
    return tint
