"""Mixup and CutMix, drawn for each sample."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_reg import backend, checks, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.layers import batches
from keras_reg.layers.base import RandomLayer, register
from keras_reg.layers.batches import Batch
from keras_reg.layers.grid import Grid
from keras_reg.maths import mixing
from keras_reg.maths.tensors import class_ids, dtype_of, is_float

_COMMON = ("prob", "num_classes", "data_format")
_CUTTING = ("axes", "dense_targets")


def is_blendable(x: Tensor) -> bool:
    """Floats and integer images are; other integers are taken for token ids."""
    dtype, rank = dtype_of(x), len(x.shape)
    return "float" in dtype or (
        "int" in dtype and rank >= (3 if dtype in ("uint8", "uint16") else 4)
    )


@backend.compiled
def _mix_inputs(
    key: Tensor,
    xs: list[Tensor],
    *,
    starts: tuple[int | None, ...],
    cut: tuple[bool, ...],
    **rates: Any,
) -> tuple[list[Tensor], mixing.Mix]:
    grid: list[Tensor] = []
    for x, start in zip(xs, starts, strict=True):
        if start is not None:
            grid = [
                n if is_cut else None for n, is_cut in zip(ops.shape(x)[start:], cut, strict=False)
            ]
    mix = mixing.draw(key, ops.shape(xs[0])[0], grid, **rates)
    return [mixing.mix_input(x, mix, start) for x, start in zip(xs, starts, strict=True)], mix


@backend.compiled
def _one_hot(y: Tensor, *, classes: int, axis: int, squeeze: bool, ignore: int | None) -> Tensor:
    y = ops.squeeze(y, axis) if squeeze else y
    ids, valid = class_ids(y, classes)
    rows = ops.one_hot(ids, classes, axis, "float32")
    # Compiled code cannot raise, and a row of zeros would hide the bad label.
    rows = ops.where(ops.expand_dims(valid, axis), rows, np.nan)
    if ignore is None:
        return rows
    return ops.where(ops.expand_dims(ops.cast(y, "float32") == ignore, axis), 0.0, rows)


@backend.compiled
def _mix_target(y: Tensor, weight: Tensor, mix: mixing.Mix, *, start: int | None) -> Any:
    return mixing.merge(mixing.sides(y, weight, mix, start), start)


class MixingLayer(RandomLayer):
    """Abstract. Mixes each sample with another of its batch."""

    mixup_alpha: float | None = None
    cutmix_alpha: float | None = None
    switch_prob = 0.5

    def __init__(
        self,
        prob: schedules.Strength,
        num_classes: Any,
        data_format: str | None,
        seed: int | None,
        axes: Any,
        dense_targets: bool | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, **{**kwargs, "autocast": False})
        self.prob = schedules.check("prob", prob, "[0, 1]")
        self.num_classes = keras.tree.map_structure(
            lambda n: None if n is None else checks.integer("num_classes", n, 2), num_classes
        )
        self.data_format = checks.data_format(data_format)
        self.axes = None
        if axes is not None:
            self.axes = tuple(checks.integer("axes", axis) for axis in checks.sequence(axes))
            if not self.axes or 0 in self.axes:
                raise checks.invalid("axes", "one or more axes other than the batch axis", axes)
        if dense_targets is not None:
            dense_targets = checks.boolean("dense_targets", dense_targets)
        self.dense_targets = dense_targets
        self.built = True

    def mix_inputs(self, x: Any, blendable: Sequence[bool]) -> tuple[Any, mixing.Mix, Grid]:
        """Draws a mix and applies it to the leaves of `x` that are marked as blendable."""
        leaves = keras.tree.flatten(x)
        chosen = [leaf for leaf, wanted in zip(leaves, blendable, strict=True) if wanted]
        grid = self._grid(x, chosen)
        prob = self.read(self.prob, 1.0)
        mixed, mix = _mix_inputs(
            self.next_key(),
            chosen,
            starts=tuple(
                grid.find(tuple(leaf.shape)) if self.cutmix_alpha else None for leaf in chosen
            ),
            cut=grid.cut if self.cutmix_alpha else (),
            mixup_alpha=self.mixup_alpha,
            cutmix_alpha=self.cutmix_alpha,
            prob=prob,
            switch_prob=self.switch_prob,
        )
        results = map(backend.stored, mixed)  # Or the model's first layer would absorb the gather.
        leaves = [
            next(results) if wanted else leaf
            for leaf, wanted in zip(leaves, blendable, strict=True)
        ]
        return keras.tree.pack_sequence_as(x, leaves), mix, grid

    def _grid(self, x: Any, chosen: Sequence[Tensor]) -> Grid:
        if not chosen:
            received = [
                (dtype_of(v), tuple(v.shape)) for v in keras.tree.flatten(x) if v is not None
            ]
            raise ValueError(
                f"{type(self).__name__} blends floats and integer images, never token ids. For "
                "text, use manifold mixup: mix after the embedding. Cast other integers to float. "
                f"Received: inputs {received}."
            )
        shape = max((tuple(leaf.shape) for leaf in chosen), key=len)
        grid = Grid.of(shape, self.data_format, self.axes)
        if self.cutmix_alpha and not grid.sizes:
            raise ValueError(
                f"CutMix needs a spatial axis, but the inputs have shape {shape}. "
                "For tabular data use MixUp."
            )
        return grid

    def target_start(self, y: Tensor, grid: Grid, are_ids: bool) -> int | None:
        """Where the grid begins in a target that the box is pasted into, else `None`."""
        if not self.cutmix_alpha:
            return None
        return grid.find_target(tuple(y.shape), are_ids, self.dense_targets)

    def call(self, x: Any, y: Any = None, sample_weight: Any = None, training: bool = True) -> Any:
        batch, spell = batches.read(type(self).__name__, x, y, sample_weight)
        return spell(self.apply(batch, training))

    def apply(self, batch: Batch, training: bool = True, ignore: int | None = None) -> Batch:
        """Encodes the targets, the id `ignore` as zeros, and in training mixes the batch."""
        x, y, weight = batch
        inputs, targets, weights = map(keras.tree.flatten, batch)
        if any(v is None for v in targets):
            raise ValueError(
                f"{type(self).__name__} needs inputs and targets: call it on `x, y[, w]`, on one "
                'such tuple, or on a dict with the keys "images" and "labels". '
                f"Received: shapes {batches.shapes(batch)}."
            )
        batches.check_rows(batch)
        if len(weights) not in (1, len(targets)):
            raise ValueError(
                "There must be one weight for all targets or one for each. "
                f"Received: shapes {batches.shapes(batch)}."
            )
        blendable = [v is not None and is_blendable(v) for v in inputs]
        if training:
            x, mix, grid = self.mix_inputs(x, blendable)
        else:
            grid = self._grid(x, [v for v, wanted in zip(inputs, blendable, strict=True) if wanted])
        encoded = [
            self._encode(v, n, grid, ignore) for v, n in zip(targets, self._classes(y), strict=True)
        ]
        if not training:
            return Batch(x, keras.tree.pack_sequence_as(y, [v for v, _ in encoded]), weight)

        each = weights * len(targets) if len(weights) == 1 else weights
        mixed = [
            _mix_target(v, w, mix, start=start) for (v, start), w in zip(encoded, each, strict=True)
        ]
        new_weights = [w for _, w in mixed]
        if weight is not None:
            # One weight still serves all targets, unless only some of them have the box pasted in.
            alike = len({start is None for _, start in encoded}) == 1
            like = weight if alike or len(weights) > 1 else y
            weight = keras.tree.pack_sequence_as(like, new_weights[: len(keras.tree.flatten(like))])
        return Batch(x, keras.tree.pack_sequence_as(y, [v for v, _ in mixed]), weight)

    def _classes(self, y: Any) -> list[int | None]:
        """The number of classes of each target, or `None` for one that holds values."""
        targets = keras.tree.flatten(y)
        if not keras.tree.is_nested(self.num_classes):
            all_floats = all(map(is_float, targets))
            return [self.num_classes if all_floats or not is_float(v) else None for v in targets]
        classes = dict(keras.tree.flatten_with_path(self.num_classes))
        paths = [path for path, _ in keras.tree.flatten_with_path(y)]
        if not classes.keys() <= set(paths):
            raise checks.invalid(
                "num_classes", f"keyed like the targets, {paths}", self.num_classes
            )
        return [classes.get(path) for path in paths]

    def _encode(
        self, y: Tensor, classes: int | None, grid: Grid, ignore: int | None
    ) -> tuple[Tensor, int | None]:
        """Turns class ids into one-hot rows, and says where the result lies on the grid."""
        shape = tuple(y.shape)
        are_ids = (
            shape[-1] != classes if classes and len(shape) > 1 else not is_float(y) or bool(classes)
        )
        start = self.target_start(y, grid, are_ids)
        if start is not None and not self.mixup_alpha:
            return y, start  # A mask that is only pasted stays a mask.
        if classes is None:
            if not is_float(y):
                raise ValueError(
                    f"{type(self).__name__} needs `num_classes` to mix class ids; cast other "
                    f"targets to float. Received: {dtype_of(y)} targets of shape {shape}."
                )
            return y, start
        spatial = grid.find(shape) if len(shape) > 2 or start is not None else None
        bare = len(shape) == 1 or (spatial is not None and len(shape) == len(grid.sizes) + 1)
        axis = 1 if spatial is not None and (grid.start if bare else spatial) == 2 else -1
        if bare or shape[axis] != classes:
            y = _one_hot(
                y, classes=classes, axis=axis, squeeze=not bare and shape[axis] == 1, ignore=ignore
            )
        return y, None if start is None else 2 if axis == 1 else 1


@register
class MixUp(MixingLayer):
    """Blends each sample with another: `λ·x_i + (1 − λ)·x_j`, with its own λ ~ Beta(α, α).

    Args:
        alpha: α. Small values keep most samples close to one of the two.
        prob: Chance that a sample is mixed.
        num_classes: Reads targets as class ids and returns soft rows. With several
            targets, a dict or list like them. `regularize` does not need it.
        data_format: `"channels_last"` or `"channels_first"`.
        seed: Integer that makes the draws repeatable.
    """

    arguments = ("alpha", *_COMMON)

    def __init__(
        self,
        alpha: float = 0.2,
        *,
        prob: schedules.Strength = 1.0,
        num_classes: Any = None,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(prob, num_classes, data_format, seed, None, None, **kwargs)
        self.alpha = self.mixup_alpha = checks.number("alpha", alpha, "(0, inf)")


@register
class CutMix(MixingLayer):
    """Pastes a box from another sample into each; λ is the share of the sample that is left.

    Args:
        alpha: The box covers 1 − λ before the borders clip it, with λ ~ Beta(α, α).
        axes: Axes to cut; by default all but the batch and the channels.
        dense_targets: Whether targets have a value at each position, as a
            segmentation mask has. By default their shape decides.
        prob, num_classes, data_format, seed: As in `MixUp`.
    """

    arguments = ("alpha", *_CUTTING, *_COMMON)

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        prob: schedules.Strength = 1.0,
        num_classes: Any = None,
        axes: Any = None,
        dense_targets: bool | None = None,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(prob, num_classes, data_format, seed, axes, dense_targets, **kwargs)
        self.alpha = self.cutmix_alpha = checks.number("alpha", alpha, "(0, inf)")


@register
class MixUpCutMix(MixingLayer):
    """Gives each sample either `MixUp` or `CutMix`.

    Args:
        mixup_alpha: α of mixup.
        cutmix_alpha: α of CutMix.
        switch_prob: Chance that a mixed sample gets CutMix.
        prob, num_classes, axes, dense_targets, data_format, seed: As in `CutMix`.
    """

    arguments = ("mixup_alpha", "cutmix_alpha", "switch_prob", *_CUTTING, *_COMMON)

    def __init__(
        self,
        mixup_alpha: float = 0.8,
        cutmix_alpha: float = 1.0,
        *,
        prob: schedules.Strength = 1.0,
        switch_prob: float = 0.5,
        num_classes: Any = None,
        axes: Any = None,
        dense_targets: bool | None = None,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(prob, num_classes, data_format, seed, axes, dense_targets, **kwargs)
        self.mixup_alpha = checks.number("mixup_alpha", mixup_alpha, "(0, inf)")
        self.cutmix_alpha = checks.number("cutmix_alpha", cutmix_alpha, "(0, inf)")
        self.switch_prob = checks.number("switch_prob", switch_prob, "[0, 1]")
