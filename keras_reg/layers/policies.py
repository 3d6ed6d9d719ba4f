"""Augmentation policies: each image gets its own operations from one table."""

import functools
import types
from collections.abc import Mapping
from typing import Any

from keras_reg import backend, checks, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.layers import tables
from keras_reg.layers.base import register
from keras_reg.layers.images import (
    INTERPOLATIONS,
    Bounds,
    Channels,
    ImageLayer,
    Result,
    channel_values,
    check_range,
    check_values,
    on_scale,
)
from keras_reg.maths import operations, policy
from keras_reg.maths.geometry import Sampling
from keras_reg.maths.policy import Entries
from keras_reg.maths.rounds import apply, augmix, follow
from keras_reg.maths.tensors import dtype_of

_COMMON = (
    *("value_range", "interpolation", "fill_value"),
    *("mask_fill_value", "dense_targets", "data_format"),
)


@backend.compiled
def _augment(
    key: Tensor,
    images: Tensor,
    *,
    rounds: tuple[Entries, ...],
    how: Sampling,
    bounds: Bounds,
    **options: Any,
) -> tuple[Tensor, list[policy.Round]]:
    drawn = policy.draw(key, ops.shape(images)[0], rounds, **options)
    skips = options.get("prob") is not None
    return on_scale(lambda x: apply(x, rounds, drawn, how, skips), images, bounds), drawn


@backend.compiled
def _augmix(key: Tensor, images: Tensor, *, bounds: Bounds, **options: Any) -> Tensor:
    return on_scale(functools.partial(augmix, key, **options), images, bounds)


