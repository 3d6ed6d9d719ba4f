"""Operations that move pixels, by nearest sampling.

Images are `(batch, height, width, channels)` of any dtype, and an amount is
one float for each image, as `(batch, 1, 1, 1)`. The definitions are those of
torchvision's RandAugment.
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


def _sample(images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Reads the pixel under each point, where pixel i covers [i, i + 1), or 0 outside."""
    _, height, width, _ = ops.shape(images)
    # Clipping into a frame of zeros takes fewer passes than masking the result.
    framed = ops.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    rows = ops.cast(ops.clip(y + 1.0, 0.0, as_float(height) + 1.0), "int32")
    columns = ops.cast(ops.clip(x + 1.0, 0.0, as_float(width) + 1.0), "int32")
    return _gather(framed, rows, columns)


def _centres(height: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    y, x = ops.arange(height, dtype="float32") + 0.5, ops.arange(width, dtype="float32") + 0.5
    return y[:, None, None], x[:, None]


def shear_x(images: Tensor, slope: Tensor) -> Tensor:
    """Slides each row left by `slope` times its distance from the top."""
    y, x = _centres(*ops.shape(images)[1:3])
    return _sample(images, y, x + slope * y)


def shear_y(images: Tensor, slope: Tensor) -> Tensor:
    """Slides each column up by `slope` times its distance from the left."""
    y, x = _centres(*ops.shape(images)[1:3])
    return _sample(images, y + slope * x, x)


def translate_x(images: Tensor, share: Tensor) -> Tensor:
    """Moves right by a share of the width, cut to whole pixels."""
    _, height, width, _ = ops.shape(images)
    y, x = _centres(height, width)
    return _sample(images, y, x - ops.trunc(share * as_float(width)))


def translate_y(images: Tensor, share: Tensor) -> Tensor:
    """Moves down by a share of the height, cut to whole pixels."""
    _, height, width, _ = ops.shape(images)
    y, x = _centres(height, width)
    return _sample(images, y - ops.trunc(share * as_float(height)), x)


def rotate(images: Tensor, radians: Tensor) -> Tensor:
    """Turns anticlockwise about the centre."""
    _, height, width, _ = ops.shape(images)
    y, x = _centres(height, width)
    middle_y, middle_x = as_float(height) / 2, as_float(width) / 2
    y, x, cos, sin = y - middle_y, x - middle_x, ops.cos(radians), ops.sin(radians)
    return _sample(images, (cos * y + middle_y) + sin * x, (cos * x + middle_x) - sin * y)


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
