"""Operations that change pixel values, with torchvision's definitions.

Images are `(batch, height, width, channels)` on a scale of 0 to 255, as
`uint8` or `float32`, and come back in the same dtype. An amount is one float
for each image, as `(batch, 1, 1, 1)`; at 0 the images are unchanged.
"""

import functools

from keras_reg import backend
from keras_reg.backend import Tensor, ops
from keras_reg.maths.tensors import dtype_of, is_float, to_dtype, widen

_LUMA = (0.2989, 0.587, 0.114)


def _finish(x: Tensor, images: Tensor) -> Tensor:
    return to_dtype(ops.clip(x, 0.0, 255.0), dtype_of(images))


def _levels(images: Tensor) -> Tensor:
    """The nearest of 256 levels, as `uint8`."""
    return to_dtype(ops.clip(images, 0.0, 255.0), "uint8") if is_float(images) else images


def _grey(x: Tensor) -> Tensor:
    if x.shape[-1] == 1:
        return x
    return x[..., :1] * _LUMA[0] + x[..., 1:2] * _LUMA[1] + x[..., 2:] * _LUMA[2]


def _over_pixels(reduce: Tensor, x: Tensor) -> Tensor:
    # Rows first: their values are contiguous, so the large reduction is vectorized.
    return reduce(reduce(x, 1, True), 2, True)