class PolicyLayer(ImageLayer):
    """Abstract. Applies rounds of operations, each drawn from a table."""

    def __init__(
        self,
        rounds: tuple[Entries, ...],
        *,
        value_range: Any = None,
        interpolation: str = "nearest",
        fill_value: Any = None,
        mask_fill_value: float | None = None,
        dense_targets: bool | None = None,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, seed, **kwargs)
        self.value_range = check_range(value_range)
        self.interpolation = checks.choice("interpolation", interpolation, INTERPOLATIONS)
        self.fill_value = None if fill_value is None else channel_values("fill_value", fill_value)
        self.set_masks(dense_targets, mask_fill_value)
        names = dict.fromkeys(entry.name for entries in rounds for entry in entries)
        self.moves_pixels = self.fills = any(map(operations.moves, names))
        # A namespace, since Keras would rebuild the tuples to track them.
        coloured = [name for name in names if operations.OPERATIONS[name].needs_colour]
        self._table = types.SimpleNamespace(rounds=rounds, coloured=coloured)

    def check(self, height: int | None, width: int | None, channels: int, dtype: str) -> None:
        self.refuse_channels(self._table.coloured, channels)
        self.bounds(channels, dtype)
        if self.fill_value is not None:
            check_values("fill_value", self.fill_value, channels, dtype)

    def _scale(self, images: Tensor) -> dict[str, Any]:
        """The images' range, and how to sample them once they lie between 0 and 255."""
        low, high = bounds = self.bounds(images.shape[-1], dtype_of(images))
        fill: Channels = (0.0,)
        if self.fill_value is not None:
            parts = [tuple(p) * (images.shape[-1] // len(p)) for p in (self.fill_value, low, high)]
            fill = tuple((v - a) * 255 / (b - a) for v, a, b in zip(*parts, strict=True))
        return {"bounds": bounds, "how": Sampling(self.interpolation, "constant", fill)}

    def options(self) -> dict[str, Any]:
        """The keyword arguments of `policy.draw`."""
        raise NotImplementedError

    def transform(self, images: Tensor) -> Result:
        rounds = self._table.rounds
        if not rounds:
            return images, None
        options = {**self.options(), **self._scale(images)}
        out, drawn = _augment(self.next_key(), images, rounds=rounds, **options)

        def move(masks: Tensor, fill: float) -> Tensor:
            return follow(masks, images, drawn, tables=rounds, fill=fill)

        return out, move if self.moves_pixels else None


@register
class RandAugment(PolicyLayer):
    """Gives each image `num_ops` operations, each drawn from torchvision's 14 by default.

    Args:
        num_ops: Operations for each image.
        magnitude: Strength in [0, 1]; 0.3 is torchvision's 9 of 30.
        magnitude_stddev: Normal noise on each operation's magnitude, which stays in [0, 1].
        prob: Chance that a drawn operation is applied, or a dict of these by operation.
        operations: `"torchvision"`, `"timm"`, a list of names, or a dict from names to
            their amount at magnitude 1.
        value_range: `(black, white)`, each a number or one for each channel.
            `uint8` images default to `(0, 255)`; all others need it.
        interpolation: `"nearest"` or `"bilinear"`.
        fill_value: Value outside a warped image, or one for each channel. Black by default.
        mask_fill_value, dense_targets, data_format, seed: As in `RandomCrop`.
    """

    arguments = ("num_ops", "magnitude", "magnitude_stddev", "prob", "operations", *_COMMON)

    def __init__(
        self,
        *,
        num_ops: int = 2,
        magnitude: schedules.Strength = 0.3,
        magnitude_stddev: float = 0.0,
        prob: Any = 1.0,
        operations: Any = None,
        **kwargs: Any,
    ) -> None:
        sets = tables.RAND_AUGMENT
        operations = tables.check_operations(operations, sets["torchvision"], sets)
        ranges = operations if isinstance(operations, dict) else sets[operations or "torchvision"]
        if isinstance(prob, Mapping) and "class_name" not in prob:
            if not prob.keys() <= ranges.keys():
                raise checks.invalid("prob", f"keyed by operations of {', '.join(ranges)}", prob)
            prob = probs = {k: checks.number("prob", v, "[0, 1]") for k, v in prob.items()}
        else:
            prob = schedules.check("prob", prob, "[0, 1]")
            probs = dict.fromkeys(ranges, prob) if isinstance(prob, float) else {}
        num_ops = checks.integer("num_ops", num_ops, 0)
        super().__init__((tables.entries(ranges, probs),) * num_ops, **kwargs)
        self.num_ops, self.prob, self.operations = num_ops, prob, operations
        self.magnitude = schedules.check("magnitude", magnitude, "[0, 1]")
        self.magnitude_stddev = checks.number("magnitude_stddev", magnitude_stddev, "[0, 1]")

    def options(self) -> dict[str, Any]:
        return {
            "magnitude": self.read(self.magnitude, 1.0),
            "stddev": self.magnitude_stddev,
            "prob": None if isinstance(self.prob, (float, Mapping)) else self.read(self.prob, 1.0),
        }


@register
class TrivialAugment(PolicyLayer):
    """Gives each image one operation at a random magnitude: torchvision's TrivialAugmentWide.

    Args:
        magnitude: The largest magnitude, in [0, 1]. Each image's is one of 31 from 0 to it.
        operations: A list of names, or a dict from names to their amount at magnitude 1.
        **kwargs: `value_range`, `interpolation`, `fill_value`, `mask_fill_value`,
            `dense_targets`, `data_format` and `seed`, as in `RandAugment`.
    """

    arguments = ("magnitude", "operations", *_COMMON)

    def __init__(
        self, *, magnitude: schedules.Strength = 1.0, operations: Any = None, **kwargs: Any
    ) -> None:
        operations = tables.check_operations(operations, tables.TRIVIAL_AUGMENT, {})
        super().__init__((tables.entries(operations or tables.TRIVIAL_AUGMENT, {}),), **kwargs)
        self.magnitude, self.operations = (
            schedules.check("magnitude", magnitude, "[0, 1]"),
            operations,
        )

    def options(self) -> dict[str, Any]:
        return {"magnitude": self.read(self.magnitude, 1.0), "bins": 31}


@register
class AutoAugment(PolicyLayer):
    """Gives each image one of a policy's sub-policies: operations that each apply by chance.

    Args:
        policy: `"imagenet"`, `"cifar10"`, `"svhn"`, or a list of sub-policies, each a
            list of `(operation, chance, magnitude)` with the magnitude in [0, 1].
        **kwargs: `value_range`, `interpolation`, `fill_value`, `mask_fill_value`,
            `dense_targets`, `data_format` and `seed`, as in `RandAugment`.
    """

    arguments = ("policy", *_COMMON)

    def __init__(self, policy: Any = "imagenet", **kwargs: Any) -> None:
        policy = tables.check_policy(policy)
        super().__init__(tables.sub_policies(policy), **kwargs)
        self.policy = policy

    def options(self) -> dict[str, Any]:
        return {"magnitude": 1.0, "dealt_once": True}


@register
class AugMix(PolicyLayer):
    """Blends each image with several chains of operations on it.

    Args:
        severity: Each operation's magnitude is uniform from 0 to this, in [0, 1].
        num_chains: Chains for each image.
        chain_depth: Operations in a chain, or the bounds between which that is uniform.
        alpha: α of the Dirichlet weights of the chains, and of the Beta weight of the image.
        operations: A list of names, or a dict from names to their amount at magnitude 1.
        interpolation: `"bilinear"` or `"nearest"`.
        value_range, fill_value, dense_targets, data_format, seed: As in `RandAugment`.
    """

    arguments = ("severity", "num_chains", "chain_depth", "alpha", "operations", *_COMMON)

    def __init__(
        self,
        *,
        severity: schedules.Strength = 0.3,
        num_chains: int = 3,
        chain_depth: int | tuple[int, int] = (1, 3),
        alpha: float = 1.0,
        operations: Any = None,
        interpolation: str = "bilinear",
        **kwargs: Any,
    ) -> None:
        operations = tables.check_operations(operations, tables.AUGMIX, {})
        entries = tables.entries(operations or tables.AUGMIX, {})
        super().__init__((entries,), interpolation=interpolation, **kwargs)
        self.operations, self.fills = operations, False
        self.severity = schedules.check("severity", severity, "[0, 1]")
        self.num_chains = checks.integer("num_chains", num_chains, 1)
        depths = [checks.integer("chain_depth", n, 1) for n in checks.sequence(chain_depth)]
        if len(depths) not in (1, 2) or depths != sorted(depths):
            raise checks.invalid("chain_depth", "one integer or (least, most)", chain_depth)
        self.chain_depth = (depths[0], depths[-1])
        self.alpha = checks.number("alpha", alpha, "(0, inf)")

    def transform(self, images: Tensor) -> Result:
        severity = self.read(self.severity, 1.0)
        out = _augmix(
            self.next_key(),
            images,
            entries=self._table.rounds[0],
            severity=severity,
            chains=self.num_chains,
            depths=tuple(self.chain_depth),
            alpha=self.alpha,
            **self._scale(images),
        )
        return out, _refuse_masks if self.moves_pixels else None


def _refuse_masks(masks: Tensor, fill: float) -> Tensor:
    raise ValueError(
        "AugMix blends copies of an image that moved in different ways, so no mask fits the "
        "result. Pass `operations` without shear, translate and rotate, and move images and masks "
        f"with another layer. Received: masks of shape {tuple(masks.shape)}."
    )
