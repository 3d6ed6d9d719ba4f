"""Image augmentation, drawn for each image."""

import math
from typing import Any

import keras
import numpy as np

from keras_reg import backend, checks, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.layers.base import RandomLayer, register
from keras_reg.maths import geometry, policy, random
from keras_reg.maths.tensors import dtype_of, to_dtype

Channels = tuple[float, ...]
_FLIPS = ("horizontal", "vertical", "horizontal_and_vertical")
# Pixels are addressed in int32, and the operations add a frame and empty slots.
_MAX_VALUES = 2**30


def _channel_values(name: str, value: Any) -> Channels:
    return tuple(checks.number(name, v) for v in checks.sequence(value))


def _check_channels(name: str, values: Channels, channels: int) -> None:
    if len(values) not in (1, channels):
        raise checks.invalid(name, f"one value, or one for each of {channels} channels", values)


class ImageLayer(RandomLayer):
    """Abstract. Accepts each layout of images, and passes on `(batch, height, width, channels)`."""

    def __init__(self, data_format: str | None, seed: int | None, **kwargs: Any) -> None:
        super().__init__(seed, **{**kwargs, "autocast": False})
        self.data_format = checks.data_format(data_format)
        self.built = True

    def check(self, height: int | None, width: int | None, channels: int, dtype: str) -> None:
        """Raises if the layer cannot take such images."""

    def transform(self, images: Tensor, training: bool) -> Tensor:
        """Transforms a channels-last batch."""
        raise NotImplementedError

    def _axes(self, shape: Any) -> str:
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
        axes = self._axes(images.shape)
        size = {"c": 1, **dict(zip(axes, images.shape, strict=True))}
        if math.prod(n for n in size.values() if isinstance(n, int)) > _MAX_VALUES:
            raise ValueError(
                f"`images` must hold at most 2^30 values. Received: shape {tuple(images.shape)}."
            )
        self.check(size["h"], size["w"], size["c"], dtype_of(images))
        return axes

    def call(self, images: Tensor, training: bool = True) -> Tensor:
        axes = self._inspect(images)
        if axes == "bchw":
            out = self.transform(ops.transpose(images, (0, 2, 3, 1)), training)
            return ops.transpose(out, (0, 3, 1, 2))
        if axes == "bhw":
            return self.transform(images[..., None], training)[..., 0]
        if axes == "hwc":
            return self.transform(images[None], training)[0]
        return self.transform(images, training)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def compute_output_spec(self, images: Any, training: bool = True) -> Any:
        if self._inspect(images) == "hwc":
            raise ValueError(
                f"Inside a model, {type(self).__name__} needs a channel axis: it would take a "
                f"batch of this shape for one image. Received: shape {images.shape}."
            )
        return keras.KerasTensor(self.compute_output_shape(images.shape), images.dtype)

    def stock_call(self, images: Any, name: str) -> Any:
        # Given the images' own float dtype, so that it does not autocast either.
        dtype = images.dtype if "float" in images.dtype else "float32"
        return keras.layers.Identity(name=name, dtype=dtype)(images)


@backend.compiled
def _rand_augment(
    key: Tensor, images: Tensor, *, num_ops: int, magnitude: Tensor, low: Channels, high: Channels
) -> Tensor:
    slots, signs = policy.draw(key, ops.shape(images)[0], num_ops)
    dtype, on_scale = dtype_of(images), (low, high) == ((0,), (255,))
    if on_scale and dtype in ("uint8", "float32"):
        return policy.apply(images, slots, signs, magnitude)
    black = ops.array(low, "float32")
    unit = (ops.array(high, "float32") - black) / 255.0
    out = policy.apply((ops.cast(images, "float32") - black) / unit, slots, signs, magnitude)
    return to_dtype(out * unit + black, dtype)


@register
class RandAugment(ImageLayer):
    """Gives each image `num_ops` operations, each drawn from torchvision's 14.

    Args:
        num_ops: Operations for each image.
        magnitude: Strength in [0, 1]; 0.3 is torchvision's 9 of 30.
        value_range: `(black, white)`, each a number or one for each channel.
            `uint8` images default to `(0, 255)`; all others need it.
        data_format: `"channels_last"` or `"channels_first"`.
        seed: Integer that makes the draws repeatable.
    """

    arguments = ("num_ops", "magnitude", "value_range", "data_format")

    def __init__(
        self,
        *,
        num_ops: int = 2,
        magnitude: schedules.Strength = 0.3,
        value_range: Any = None,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, seed, **kwargs)
        self.num_ops = checks.integer("num_ops", num_ops, 0)
        self.magnitude = schedules.check("magnitude", magnitude, "[0, 1]")
        self.value_range = None
        if value_range is not None:
            bounds = [_channel_values("value_range", b) for b in checks.sequence(value_range)]
            sizes = {len(b) for b in bounds} - {1}
            if (
                len(bounds) != 2
                or len(sizes) > 1
                or 0 in sizes
                or np.any(np.array(bounds[0]) >= bounds[1])
            ):
                expected = "(low, high) with low < high, each a number or one for each channel"
                raise checks.invalid("value_range", expected, value_range)
            self.value_range = tuple(b[0] if len(b) == 1 else b for b in bounds)

    def _bounds(self, dtype: str) -> tuple[Channels, Channels]:
        if self.value_range is not None:
            return checks.sequence(self.value_range[0]), checks.sequence(self.value_range[1])
        if dtype != "uint8":
            raise ValueError(
                f"RandAugment needs `value_range` for {dtype} images, such as (0, 255) or (0, 1). "
                "Received: value_range=None."
            )
        return (0.0,), (255.0,)

    def check(self, height: int | None, width: int | None, channels: int, dtype: str) -> None:
        if channels not in (1, 3):
            raise ValueError(
                "RandAugment's color and contrast operations need 1 or 3 channels. "
                f"Received: {channels} channels, with data_format={self.data_format!r}."
            )
        low, high = self._bounds(dtype)
        for bound in (low, high):
            _check_channels("value_range", bound, channels)
        if "int" in dtype:
            limits = np.iinfo(dtype)
            if min(low) < limits.min or max(high) > limits.max or max(high) - min(low) <= 1:
                raise checks.invalid(
                    "value_range", f"the range of these {dtype} images", self.value_range
                )

    def transform(self, images: Tensor, training: bool) -> Tensor:
        if not training or self.num_ops == 0:
            return images
        low, high = self._bounds(dtype_of(images))
        magnitude = self.read(self.magnitude, 1.0)
        return _rand_augment(
            self.next_key(),
            images,
            num_ops=self.num_ops,
            magnitude=magnitude,
            low=low,
            high=high,
        )