def _extreme(pick: Tensor, reduce: Tensor, images: Tensor) -> Tensor:
    """The least or most of each channel. XLA vectorizes `pick` far better than `reduce`."""
    while backend.FUSES and (images.shape[1] or 0) > 1:
        height = images.shape[1]
        rows = -(-height // 8)
        starts = [min(start, height - rows) for start in range(0, height, rows)]
        images = functools.reduce(pick, [images[:, start : start + rows] for start in starts])
    return widen(_over_pixels(reduce, images))


def brightness(images: Tensor, amount: Tensor) -> Tensor:
    """Scales the distance from black by 1 + amount."""
    return _finish(widen(images) * (1.0 + amount), images)


def color(images: Tensor, amount: Tensor) -> Tensor:
    """Scales each pixel's distance from its own grey by 1 + amount."""
    if images.shape[-1] == 1:
        return images
    x = widen(images)
    return _finish(x * (1.0 + amount) - _grey(x) * amount, images)


def contrast(images: Tensor, amount: Tensor) -> Tensor:
    """Scales the distance from the image's mean grey by 1 + amount."""
    x = widen(images)
    return _finish(x * (1.0 + amount) - _grey(_over_pixels(ops.mean, x)) * amount, images)


def sharpness(images: Tensor, amount: Tensor) -> Tensor:
    """Scales the distance from a 3×3 blur by 1 + amount. The border stays."""
    if any(size is not None and size < 3 for size in images.shape[1:3]):
        return images
    batch, height, width, c = ops.shape(images)
    # With a row's pixels and channels on one axis, every slice below is vectorized.
    flat = ops.reshape(images, (batch, height, width * c))
    x = widen(flat)
    strip = x[:, :-2] + x[:, 1:-1] + x[:, 2:]
    box = strip[..., : -2 * c] + strip[..., c:-c] + strip[..., 2 * c :]
    # The blur weighs the centre 5 and each neighbour 1, so x − blur = (9x − box) / 13.
    k = amount[..., 0] / 13.0
    inner = _finish(x[:, 1:-1, c:-c] * (1.0 + 9.0 * k) - box * k, images)
    middle = ops.concatenate([flat[:, 1:-1, :c], inner, flat[:, 1:-1, -c:]], 2)
    out = ops.concatenate([flat[:, :1], middle, flat[:, -1:]], 1)
    return ops.reshape(out, (batch, height, width, c))


def posterize(images: Tensor, amount: Tensor) -> Tensor:
    """Clears the lowest `round(amount)` of 8 bits."""
    mask = to_dtype(256.0 - 2.0 ** ops.round(amount), "uint8")
    coarse = _levels(images) & mask
    # Clearing no bit must not round a finer image to 256 levels.
    return ops.where(amount > 0.5, widen(coarse), images) if is_float(images) else coarse


def solarize(images: Tensor, amount: Tensor) -> Tensor:
    """Inverts the values in the top `amount` of the range."""
    # The margin settles a value that lies on the threshold the same way in every dtype.
    threshold = ops.where(amount > 0, 254.999 - 255.0 * amount, float("inf"))
    if is_float(images):
        return ops.where(images >= threshold, 255 - images, images)
    # All ones from the threshold up. Eager PyTorch vectorizes this, and no comparison.
    highest_kept = ops.cast(ops.clip(ops.floor(threshold), -1.0, 255.0), "int16")
    return images ^ ops.cast(ops.right_shift(highest_kept - ops.cast(images, "int16"), 15), "uint8")


def solarize_add(images: Tensor, amount: Tensor) -> Tensor:
    """Adds `amount`, cut to whole levels, to the values in the lower half of the range."""
    x = widen(images)
    return _finish(x + ops.floor(amount) * ops.relu(ops.sign(127.5 - x)), images)


def invert(images: Tensor, amount: Tensor) -> Tensor:
    """Swaps black and white. Ignores `amount`."""
    return 255 - images


def hue(images: Tensor, amount: Tensor) -> Tensor:
    """Turns the hue of HSV by `amount` of a full circle."""
    if images.shape[-1] == 1:
        return images
    r, g, b = ops.unstack(widen(images), 3, -1)
    most = ops.maximum(ops.maximum(r, g), b)
    chroma = most - ops.minimum(ops.minimum(r, g), b)
    # The hue in sixths of a circle, times the chroma.
    angle = ops.where(most == g, b - r + 2.0 * chroma, r - g + 4.0 * chroma)
    angle = (
        ops.where(most == r, g - b, angle) / ops.clip(chroma, 1e-12, 1e30) + 6.0 * amount[..., 0]
    )
    channels = []
    for centre in (0.0, 2.0, 4.0):
        away = angle - centre
        away = ops.abs(away - 6.0 * ops.round(away / 6.0))
        channels.append(_finish(most - chroma * ops.clip(away - 1.0, 0.0, 1.0), images))
    return ops.where(amount == 0, images, ops.stack(channels, -1))


def autocontrast(images: Tensor, amount: Tensor) -> Tensor:
    """Stretches each channel to the whole range, unless it is constant. Ignores `amount`."""
    least, most = _extreme(ops.minimum, ops.min, images), _extreme(ops.maximum, ops.max, images)
    varies = most > least
    scale = ops.where(varies, 255.0 / ops.where(varies, most - least, 1.0), 1.0)
    least, scale = (backend.like_rows(v, images) for v in (ops.where(varies, least, 0.0), scale))
    return _finish((widen(images) - least) * scale, images)


def equalize(images: Tensor, amount: Tensor) -> Tensor:
    """Flattens each channel's 256-bin histogram. Ignores `amount`."""
    batch, _, _, channels = shape = ops.shape(images)
    size = batch * channels * 256
    first_bin = ops.reshape(ops.arange(0, size, 256, dtype="int32"), (-1, 1, 1, channels))
    first_bin = backend.like_rows(first_bin, images)
    bins = ops.reshape(ops.cast(_levels(images), "int32") + first_bin, (-1,))
    counts = ops.reshape(ops.count(bins, size), (-1, 256))
    darker = ops.cumsum(counts, axis=1) - counts
    step = ops.max(darker * ops.clip(counts, 0, 1), 1, True) // 255
    table = ops.clip((darker + step // 2) // ops.clip(step, 1, 2**30), 0, 255)
    table = ops.cast(ops.where(step > 0, table, ops.arange(256, dtype="int32")), images.dtype)
    return ops.reshape(ops.take_rows(ops.reshape(backend.stored(table), (-1,)), bins), shape)
