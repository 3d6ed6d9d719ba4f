"""The table of image operations, and RandAugment on top of it.

Images are `(batch, height, width, channels)` on a scale of 0 to 255, as
`uint8` or `float32`.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from keras_reg import backend
from keras_reg.backend import Tensor, ops
from keras_reg.maths import geometry, random, tone
from keras_reg.maths.tensors import per_sample


@dataclass(frozen=True)
class Operation:
    """A function of (images, amount), its amount at magnitude 1, and whether that has a sign."""

    function: Callable[[Tensor, Tensor], Tensor]
    limit: float = 0.0
    signed: bool = False

    def amount(self, magnitude: Tensor, sign: Tensor) -> Tensor:
        """The amount for each image, given its sign of ±1 as `(batch, 1, 1, 1)`."""
        return (sign if self.signed else sign * sign) * (magnitude * self.limit)

    def __call__(self, images: Tensor, magnitude: Tensor, sign: Tensor) -> Tensor:
        return self.function(images, self.amount(magnitude, sign) if self.limit else None)


def _warp(name: str, limit: float) -> Operation:
    return Operation(lambda x, amount: geometry.warp(x, **{name: amount}), limit, signed=True)


#: Argument of `geometry.warp` -> its amount at magnitude 1.
_WARPS = {
    "shear_x": 0.3,
    "shear_y": 0.3,
    "translate_x": 150 / 331,
    "translate_y": 150 / 331,
    "rotate": math.radians(30),
}
OPERATIONS = {
    **{name: _warp(name, limit) for name, limit in _WARPS.items()},
    "brightness": Operation(tone.brightness, 0.9, signed=True),
    "color": Operation(tone.color, 0.9, signed=True),
    "contrast": Operation(tone.contrast, 0.9, signed=True),
    "sharpness": Operation(tone.sharpness, 0.9, signed=True),
    "posterize": Operation(tone.posterize, 4.0),
    "solarize": Operation(tone.solarize, 1.0),
    "autocontrast": Operation(tone.autocontrast),
    "equalize": Operation(tone.equalize),
    "identity": Operation(lambda images, amount: images),
}


_GROUPS = len(OPERATIONS)


def draw(key: Tensor, batch: Tensor, num_ops: int) -> tuple[Tensor, Tensor]:
    """Deals the samples at random into one group of ⌈batch / 14⌉ slots for each operation.

    Returns, for each round, the sample in each slot as `(num_ops, 14, size)`
    and each slot's sign as `(num_ops, 14, size, 1, 1, 1)`. An index of `batch`
    or more marks an empty slot.
    """
    size = (batch + _GROUPS - 1) // _GROUPS
    bits = random.bits(key, (2, num_ops, _GROUPS * size))
    slots = ops.reshape(ops.argsort(bits[0], axis=-1), (num_ops, _GROUPS, size))
    signs = ops.where(bits[1] < 0, -1.0, 1.0)
    return slots, ops.reshape(signs, (num_ops, _GROUPS, size, 1, 1, 1))


def apply(images: Tensor, slots: Tensor, signs: Tensor, magnitude: Tensor) -> Tensor:
    """Gives each image, in each round of `draw`, the operation of the group it is in."""
    batch, num_ops = ops.shape(images)[0], slots.shape[0]
    homes = ops.argsort(ops.reshape(slots, (num_ops, -1)), axis=-1)[:, :batch]
    if isinstance(batch, int) and batch <= _GROUPS // 3:
        return _apply_one_by_one(images, homes, signs, magnitude)

    slots = slots % batch  # An empty slot takes any image; its result is never read.
    for i in range(num_ops):
        rows = slots[i]
        if i > 0:
            # The images stay in slot order between rounds, which saves a copy.
            rows = ops.reshape(ops.take_rows(homes[i - 1], ops.reshape(rows, (-1,))), (_GROUPS, -1))
        images = _apply_groups(images, rows, signs[i], magnitude)
    return ops.take_rows(images, homes[-1])


def _apply_groups(images: Tensor, rows: Tensor, signs: Tensor, magnitude: Tensor) -> Tensor:
    """One round: the results for `images[rows]`, group after group."""
    groups = list(
        zip(
            OPERATIONS.values(),
            ops.unstack(rows, _GROUPS, 0),
            ops.unstack(signs, _GROUPS, 0),
            strict=True,
        )
    )
    parts = []
    if backend.calls_dominate(images):
        # One warp serves the first five groups, with each amount 0 outside its own group.
        n = len(_WARPS)
        amounts = ops.stack([op.amount(magnitude, sign) for op, _, sign in groups[:n]])
        amounts = ops.reshape(per_sample(ops.eye(n), 6) * amounts, (n, -1, 1, 1, 1))
        together = ops.take_rows(images, ops.reshape(rows[:n], (-1,)))
        parts.append(geometry.warp(together, **dict(zip(_WARPS, amounts, strict=True))))
        groups = groups[n:]
    parts += [op(ops.take_rows(images, group), magnitude, sign) for op, group, sign in groups]
    return ops.concatenate(parts)


def _apply_one_by_one(images: Tensor, homes: Tensor, signs: Tensor, magnitude: Tensor) -> Tensor:
    """`apply` for a batch so small that most slots are empty, and a group is one slot."""

    def augment(sample: tuple[Tensor, Tensor]) -> Tensor:
        image, groups = sample[0][None], sample[1]
        for i in range(homes.shape[0]):
            sign = ops.take_rows(signs[i], groups[i : i + 1])[0]
            branches = [functools.partial(op, image, magnitude, sign) for op in OPERATIONS.values()]
            image = ops.switch(groups[i], branches)
        return image[0]

    return ops.map(augment, (images, ops.transpose(homes)))
