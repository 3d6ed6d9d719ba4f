"""Crops, flips and rotations, drawn for each image."""

import functools
from typing import Any

import keras

from keras_reg import backend, checks
from keras_reg.backend import Tensor, ops
from keras_reg.layers.base import register
from keras_reg.layers.images import (
    INTERPOLATIONS,
    Channels,
    ImageLayer,
    Result,
    channel_values,
    check_values,
)
from keras_reg.maths import boxes, geometry, random
from keras_reg.maths.geometry import Box, Sampling
from keras_reg.maths.tensors import as_float, dtype_of, is_float

Size = tuple[int, int]
_FLIPS = ("horizontal", "vertical", "horizontal_and_vertical")
_FILL_MODES = ("reflect", "constant", "wrap", "nearest")


def _check_size(height: Any, width: Any) -> tuple[int | None, int | None]:
    if height is None and width is None:
        return None, None
    if height is None or width is None:
        raise ValueError(
            "`height` and `width` must both be given, or neither. "
            f"Received: height={height}, width={width}."
        )
    return checks.integer("height", height, 1), checks.integer("width", width, 1)


@backend.compiled
def _window(images: Tensor, box: Box, masks: Tensor, *, size: Size | None, fill: float) -> Tensor:
    frame = ops.shape(images)[1:3]
    return geometry.window(masks, box, frame, size or frame, (fill,))


def _cut(images: Tensor, out: Tensor, box: Box, size: Size | None) -> Result:
    """The result of a layer that scales `box` of the images to `size`."""
    return out, lambda masks, fill: _window(images, box, masks, size=size, fill=fill)


