"""Small helpers for shapes and dtypes. A size is an `int`, or a tensor while it is unknown."""

from collections.abc import Sequence

import keras

from keras_reg.backend import Tensor, ops


def dtype_of(x: Tensor) -> str:
    """The name of a tensor's dtype."""
    return str(keras.backend.standardize_dtype(x.dtype))


def is_float(x: Tensor) -> bool:
    """Whether a tensor holds floating-point numbers."""
    return "float" in dtype_of(x)


def as_float(size: Tensor) -> Tensor:
    """A size as a float, still a Python number where it was one."""
    return size * 1.0 if not ops.is_tensor(size) else ops.cast(size, "float32")


def least(a: Tensor, b: Tensor) -> Tensor:
    """The smaller of two sizes, still a Python number where both were."""
    return ops.minimum(a, b) if ops.is_tensor(a) or ops.is_tensor(b) else min(a, b)


def whole(size: Tensor) -> Tensor:
    """A float size rounded down, still a Python number where it was one."""
    return ops.cast(size, "int32") if ops.is_tensor(size) else int(size)


def widen(x: Tensor) -> Tensor:
    """`x` as `float32`, unless it is `float64`."""
    return x if dtype_of(x) == "float64" else ops.cast(x, "float32")


def to_dtype(x: Tensor, dtype: str) -> Tensor:
    """Casts floats, rounding to the nearest where `dtype` is an integer type."""
    return ops.cast(x if "float" in dtype else ops.round(x), dtype)


def per_sample(values: Tensor, rank: int) -> Tensor:
    """Appends axes of size 1 to `values` until it has `rank` axes."""
    return values[(..., *[None] * (rank - len(values.shape)))]


def same_shape(a: Sequence[int | None], b: Sequence[int | None]) -> bool:
    """Whether two static shapes agree wherever both are known."""
    return len(a) == len(b) and all(None in (i, j) or i == j for i, j in zip(a, b, strict=True))


def class_ids(labels: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Labels as `int32` ids that are safe to index with, and where they were valid ids."""
    labels = ops.cast(labels, "float32")
    valid = (labels >= 0) & (labels < as_float(classes)) & (labels == ops.floor(labels))
    return ops.cast(ops.where(valid, labels, 0.0), "int32"), valid
