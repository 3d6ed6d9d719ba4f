"""Operations that move pixels, by nearest sampling.

Images are `(batch, height, width, channels)` of any dtype. A parameter has one
value for each image, as `(batch, 1, 1, 1)`.
"""

from keras_reg.backend import Tensor, ops
from keras_reg.maths.tensors import as_float


def _gather(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Reads `images[b, rows[b, y, x], columns[b, y, x]]`; the indices broadcast."""
    batch, height, width, channels = ops.shape(images)
    first = ops.arange(batch, dtype="int32")[:, None, None, None] * (height * width)
    index = (rows * width + first) + columns
    pixels = ops.reshape(images, (-1,) if channels == 1 else (-1, channels))
    out = ops.take_rows(pixels, ops.reshape(index, (-1,)))
    return ops.reshape(out, (*ops.shape(index)[:3], channels))


def warp(
    images: Tensor,
    shear_x: Tensor | None = None,
    shear_y: Tensor | None = None,
    translate_x: Tensor | None = None,
    translate_y: Tensor | None = None,
    rotate: Tensor | None = None,
) -> Tensor:
    """Applies the warps of torchvision's RandAugment, filling with 0.

    A shear is a slope about the top left corner. A translation is a share of the
    size, cut to whole pixels. The rotation is anticlockwise, in radians.
    """
    _, height, width, _ = ops.shape(images)
    h, w = as_float(height), as_float(width)
    y = (ops.arange(height, dtype="float32") + 0.5)[:, None, None]
    x = (ops.arange(width, dtype="float32") + 0.5)[:, None]
    # Where each pixel comes from. A term that is left out keeps the result narrow, and cheap.
    source_y, source_x = y, x
    if rotate is not None:
        cos, sin, dy, dx = ops.cos(rotate), ops.sin(rotate), y - h / 2, x - w / 2
        source_y, source_x = (cos * dy + h / 2) + sin * dx, (cos * dx + w / 2) - sin * dy
    if translate_y is not None:
        source_y = source_y - ops.trunc(translate_y * h)
    if translate_x is not None:
        source_x = source_x - ops.trunc(translate_x * w)
    if shear_y is not None:
        source_y = source_y + shear_y * x
    if shear_x is not None:
        source_x = source_x + shear_x * y
    # Clipping into a frame of zeros takes fewer passes than masking the result.
    framed = ops.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    rows = ops.cast(ops.clip(source_y + 1.0, 0.0, h + 1.0), "int32")
    return _gather(framed, rows, ops.cast(ops.clip(source_x + 1.0, 0.0, w + 1.0), "int32"))


def crop(images: Tensor, top: Tensor, left: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Cuts a window from each image. `top` and `left` are `int32`; the window lies inside."""
    rows, columns = ops.arange(height, dtype="int32"), ops.arange(width, dtype="int32")
    return _gather(images, top + rows[:, None, None], left + columns[:, None])


def pad(images: Tensor, rows: int, columns: int, fill: tuple[float, ...]) -> Tensor:
    """Adds a border on every side. `fill` is one value, or one for each channel."""
    widths = ((0, 0), (rows, rows), (columns, columns), (0, 0))
    padded = ops.pad(images, widths)
    if not any(fill):
        return padded
    inside = ops.pad(ops.ones((1, *ops.shape(images)[1:3], 1)), widths) > 0
    return ops.where(inside, padded, ops.cast(ops.array(fill, "float32"), images.dtype))


def flip(images: Tensor, horizontal: Tensor, vertical: Tensor) -> Tensor:
    """Mirrors the images whose entry is true."""
    _, height, width, _ = ops.shape(images)
    y, x = ops.arange(height, dtype="int32")[:, None, None], ops.arange(width, dtype="int32")
    rows = ops.where(vertical, height - 1 - y, y)
    columns = ops.where(horizontal, width - 1 - x[:, None], x[:, None])
    return _gather(images, rows, columns)