def _centre(images: Tensor, height: Tensor, width: Tensor) -> Box:
    _, h, w, _ = ops.shape(images)
    sides = ((h - height) // 2, (w - width) // 2, height, width)
    return Box(*(ops.convert_to_tensor(as_float(n)) for n in sides))


def _with_channel_axis(layer: ImageLayer, stock: Any, images: Any) -> Any:
    if layer.axes(images.shape) == "bhw":
        return keras.ops.squeeze(stock(keras.ops.expand_dims(images, -1)), -1)
    return stock(images)


@backend.compiled
def _random_crop(
    key: Tensor, images: Tensor, *, size: Size | None, padding: Size, fill: Channels
) -> tuple[Tensor, Box]:
    height, width = size or ops.shape(images)[1:3]
    images = geometry.pad(images, (padding[0],) * 2, (padding[1],) * 2, fill)
    batch, full_height, full_width, _ = ops.shape(images)
    u = random.uniform(key, (2, batch, 1, 1, 1))
    top = random.to_integer(u[0], full_height - height + 1)
    left = random.to_integer(u[1], full_width - width + 1)
    box = Box(*map(as_float, (top - padding[0], left - padding[1], height, width)))
    return geometry.crop(images, top, left, (height, width)), box


@register
class RandomCrop(ImageLayer):
    """Pads each image and cuts a window from a random place. At inference it cuts the centre.

    Args:
        height: Height of the window. By default the window has the image's size.
        width: Width of the window.
        padding: Pixels added on each side, as one number or `(vertical, horizontal)`.
        fill_value: Value of the padding, as a number or one for each channel.
        mask_fill_value: Value of a mask's padding. In `regularize` it defaults to the
            loss's `ignore_class`.
        dense_targets: Whether targets of rank 3 and 4 cover the image, as a mask does.
            By default their shape decides.
        data_format: `"channels_last"` or `"channels_first"`.
        seed: Integer that makes the draws repeatable.
    """

    arguments = (
        *("height", "width", "padding", "fill_value"),
        *("mask_fill_value", "dense_targets", "data_format"),
    )
    moves_pixels = True

    def __init__(
        self,
        height: int | None = None,
        width: int | None = None,
        *,
        padding: int | tuple[int, int] | None = None,
        fill_value: Any = 0,
        mask_fill_value: float | None = None,
        dense_targets: bool | None = None,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, seed, **kwargs)
        self.height, self.width = _check_size(height, width)
        if height is None and padding is None:
            raise ValueError(
                "RandomCrop needs `padding`, or both `height` and `width`. Received: padding=None."
            )
        sides = checks.sequence(0 if padding is None else padding)
        if len(sides) not in (1, 2):
            raise checks.invalid("padding", "one integer or (vertical, horizontal)", padding)
        self.padding = tuple(checks.integer("padding", n, 0) for n in (sides[0], sides[-1]))
        self.fill_value = channel_values("fill_value", fill_value)
        self.fills = any(self.padding)
        self.set_masks(dense_targets, mask_fill_value)

    def output_size(self) -> Size | None:
        return (self.height, self.width) if self.height and self.width else None

    def check(self, height: int | None, width: int | None, channels: int, dtype: str) -> None:
        check_values("fill_value", self.fill_value, channels, dtype)
        for name, window, image in (("height", self.height, height), ("width", self.width, width)):
            if window and image and window > image:
                raise checks.invalid(name, f"at most the image's {name}, {image}", window)

    def transform(self, images: Tensor) -> Result:
        size, padding = self.output_size(), (self.padding[0], self.padding[1])
        out, box = _random_crop(
            self.next_key(), images, size=size, padding=padding, fill=tuple(self.fill_value)
        )
        return _cut(images, out, box, size)

    def infer(self, images: Tensor) -> Result:
        size = self.output_size()
        if size is None:
            return images, None
        batch, height, width, channels = ops.shape(images)
        corner = (0, (height - size[0]) // 2, (width - size[1]) // 2, 0)
        out = ops.slice(images, corner, (batch, *size, channels))
        return _cut(images, out, _centre(images, *size), size)

    def stock_call(self, images: Any, name: str) -> Any:
        if self.height is None:
            return super().stock_call(images, name)
        crop = keras.layers.CenterCrop(
            self.height, self.width, data_format=self.data_format, name=name, dtype="float32"
        )
        return _with_channel_axis(self, crop, images)


@backend.compiled
def _random_resized_crop(
    key: Tensor, images: Tensor, *, size: Size | None, interpolation: str, **ranges: Any
) -> tuple[Tensor, Box]:
    batch, *frame, _ = ops.shape(images)
    own = (frame[0], frame[1])
    box, _ = boxes.draw(key, batch, own, **ranges)
    if interpolation == "nearest":
        return geometry.window(images, box, own, size or own, (0.0,)), box
    return geometry.resize(images, box, size or own), box


@register
class RandomResizedCrop(ImageLayer):
    """Cuts a box of random area and proportions from each image, and scales it to one size.

    At inference it is Keras's `Resizing` with `crop_to_aspect_ratio=True`.

    Args:
        height: Height of the result. By default the result has the image's size.
        width: Width of the result.
        scale: Bounds of the box's share of the image's area.
        ratio: Bounds of its width ÷ height.
        interpolation: `"bilinear"`, which antialiases, or `"nearest"`.
        dense_targets, data_format, seed: As in `RandomCrop`.
    """

    arguments = (
        *("height", "width", "scale", "ratio"),
        *("interpolation", "dense_targets", "data_format"),
    )
    moves_pixels = True

    def __init__(
        self,
        height: int | None = None,
        width: int | None = None,
        *,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
        dense_targets: bool | None = None,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, seed, **kwargs)
        self.height, self.width = _check_size(height, width)
        self.scale = checks.bounds("scale", scale, "(0, 1]")
        self.ratio = checks.bounds("ratio", ratio, "(0, inf)")
        self.interpolation = checks.choice("interpolation", interpolation, INTERPOLATIONS)
        self.set_masks(dense_targets)

    output_size = RandomCrop.output_size

    def transform(self, images: Tensor) -> Result:
        out, box = _random_resized_crop(
            self.next_key(),
            images,
            size=self.output_size(),
            interpolation=self.interpolation,
            area=tuple(self.scale),
            ratio=tuple(self.ratio),
        )
        return _cut(images, out, box, self.output_size())

    def _resize(self, images: Any, data_format: str = "channels_last") -> Any:
        """In stock operations, for tensors that are symbolic or not."""
        out = keras.ops.image.resize(
            keras.ops.cast(images, "float32"),
            self.output_size(),
            self.interpolation,
            crop_to_aspect_ratio=True,
            data_format=data_format,
        )
        return keras.ops.cast(out if is_float(images) else keras.ops.round(out), dtype_of(images))

    def infer(self, images: Tensor) -> Result:
        size = self.output_size()
        if size is None:
            return images, None
        _, h, w, _ = ops.shape(images)
        sides = (ops.minimum(h, w * size[0] // size[1]), ops.minimum(w, h * size[1] // size[0]))
        return _cut(images, self._resize(images), _centre(images, *sides), size)

    def stock_call(self, images: Any, name: str) -> Any:
        if self.height is None:
            return super().stock_call(images, name)
        resize = functools.partial(self._resize, data_format=self.data_format)
        return _with_channel_axis(self, resize, images)


@backend.compiled
def _random_flip(key: Tensor, images: Tensor, *, mode: str) -> Tensor:
    chosen = random.bits(key, (2, ops.shape(images)[0], 1, 1, 1)) < 0
    for row, (name, axis) in enumerate((("horizontal", 2), ("vertical", 1))):
        images = geometry.flip(images, axis, chosen[row]) if name in mode else images
    return images


@register
class RandomFlip(ImageLayer):
    """Mirrors each image with probability 1/2 in each direction that `mode` names.

    Args:
        mode: `"horizontal"`, `"vertical"` or `"horizontal_and_vertical"`. It has
            no default, since a flip that changes the class does harm.
        seed, data_format, dense_targets: As in `RandomCrop`.
    """

    arguments = ("mode", "dense_targets", "data_format")
    moves_pixels = True

    def __init__(
        self,
        mode: str,
        seed: int | None = None,
        data_format: str | None = None,
        *,
        dense_targets: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, seed, **kwargs)
        self.mode = checks.choice("mode", mode, _FLIPS)
        self.set_masks(dense_targets)

    def transform(self, images: Tensor) -> Result:
        flip = functools.partial(_random_flip, self.next_key(), mode=self.mode)
        return flip(images), lambda masks, fill: flip(masks)


@backend.compiled
def _random_rotation(
    key: Tensor, x: Tensor, images: Tensor | None, *, turns: tuple[float, ...], how: Sampling
) -> Tensor:
    """Rotates images, or masks that cover `images`."""
    degrees = random.to_interval(random.uniform(key, (ops.shape(x)[0], 1, 1, 1)), turns) * 360.0
    frame = None if images is None else ops.shape(images)[1:3]
    return backend.in_blocks(lambda x, d: geometry.warp(x, how, frame, rotate=d), x, degrees)


@register
class RandomRotation(ImageLayer):
    """Rotates each image about its centre. The arguments are Keras's; unlike that, it compiles.

    Args:
        factor: Bounds of the anticlockwise angle, as shares of a full turn. One
            number f stands for `(-f, f)`.
        fill_mode: `"reflect"`, `"constant"`, `"wrap"` or `"nearest"`.
        interpolation: `"bilinear"` or `"nearest"`.
        fill_value: Value outside the image under `"constant"`, or one for each channel.
        seed, data_format, mask_fill_value, dense_targets: As in `RandomCrop`.
    """

    arguments = (
        *("factor", "fill_mode", "interpolation", "fill_value"),
        *("mask_fill_value", "dense_targets", "data_format"),
    )
    moves_pixels = True

    def __init__(
        self,
        factor: float | tuple[float, float],
        fill_mode: str = "reflect",
        interpolation: str = "bilinear",
        seed: int | None = None,
        fill_value: Any = 0,
        data_format: str | None = None,
        *,
        mask_fill_value: float | None = None,
        dense_targets: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, seed, **kwargs)
        self.factor = checks.bounds("factor", factor, "[-1, 1]", centre=0)
        self.fill_mode = checks.choice("fill_mode", fill_mode, _FILL_MODES)
        self.interpolation = checks.choice("interpolation", interpolation, INTERPOLATIONS)
        self.fill_value = channel_values("fill_value", fill_value)
        self.fills = fill_mode == "constant"
        self.set_masks(dense_targets, mask_fill_value)

    def check(self, height: int | None, width: int | None, channels: int, dtype: str) -> None:
        check_values("fill_value", self.fill_value, channels, dtype)

    def transform(self, images: Tensor) -> Result:
        rotate = functools.partial(_random_rotation, self.next_key(), turns=tuple(self.factor))
        how = Sampling(self.interpolation, self.fill_mode, tuple(self.fill_value))

        def move(masks: Tensor, fill: float) -> Tensor:
            return rotate(masks, images, how=Sampling("nearest", self.fill_mode, (fill,)))

        return rotate(images, None, how=how), move
