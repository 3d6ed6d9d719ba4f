"""Operations that move pixels.

Images are `(batch, height, width, channels)` of any dtype, and come back in it. A
parameter has one value for each image, as `(batch, 1, 1, 1)`. Positions are in
pixels from the top left corner, so the first pixel's centre is at (0.5, 0.5).
"""

import functools
import math
from typing import NamedTuple, TypeAlias

from keras_reg import backend
from keras_reg.backend import Tensor, ops
from keras_reg.maths.tensors import as_float, dtype_of, least, to_dtype, whole, widen

Size: TypeAlias = tuple[Tensor, Tensor]


class Sampling(NamedTuple):
    """How to read an image between its pixels and beyond its borders, in Keras's terms."""

    interpolation: str = "nearest"
    fill_mode: str = "constant"
    #: One value, or one for each channel.
    fill: tuple[float, ...] = (0.0,)


class Box(NamedTuple):
    """A rectangle of whole pixels in each image, as floats."""

    top: Tensor
    left: Tensor
    height: Tensor
    width: Tensor


def _index(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The position of `images[b, rows[b, y, x], columns[b, y, x]]` among all pixels."""
    batch, height, width, _ = ops.shape(images)
    first = ops.arange(batch, dtype="int32")[:, None, None, None] * (height * width)
    return (ops.cast(rows, "int32") * width + first) + ops.cast(columns, "int32")


def _read(images: Tensor, index: Tensor) -> Tensor:
    channels = ops.shape(images)[-1]
    pixels = ops.reshape(images, (-1,) if images.shape[-1] == 1 else (-1, channels))
    out = ops.take_rows(pixels, ops.reshape(index, (-1,)))
    return ops.reshape(out, (*ops.shape(index)[:3], channels))


def _read_runs(images: Tensor, index: Tensor, length: Tensor) -> Tensor:
    """Rows of `length` pixels, each of which begins at an index."""
    channels = ops.shape(images)[-1]
    pixels = ops.reshape(images, (-1, channels))
    out = ops.take_runs(pixels, ops.reshape(backend.stored(index), (-1,)), length)
    return ops.reshape(out, (*ops.shape(index)[:2], length, channels))


def _centres(height: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    y, x = (ops.arange(n, dtype="float32") + 0.5 for n in (height, width))
    return y[:, None, None], x[:, None]


def pad(images: Tensor, rows: Size, columns: Size, fill: tuple[float, ...]) -> Tensor:
    """Adds borders before and after. `fill` is one value, or one for each channel."""
    widths = ((0, 0), rows, columns, (0, 0))
    if len(set(fill)) == 1:
        return ops.pad_with(images, widths, fill[0])
    inside = ops.pad(ops.ones((1, *ops.shape(images)[1:3], 1)), widths) > 0
    colour = ops.cast(ops.constant(fill, "float32"), images.dtype)
    return ops.where(inside, ops.pad(images, widths), colour)


def _fold(position: Tensor, size: Tensor, mode: str) -> Tensor:
    """The position that stands for one beyond the borders, unless they are filled."""
    if mode == "wrap":
        return position - ops.floor(position / size) * size
    if mode == "reflect":
        position = ops.abs(position - ops.round(position / (2.0 * size)) * (2.0 * size))
    return position if mode == "constant" else ops.clip(position, 0.5, size - 0.5)


def _hat(distance: Tensor) -> Tensor:
    return ops.relu(1.0 - ops.abs(distance))


def sample(images: Tensor, y: Tensor, x: Tensor, how: Sampling) -> Tensor:
    """Reads each image at the positions `y` and `x`, which broadcast."""
    height, width = map(as_float, ops.shape(images)[1:3])
    mode, smooth = how.fill_mode, how.interpolation == "bilinear"
    fill = ops.constant(how.fill, "float32") if mode == "constant" and any(how.fill) else None
    if smooth and mode in backend.BILINEAR_MODES:
        return to_dtype(backend.bilinear(widen(images), y, x, mode, fill), dtype_of(images))
    y, x = _fold(y, height, mode), _fold(x, width, mode)
    if smooth and mode == "wrap":
        images = ops.concatenate([images[:, -1:], images, images[:, :1]], 1)
        images = ops.concatenate([images[:, :, -1:], images, images[:, :, :1]], 2)
        return _bilinear(images, y + 0.5, x + 0.5, None)
    if smooth:
        return _bilinear(images, y - 0.5, x - 0.5, fill)
    if mode != "constant":
        index = _index(images, ops.clip(y, 0.0, height - 1.0), ops.clip(x, 0.0, width - 1.0))
        return _read(images, backend.stored(index))
    if not backend.FUSES:
        # Clipping into a frame takes fewer passes than masking, but XLA vectorizes only the latter.
        framed = pad(images, (1, 1), (1, 1), how.fill)
        y, x = ops.clip(y + 1.0, 0.0, height + 1.0), ops.clip(x + 1.0, 0.0, width + 1.0)
        return _read(framed, _index(framed, y, x))
    within = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    index = backend.stored(ops.where(within, _index(images, y, x), -1))
    outside = ops.cast(ops.constant(how.fill, "float32"), images.dtype)
    return ops.where(index < 0, outside, _read(images, ops.maximum(index, 0)))


def _slide(images: Tensor, y: Tensor, x: Tensor, fill: tuple[float, ...]) -> Tensor:
    """Nearest sampling where each row moves as a whole. `y` and `x` place its first pixel."""
    _, height, width, _ = ops.shape(images)
    # The border after a row is also the one before the next.
    framed, w = pad(images, (1, 0), (0, width), fill), as_float(width)
    within = (y >= 0) & (y < as_float(height))
    rows, first = ops.where(within, y + 1.0, 0.0), ops.where(within, ops.clip(x, -w, w), 0.0)
    return _read_runs(framed, _index(framed, ops.floor(rows), ops.floor(first)), width)


def _bilinear(images: Tensor, y: Tensor, x: Tensor, fill: Tensor | None) -> Tensor:
    """Weighs the nearest 2×2 pixels inside the image. What they leave of 1 goes to `fill`."""
    _, height, width, _ = ops.shape(images)
    # The step to the second pixel, which is 0 where there is only one.
    down, right = least(height - 1, 1), least(width - 1, 1)
    top = ops.clip(ops.floor(y), 0.0, as_float(height - 1 - down))
    left = ops.clip(ops.floor(x), 0.0, as_float(width - 1 - right))
    corner, y, x = map(backend.stored, (_index(images, top, left), y - top, x - left))
    upper, lower = _hat(y), _hat(y - 1.0) * as_float(down)
    first, second = _hat(x), _hat(x - 1.0) * as_float(right)

    def weighted(values: Tensor, weight: Tensor) -> Tensor:
        return widen(values) * ops.cast(weight, widen(images).dtype)

    def row(index: Tensor) -> Tensor:
        return weighted(_read(images, index), first) + weighted(
            _read(images, index + right), second
        )

    out = weighted(row(corner), upper) + weighted(row(corner + down * width), lower)
    if fill is not None:
        out = out + ops.cast(fill * (1.0 - (upper + lower) * (first + second)), out.dtype)
    return to_dtype(out, dtype_of(images))


def warp(images: Tensor, how: Sampling, frame: Size | None = None, **amounts: Tensor) -> Tensor:
    """Applies the warps of torchvision's policies. Give each image at most one that is not 0.

    `shear_x` and `shear_y` are slopes about the top left corner. `shift_x` and `shift_y`
    are in pixels, and `translate_x` and `translate_y` are shares of the size; both are cut
    to whole pixels. `rotate` is anticlockwise about the centre, in degrees.

    For a mask, `frame` is the size of the image that it covers.
    """
    _, height, width, _ = ops.shape(images)
    if all(name.startswith(("shift", "translate")) for name in amounts):
        how = how._replace(interpolation="nearest")
    nearest = how.interpolation == "nearest"
    slides = nearest and how.fill_mode == "constant" and frame is None
    slides = slides and not amounts.keys() & {"rotate", "shear_y"}
    y, x = _centres(height, 1 if slides else width)
    h, w = map(as_float, frame or (height, width))
    if frame is not None:
        y, x = y * (h / as_float(height)), x * (w / as_float(width))
    # Where each pixel comes from. A term that is left out keeps the result narrow, and cheap.
    source = {"y": y, "x": x}
    if "rotate" in amounts:
        angle, dy, dx = amounts["rotate"] * (math.pi / 180), y - h / 2, x - w / 2
        cos, sin = ops.cos(angle), ops.sin(angle)
        source = {"y": (cos * dy + h / 2) + sin * dx, "x": (cos * dx + w / 2) - sin * dy}
    for axis, size, across in (("y", h, x), ("x", w, y)):
        for name, unit in ((f"shift_{axis}", 1.0), (f"translate_{axis}", size)):
            if name in amounts:
                source[axis] = source[axis] - ops.trunc(amounts[name] * unit)
        if f"shear_{axis}" in amounts:
            shear = amounts[f"shear_{axis}"] * across
            # Rounded first, so that a row moves alike whether it slides or is sampled.
            source[axis] = source[axis] + (ops.floor(shear + 0.5) if nearest else shear)
    y, x = source["y"], source["x"]
    if frame is not None:
        y, x = y * (as_float(height) / h), x * (as_float(width) / w)
    return _slide(images, y, x, how.fill) if slides else sample(images, y, x, how)


def crop(images: Tensor, top: Tensor, left: Tensor, size: Size) -> Tensor:
    """Cuts a window from each image. `top` and `left` are `int32`; the window lies inside."""
    rows = top + ops.arange(size[0], dtype="int32")[:, None, None]
    return _read_runs(images, _index(images, rows, left), size[1])


def flip(images: Tensor, axis: int, chosen: Tensor) -> Tensor:
    """Reverses axis 1 or 2 in the images whose entry is true."""
    if backend.shapes_are_free(images):
        return backend.flip_chosen(images, axis, chosen)
    _, height, width, _ = ops.shape(images)
    y, x = ops.arange(height, dtype="int32")[:, None, None], ops.arange(width, dtype="int32")
    if axis == 1:
        return _read_runs(
            images, _index(images, ops.where(chosen, height - 1 - y, y), y * 0), width
        )
    return _read(images, _index(images, y, ops.where(chosen, width - 1 - x[:, None], x[:, None])))


def window(masks: Tensor, box: Box, frame: Size, size: Size, fill: tuple[float, ...]) -> Tensor:
    """Scales a box to `size` by nearest sampling, for masks that cover images of size `frame`.

    The box and `size` are in the images' pixels. The masks keep their own resolution.
    """
    own = [as_float(n) / as_float(m) for n, m in zip(ops.shape(masks)[1:3], frame, strict=True)]
    height, width = (whole(as_float(n) * scale + 0.999) for n, scale in zip(size, own, strict=True))
    y, x = _centres(height, width)
    y = (box.top + y * (box.height / as_float(height))) * own[0]
    x = (box.left + x * (box.width / as_float(width))) * own[1]
    return sample(masks, y, x, Sampling(fill=fill))


def resize(images: Tensor, box: Box, size: Size) -> Tensor:
    """Scales a box of each image to `size`, bilinearly and with antialiasing, as PIL does."""
    if backend.shapes_are_free(images):
        if dtype_of(images) == "uint8":
            return backend.resize_boxes(images, box, size)
        return to_dtype(backend.resize_boxes(widen(images), box, size), dtype_of(images))
    for first, length, count in ((box.top, box.height, size[0]), (box.left, box.width, size[1])):
        out = to_dtype(_resize_rows(images, first, length, count), dtype_of(images))
        images = backend.stored(ops.transpose(backend.stored(out), (0, 2, 1, 3)))
    return images


def _resize_rows(images: Tensor, first: Tensor, length: Tensor, count: Tensor) -> Tensor:
    """Turns `length` rows into `count`, under a triangle as wide as a row of either."""
    batch, height, width, channels = ops.shape(images)
    step = length / as_float(count)
    reach, (centres, _) = ops.clip(step, 1.0, 2.0**30), _centres(count, 1)
    centres = centres * step
    lowest = ops.floor(centres - reach + 0.5)
    offset = (
        ops.cast(first, "int32") + ops.arange(batch, dtype="int32")[:, None, None, None] * height
    )
    rows = ops.reshape(images, (batch * height, width, channels))

    def tap(i: Tensor) -> tuple[Tensor, Tensor]:
        row = lowest + as_float(i)
        inside = (row >= 0) & (row < length)
        weight = ops.where(inside, _hat((row + 0.5 - centres) / reach), 0.0)
        index = ops.cast(ops.where(inside, row, 0.0), "int32") + offset
        values = widen(ops.take_rows(rows, ops.reshape(backend.stored(index), (-1,))))
        weight = ops.cast(backend.stored(weight), values.dtype)
        return ops.reshape(values, (batch, count, width, channels)) * weight, weight

    def add(i: Tensor, sums: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        values, weight = tap(i)
        return sums[0] + values, sums[1] + weight

    taps = (2 * height + count - 1) // count
    if ops.is_tensor(taps):
        total, weight = ops.fori_loop(1, ops.maximum(taps, 2), add, tap(0))
    else:
        total, weight = functools.reduce(lambda s, i: add(i, s), range(1, max(taps, 2)), tap(0))
    return total * (1.0 / weight)


def paste(images: Tensor, box: Box, values: Tensor) -> Tensor:
    """Puts `values`, which broadcast to the images, into each image's box."""
    values = ops.cast(backend.like_rows(values, images), images.dtype)
    if backend.shapes_are_free(images):
        return backend.paste_boxes(images, box, values)
    y, x = _centres(*ops.shape(images)[1:3])
    rows = (y > box.top) & (y < box.top + box.height)
    return ops.where(rows & ((x > box.left) & (x < box.left + box.width)), values, images)