@backend.compiled
def _random_crop(
    key: Tensor, images: Tensor, *, size: tuple[int, ...], padding: tuple[int, int], fill: Channels
) -> Tensor:
    height, width = size or ops.shape(images)[1:3]
    images = geometry.pad(images, *padding, fill)
    batch, full_height, full_width, _ = ops.shape(images)
    u = random.uniform(key, (2, batch, 1, 1, 1))
    top = random.to_integer(u[0], full_height - height + 1)
    left = random.to_integer(u[1], full_width - width + 1)
    return geometry.crop(images, top, left, height, width)


@register
class RandomCrop(ImageLayer):
    """Pads each image and cuts a window from a random place. At inference it cuts the centre.

    Args:
        height: Height of the window. By default the window has the image's size.
        width: Width of the window.
        padding: Pixels added on each side, as one number or `(vertical, horizontal)`.
        fill_value: Value of the padding, as a number or one for each channel.
        data_format: `"channels_last"` or `"channels_first"`.
        seed: Integer that makes the draws repeatable.
    """

    arguments = ("height", "width", "padding", "fill_value", "data_format")

    def __init__(
        self,
        height: int | None = None,
        width: int | None = None,
        *,
        padding: int | tuple[int, int] | None = None,
        fill_value: Any = 0,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, seed, **kwargs)
        if (height is None) != (width is None) or (height is None and padding is None):
            raise ValueError(
                "RandomCrop needs `padding`, or both `height` and `width`. "
                f"Received: height={height}, width={width}, padding={padding}."
            )
        self.height = None if height is None else checks.integer("height", height, 1)
        self.width = None if width is None else checks.integer("width", width, 1)
        sides = checks.sequence(0 if padding is None else padding)
        if len(sides) not in (1, 2):
            raise checks.invalid("padding", "one integer or (vertical, horizontal)", padding)
        self.padding = tuple(checks.integer("padding", n, 0) for n in (sides[0], sides[-1]))
        self.fill_value = _channel_values("fill_value", fill_value)

    def check(self, height: int | None, width: int | None, channels: int, dtype: str) -> None:
        _check_channels("fill_value", self.fill_value, channels)
        if "int" in dtype and not all(
            v.is_integer() and np.iinfo(dtype).min <= v <= np.iinfo(dtype).max
            for v in self.fill_value
        ):
            raise checks.invalid("fill_value", f"a value that {dtype} holds", self.fill_value)
        for name, window, image in (("height", self.height, height), ("width", self.width, width)):
            if window and image and window > image:
                raise checks.invalid(name, f"at most the image's {name}, {image}", window)

    def transform(self, images: Tensor, training: bool) -> Tensor:
        size = (self.height, self.width) if self.height and self.width else ()
        if training:
            padding, fill = (self.padding[0], self.padding[1]), tuple(self.fill_value)
            return _random_crop(self.next_key(), images, size=size, padding=padding, fill=fill)
        if not size:
            return images
        batch, height, width, channels = ops.shape(images)
        corner = (0, (height - size[0]) // 2, (width - size[1]) // 2, 0)
        return ops.slice(images, corner, (batch, *size, channels))

    def compute_output_shape(self, input_shape: Any) -> Any:
        window = {"h": self.height, "w": self.width}
        axes = self._axes(input_shape)
        return tuple(window.get(axis) or n for axis, n in zip(axes, input_shape, strict=True))

    def stock_call(self, images: Any, name: str) -> Any:
        if self.height is None:
            return super().stock_call(images, name)
        crop = keras.layers.CenterCrop(
            self.height, self.width, data_format=self.data_format, name=name, dtype="float32"
        )
        if self._axes(images.shape) == "bhw":
            return keras.ops.squeeze(crop(keras.ops.expand_dims(images, -1)), -1)
        return crop(images)


@backend.compiled
def _random_flip(key: Tensor, images: Tensor, *, mode: str) -> Tensor:
    u = random.uniform(key, (2, ops.shape(images)[0], 1, 1, 1))
    return geometry.flip(
        images, u[0] < 0.5 * ("horizontal" in mode), u[1] < 0.5 * ("vertical" in mode)
    )


@register
class RandomFlip(ImageLayer):
    """Mirrors each image with probability 1/2 in each direction that `mode` names.

    Args:
        mode: `"horizontal"`, `"vertical"` or `"horizontal_and_vertical"`. It has
            no default, since a flip that changes the class does harm.
        seed: Integer that makes the draws repeatable.
        data_format: `"channels_last"` or `"channels_first"`.
    """

    arguments = ("mode", "data_format")

    def __init__(
        self, mode: str, seed: int | None = None, data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(data_format, seed, **kwargs)
        self.mode = checks.choice("mode", mode, _FLIPS)

    def transform(self, images: Tensor, training: bool) -> Tensor:
        return _random_flip(self.next_key(), images, mode=self.mode) if training else images
