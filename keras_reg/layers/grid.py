"""Reads shapes for the mixing layers: which tensors share the spatial axes of the input."""

from collections.abc import Sequence
from typing import NamedTuple

from keras_reg import checks
from keras_reg.maths.tensors import same_shape

Shape = tuple[int | None, ...]


class Grid(NamedTuple):
    """The spatial axes of an input: the first of them, their sizes, and which are cut."""

    start: int
    sizes: Shape
    cut: tuple[bool, ...]

    @classmethod
    def of(cls, shape: Shape, data_format: str, axes: Sequence[int] | None) -> "Grid":
        """All axes but the batch and the channels, unless `axes` cuts the channel axis too."""
        rank = len(shape)
        spatial = range(1, rank - 1) if data_format == "channels_last" else range(2, rank)
        cut = set(spatial)
        if axes is not None:
            cut = {axis + rank if axis < 0 else axis for axis in axes}
            if len(cut) != len(axes) or not cut <= set(range(1, rank)):
                expected = f"distinct axes of shape {shape}, without the batch axis"
                raise checks.invalid("axes", expected, tuple(axes))
            if not cut <= set(spatial):
                spatial = range(1, rank)
        return cls(
            spatial.start, shape[spatial.start : spatial.stop], tuple(a in cut for a in spatial)
        )

    def find(self, shape: Shape) -> int | None:
        """The axis at which the grid begins in a tensor with at most one axis of channels."""
        spare = len(shape) - 1 - len(self.sizes)
        if not self.sizes or spare not in (0, 1):
            return None
        for start in (self.start, 3 - self.start) if spare else (1,):
            if same_shape(shape[start : start + len(self.sizes)], self.sizes):
                return start
        return None

    def find_target(self, shape: Shape, are_ids: bool, dense: bool | None) -> int | None:
        """`find` for a target, refusing where a wrong guess would train on wrong labels."""
        if dense is False:
            return None
        start = self.find(shape)
        if start is None and dense:
            raise ValueError(
                f"With `dense_targets=True`, targets must have the inputs' spatial shape "
                f"{self.sizes}. Received: targets of shape {shape}."
            )
        if dense is None and len(shape) == 2 and shape[1] == 1:
            return None
        could_be_classes = start is not None and len(shape) == 2 and not are_ids
        could_be_a_map = start is None and len(shape) > 2 and shape[1] != 1
        if dense is None and (could_be_classes or could_be_a_map):
            raise ValueError(
                f"CutMix cannot tell whether targets of shape {shape} hold one value for each "
                f"position of inputs with spatial shape {self.sizes}. Pass `dense_targets=False` "
                "if they describe the whole sample, or `dense_targets=True` with targets of that "
                "spatial shape."
            )
        return start
