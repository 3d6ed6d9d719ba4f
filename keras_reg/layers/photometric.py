"""Colour jitter and erasing, drawn for each image. Neither moves a pixel."""

from typing import Any

from keras_reg import backend, checks, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.layers.base import register
from keras_reg.layers.images import (
    Bounds,
    Channels,
    ImageLayer,
    Result,
    channel_values,
    check_range,
    check_values,
    on_scale,
)
from keras_reg.maths import boxes, geometry, random
from keras_reg.maths.operations import OPERATIONS
from keras_reg.maths.tensors import dtype_of, is_float, to_dtype, widen

#: Argument of ColorJitter -> its operation, and the value that changes nothing.
_JITTERS = {
    "brightness": ("brightness", 1),
    "contrast": ("contrast", 1),
    "saturation": ("color", 1),
    "hue": ("hue", 0),
}


@backend.compiled
def _jitter(
    key: Tensor, images: Tensor, *, ranges: tuple[tuple[str, float, float], ...], bounds: Bounds
) -> Tensor:
    def apply(x: Tensor, u: Tensor) -> Tensor:
        out = widen(x)
        for i, (name, *amounts) in enumerate(ranges):
            function = OPERATIONS[name].function
            assert function is not None
            out = function(out, random.to_interval(u[:, i], amounts))
        return to_dtype(out, dtype_of(x))

    u = random.uniform(key, (ops.shape(images)[0], len(ranges), 1, 1, 1))
    return backend.in_blocks(
        lambda x, u: on_scale(lambda x: apply(x, u), x, bounds), images, u, parts=3
    )


@register
class ColorJitter(ImageLayer):
    """Changes each image's brightness, contrast, saturation and hue, in that order.

    With none of the four given, the first three are 0.4.

    Args:
        brightness: Bounds of a factor. One number b stands for `(max(0, 1 − b), 1 + b)`.
        contrast: Likewise.
        saturation: Likewise.
        hue: Bounds of a turn, in [−0.5, 0.5]. One number h stands for `(-h, h)`.
        value_range, data_format, seed: As in `RandAugment`.
    """

    arguments = (*_JITTERS, "value_range", "data_format")

    def __init__(
        self,
        brightness: Any = None,
        contrast: Any = None,
        saturation: Any = None,
        hue: Any = None,
        *,
        value_range: Any = None,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, seed, **kwargs)
        given = (brightness, contrast, saturation, hue)
        if all(value is None for value in given):
            given = (0.4, 0.4, 0.4, None)
        for (name, (_, centre)), value in zip(_JITTERS.items(), given, strict=True):
            interval = "[0, inf)" if centre else "[-0.5, 0.5]"
            setattr(
                self, name, checks.bounds(name, 0 if value is None else value, interval, centre)
            )
        self.value_range = check_range(value_range)

    def _active(self) -> dict[str, tuple[str, float, float]]:
        """For each argument that changes something, its operation and the bounds of its amount."""
        ranges = {
            name: (operation, getattr(self, name)[0] - centre, getattr(self, name)[1] - centre)
            for name, (operation, centre) in _JITTERS.items()
        }
        return {name: found for name, found in ranges.items() if any(found[1:])}

    def check(self, height: int | None, width: int | None, channels: int, dtype: str) -> None:
        active = self._active()
        self.refuse_channels(
            [k for k, v in active.items() if OPERATIONS[v[0]].needs_colour], channels
        )
        if channels == 1 and active and active.keys() <= {"saturation", "hue"}:
            raise ValueError(
                f"ColorJitter would do nothing: {' and '.join(active)} cannot change grey images. "
                "Received: 1 channel."
            )
        self.bounds(channels, dtype)

    def transform(self, images: Tensor) -> Result:
        ranges = tuple(self._active().values())
        if not ranges:
            return images, None
        bounds = self.bounds(images.shape[-1], dtype_of(images))
        return _jitter(self.next_key(), images, ranges=ranges, bounds=bounds), None


@backend.compiled
def _erase(
    key: Tensor, images: Tensor, *, prob: Tensor, fill: Channels | None, bounds: Any, **ranges: Any
) -> Tensor:
    batch, height, width, _ = ops.shape(images)
    box, found = boxes.draw(key, batch, (height, width), margin=1, **ranges)
    chosen = found & (random.uniform(random.child_key(key, 0), (batch, 1, 1, 1)) < prob)
    box = box._replace(height=ops.where(chosen, box.height, 0.0))
    if fill is not None:
        return geometry.paste(images, box, ops.constant(fill, "float32"))
    low, high = (backend.like_rows(ops.constant(bound, "float32"), images) for bound in bounds)

    def noise(x: Tensor, rows: Tensor) -> Tensor:
        u = random.to_uniform(random.bits(random.child_key(key, 1), ops.shape(x), rows[:1]))
        values = u * (high - low) if is_float(x) else ops.floor(u * (high - low + 1.0))
        return ops.cast(values + low, x.dtype)

    rows = ops.arange(batch, dtype="int32")
    return geometry.paste(images, box, backend.in_blocks(noise, images, rows))


@register
class RandomErasing(ImageLayer):
    """Fills a random box in some of the images. A mask stays as it is.

    Args:
        prob: Chance that an image gets a box.
        area: Bounds of the box's share of the image's area.
        ratio: Bounds of its width ÷ height.
        fill_value: A number, one for each channel, or `None` for noise that is
            uniform over `value_range`.
        value_range, data_format, seed: As in `RandAugment`. Only noise needs the range.
    """

    arguments = ("prob", "area", "ratio", "fill_value", "value_range", "data_format")

    def __init__(
        self,
        *,
        prob: schedules.Strength = 0.5,
        area: tuple[float, float] = (0.02, 0.33),
        ratio: tuple[float, float] = (0.3, 3.3),
        fill_value: Any = 0,
        value_range: Any = None,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, seed, **kwargs)
        self.prob = schedules.check("prob", prob, "[0, 1]")
        self.area = checks.bounds("area", area, "(0, 1]")
        self.ratio = checks.bounds("ratio", ratio, "(0, inf)")
        self.fill_value = None if fill_value is None else channel_values("fill_value", fill_value)
        self.value_range = check_range(value_range)

    def check(self, height: int | None, width: int | None, channels: int, dtype: str) -> None:
        if self.fill_value is None:
            self.bounds(channels, dtype)
        else:
            check_values("fill_value", self.fill_value, channels, dtype)
        if height and width:
            least, h, w = self.area[0] * height * width, height - 0.5, width - 0.5
            if least >= min(h * w, h * h * self.ratio[1], w * w / self.ratio[0]) or min(h, w) < 1:
                expected = f"small enough for a box of this `ratio` to fit {height}×{width} images"
                raise checks.invalid("area", expected, self.area)

    def transform(self, images: Tensor) -> Result:
        noise = self.fill_value is None
        prob = self.read(self.prob, 1.0)
        out = _erase(
            self.next_key(),
            images,
            prob=prob,
            fill=self.fill_value and tuple(self.fill_value),
            bounds=self.bounds(images.shape[-1], dtype_of(images)) if noise else None,
            area=tuple(self.area),
            ratio=tuple(self.ratio),
        )
        return out, None
