"""What all image layers share: layouts, ranges of values, and targets that move along."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_reg import backend, checks
from keras_reg.backend import Tensor, ops
from keras_reg.layers import batches, masks
from keras_reg.layers.base import RandomLayer
from keras_reg.layers.batches import Batch
from keras_reg.maths.tensors import dtype_of, to_dtype

Channels: TypeAlias = tuple[float, ...]
Bounds: TypeAlias = tuple[Channels, Channels]
#: Images, and how to move masks likewise, or `None` if no pixel moved.
Result: TypeAlias = tuple[Tensor, masks.Move | None]
#: Gives the ignored class of the target at a path, if it has one.
Ignored: TypeAlias = Callable[[masks.Path], int | None]

INTERPOLATIONS = ("nearest", "bilinear")
# Pixels are addressed in int32, and the operations add a frame and empty slots.
_MAX_VALUES = 2**30


def channel_values(name: str, value: Any) -> Channels:
    """One number, or one for each channel."""
    return tuple(checks.number(name, v) for v in checks.sequence(value))


def check_values(name: str, values: Channels, channels: int, dtype: str) -> None:
    """Raises unless images of this kind can hold `values`."""
    if len(values) not in (1, channels):
        raise checks.invalid(name, f"one value, or one for each of {channels} channels", values)
    if not all(masks.holds(dtype, value) for value in values):
        raise checks.invalid(name, f"a value that {dtype} holds", values)


def check_range(value_range: Any) -> Any:
    """`None`, or (black, white), each a number or one for each channel."""
    if value_range is None:
        return None
    bounds = [channel_values("value_range", b) for b in checks.sequence(value_range)]
    sizes = {len(b) for b in bounds} - {1}
    if len(bounds) != 2 or len(sizes) > 1 or 0 in sizes or np.any(np.array(bounds[0]) >= bounds[1]):
        expected = "(low, high) with low < high, each a number or one for each channel"
        raise checks.invalid("value_range", expected, value_range)
    return tuple(b[0] if len(b) == 1 else b for b in bounds)


def on_scale(function: Callable[[Tensor], Tensor], images: Tensor, bounds: Bounds) -> Tensor:
    """`function(images)`, for a function of `uint8` or `float32` values from 0 to 255."""
    dtype = dtype_of(images)
    if bounds == ((0,), (255,)) and dtype in ("uint8", "float32"):
        return function(images)
    black = ops.constant(bounds[0], "float32")
    unit = (ops.constant(bounds[1], "float32") - black) / 255.0
    return to_dtype(function((ops.cast(images, "float32") - black) / unit) * unit + black, dtype)


class ImageLayer(RandomLayer):
    """Abstract. Accepts each layout of images, and passes on `(batch, height, width, channels)`."""

    value_range: Any = None
    #: Whether the layer moves pixels, and whether it brings in some from outside the image.
    moves_pixels = False
    fills = False
    mask_fill_value: float | None = None
    dense_targets: bool | None = None

    def __init__(self, data_format: str | None, seed: int | None, **kwargs: Any) -> None:
        super().__init__(seed, **{**kwargs, "autocast": False})
        self.data_format = checks.data_format(data_format)
        self._format_is_default = data_format is None
        self.built = True

    def set_masks(self, dense_targets: bool | None, mask_fill_value: float | None = None) -> None:
        """Checks and keeps the arguments of a layer that can move masks."""
        if dense_targets is not None:
            self.dense_targets = checks.boolean("dense_targets", dense_targets)
        if mask_fill_value is not None:
            self.mask_fill_value = checks.number("mask_fill_value", mask_fill_value)

    def check(self, height: int | None, width: int | None, channels: int, dtype: str) -> None:
        """Raises if the layer cannot take such images."""

    def transform(self, images: Tensor) -> Result:
        """Transforms a channels-last batch in training."""
        raise NotImplementedError

    def infer(self, images: Tensor) -> Result:
        """Transforms a channels-last batch at inference."""
        return images, None

    def output_size(self) -> tuple[int, int] | None:
        """The height and width of the results, unless they are those of the images."""
        return None

    def bounds(self, channels: int, dtype: str) -> Bounds:
        """Black and white in such images. Raises if they are not known, or cannot be."""
        if self.value_range is None:
            if dtype != "uint8":
                raise ValueError(
                    f"{type(self).__name__} needs `value_range` for {dtype} images, such as "
                    "(0, 255) or (0, 1). Received: value_range=None."
                )
            return (0.0,), (255.0,)
        low, high = map(checks.sequence, self.value_range)
        for bound in (low, high):
            check_values("value_range", bound, channels, dtype)
        if "int" in dtype and max(high) - min(low) <= 1:
            expected = f"the range of these {dtype} images"
            raise checks.invalid("value_range", expected, self.value_range)
        return low, high

    def refuse_channels(self, needing_colour: list[str], channels: int) -> None:
        """Raises if there are operations that need colour, and these channels are not."""
        if needing_colour and channels not in (1, 3):
            raise ValueError(
                f"{type(self).__name__} needs 1 or 3 channels for {', '.join(needing_colour)}. "
                f"Received: {channels} channels, with data_format={self.data_format!r}."
            )

    def axes(self, shape: Any) -> str:
        """Names the axes of `shape`, as b, h, w and c."""
        last = self.data_format == "channels_last"
        if len(shape) == 4:
            return "bhwc" if last else "bchw"
        if len(shape) == 3 and last:
            return "hwc" if shape[-1] in (1, 3, 4) else "bhw"
        expected = "(batch, channels, height, width)"
        if last:
            expected = "(batch, height, width[, channels]) or (height, width, channels)"
        raise ValueError(
            f"{type(self).__name__} takes images of shape {expected}. "
            f"Received: shape {tuple(shape)}."
        )

    def _inspect(self, images: Any) -> str:
        if not hasattr(images, "shape"):
            raise checks.invalid("images", "one tensor", type(images).__name__)
        axes = self.axes(images.shape)
        size = {"c": 1, **dict(zip(axes, images.shape, strict=True))}
        if math.prod([n for n in size.values() if isinstance(n, int)]) > _MAX_VALUES or (
            0 in size.values()
        ):
            raise ValueError(
                "`images` must hold at least one and at most 2^30 values. "
                f"Received: shape {tuple(images.shape)}."
            )
        if (
            self._format_is_default
            and axes == "bhwc"
            and size["h"] in (1, 3)
            and min(size["w"] or 0, size["c"] or 0) >= 8
        ):
            raise ValueError(
                f"{type(self).__name__} reads channels last, but these images seem to have them "
                f"first. Pass `data_format`. Received: shape {tuple(images.shape)}."
            )
        self.check(size["h"], size["w"], size["c"], dtype_of(images))
        return axes

    def augment(self, images: Tensor, training: bool = True) -> Result:
        """Checks and transforms a batch of rank 4, in the layer's `data_format`."""
        transform = self.transform if training else self.infer
        last = self._inspect(images) == "bhwc"
        out, move = transform(images if last else ops.transpose(images, (0, 2, 3, 1)))
        # The next layer is likely to gather from them.
        out = backend.stored(out) if training and out is not images else out
        return out if last else ops.transpose(out, (0, 3, 1, 2)), move

    def apply(self, batch: Batch, training: bool = True, ignored: Ignored | None = None) -> Batch:
        """`augment`, with the targets and weights that lie on the images moved along."""
        work = functools.partial(self._apply, training=training, ignored=ignored)
        return backend.by_shard(work, batch, state=lambda: self.variables)  # type: ignore[no-any-return]

    def _apply(self, batch: Batch, training: bool, ignored: Ignored | None) -> Batch:
        images, move = self.augment(batch.x, training)
        if move is None or (batch.y is None and batch.weight is None):
            return batch._replace(x=images)
        name, first = type(self).__name__, self.data_format == "channels_first"

        def follow(is_weight: bool, path: masks.Path, target: Tensor) -> Tensor:
            start = masks.find(name, path, target, batch.x, first, self.dense_targets)
            if start is None:
                return target
            rows = len(target.shape) == 4 and target.shape[3 if start == 1 else 1] != 1
            fill = 0.0 if is_weight or not self.fills else self._mask_fill(path, ignored, rows)
            return masks.move(target, start, move, fill)

        y = masks.each(functools.partial(follow, False), batch.y)
        # A weight for each sample stays, even under the name of a mask.
        weight = masks.each(lambda _, w: follow(True, (), w), batch.weight)
        return Batch(images, y, weight)

    def _mask_fill(self, path: masks.Path, ignored: Ignored | None, rows: bool) -> float:
        fill = self.mask_fill_value
        if fill is None and ignored is not None:
            fill = ignored(path)
            # In a one-hot mask, a row of zeros stands for no class.
            fill = 0 if rows and fill is not None else fill
        if fill is None:
            raise ValueError(
                f"{type(self).__name__} brings in pixels from outside the image, where a mask "
                "needs a value. Give the layer `mask_fill_value`: the ignored class, or 0 for "
                "background. Or give `ignore_class` to the loss under `regularize`, or to "
                "`kr.data.augmented`. Received: mask_fill_value=None."
            )
        return float(fill)

    def call(
        self, images: Any, targets: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Any:
        batch, spell = batches.read(type(self).__name__, images, targets, sample_weight)
        axes = self._inspect(batch.x)
        if axes == "hwc":
            one = Batch(*(masks.each(lambda _, v: v[None], part) for part in batch))
            out = self.apply(one, training)
            return spell(Batch(*(masks.each(lambda _, v: v[0], part) for part in out)))
        batches.check_rows(batch)
        if axes == "bhw":
            out = self.apply(batch._replace(x=batch.x[..., None]), training)
            return spell(out._replace(x=out.x[..., 0]))
        return spell(self.apply(batch, training))

    def compute_output_shape(self, input_shape: Any) -> Any:
        size = dict(zip("hw", self.output_size() or (), strict=False))
        axes = self.axes(input_shape)
        return tuple(size.get(axis, n) for axis, n in zip(axes, input_shape, strict=True))

    def compute_output_spec(
        self, images: Any, targets: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Any:
        batch, _ = batches.read(type(self).__name__, images, targets, sample_weight)
        if self._inspect(batch.x) == "hwc":
            raise ValueError(
                f"Inside a model, {type(self).__name__} needs a channel axis: it would take a "
                f"batch of this shape for one image. Received: shape {batch.x.shape}."
            )
        if batch.x is not images or targets is not None:
            return keras.Operation.compute_output_spec(self, images, targets, sample_weight)
        return keras.KerasTensor(self.compute_output_shape(images.shape), images.dtype)

    def stock_call(self, images: Any, name: str) -> Any:
        # Given the images' own float dtype, so that it does not autocast either.
        dtype = images.dtype if "float" in images.dtype else "float32"
        return keras.layers.Identity(name=name, dtype=dtype)(images)
