"""Layers that decide, for each image, which other layers it goes through."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_reg import backend, checks, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.layers import masks, states, steps
from keras_reg.layers.base import RandomLayer, register
from keras_reg.layers.images import ImageLayer, Result
from keras_reg.maths import groups
from keras_reg.maths.tensors import dtype_of, is_float, same_shape, to_dtype

_ADVICE = "Give the mixing layer its own `prob`, or use MixUpCutMix."


@backend.compiled
def _choose(key: Tensor, images: Tensor, *later: Tensor, chances: tuple[float, ...]) -> Any:
    """`later` holds the chances instead, where they follow a schedule."""
    return groups.split(*groups.choose(key, ops.shape(images)[0], later or chances))


def _like(out: Tensor, images: Tensor) -> Tensor:
    """Results in the dtype of the images that they join."""
    dtype = dtype_of(images)
    if is_float(out) and not is_float(images):
        out = ops.clip(ops.cast(out, "float32"), np.iinfo(dtype).min, np.iinfo(dtype).max)
        return to_dtype(out, dtype)
    return ops.cast(out, dtype)


class ChoiceLayer(ImageLayer):
    """Abstract. Sends each image through one of several chains, and computes only that one."""

    def __init__(
        self,
        argument: str,
        chains: Sequence[Any],
        *,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        flat = [steps.flatten(argument, chain, _ADVICE) for chain in chains]
        parts = [layer for chain in flat for layer in chain]
        if not parts:
            raise checks.invalid(argument, "one or more layers", chains[0] if chains else [])

        def agreed(name: str, own: Any = None) -> Any:
            found = {own, *(getattr(layer, name, None) for layer in parts)} - {None}
            if len(found) > 1:
                raise ValueError(
                    f"The layers in `{argument}` must agree on `{name}`. "
                    f"Received: {name}={sorted(found, key=str)}."
                )
            return found.pop() if found else None

        data_format = data_format and checks.data_format(data_format)
        super().__init__(agreed("data_format", data_format), seed, **kwargs)
        self.chains = flat
        self.moves_pixels = any(map(steps.may_move, parts))
        self.fills = any(getattr(layer, "fills", False) for layer in parts)
        self.set_masks(agreed("dense_targets"), agreed("mask_fill_value"))
        stock = [layer for layer in parts if not isinstance(layer, RandomLayer)]
        self.random_states = states.RandomStates(stock, [])
        if self.seed is not None:
            states.seed(parts, self.seed)
        self.built = all(layer.built for layer in parts)

    def chances(self) -> tuple[Tensor, ...]:
        """The chance of each chain."""
        raise NotImplementedError

    def build(self, input_shape: Any = None) -> None:
        """The layers inside are built by their first call, which has the images' dtype."""

    def _run(self, chain: Sequence[keras.Layer], images: Any, augment: Any) -> tuple[Any, Any]:
        x, moves = images, []
        for layer in chain:
            x, move = augment(layer, x)
            moves += [] if move is None else [move]
        if not same_shape(x.shape[1:], images.shape[1:]):
            raise ValueError(
                f"{type(self).__name__} joins its results in one batch, so its layers must keep "
                f"the images' shape, {tuple(images.shape[1:])}. Received: {tuple(x.shape[1:])}."
            )
        return x, moves

    def augment(self, images: Tensor, training: bool = True) -> Result:
        self._inspect(images)
        if not training:
            return images, None
        drawn = zip(self.chains, self.chances(), strict=True)
        chains, chances = zip(*((c, p) for c, p in drawn if ops.is_tensor(p) or p), strict=True)
        later = chances if ops.is_tensor(chances[0]) else ()
        slots, homes = _choose(self.next_key(), images, *later, chances=() if later else chances)
        each_moves = []

        def job(chain: Sequence[keras.Layer], x: Tensor, slot: Tensor) -> Tensor:
            out, moves = self._run(chain, x, steps.augment)
            each_moves.append(moves)
            return _like(out, x)

        def join(job: Any, parts: Sequence[Any], x: Tensor) -> Tensor:
            jobs = [functools.partial(job, part) for part in parts]
            return ops.take_rows(groups.run(jobs, slots, x, None), homes)

        def move(mask: Tensor, fill: float) -> Tensor:
            def follow(moves: Sequence[masks.Move], x: Tensor, slot: Tensor) -> Tensor:
                return functools.reduce(lambda x, move: move(x, fill), moves, x)

            return join(follow, each_moves, mask)

        return join(job, chains, images), move if any(each_moves) else None

    def compute_output_spec(
        self, images: Any, targets: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Any:
        if len(getattr(images, "shape", ())) == 4:
            for chain in self.chains:
                like = keras.KerasTensor(images.shape, images.dtype)
                self._run(chain, like, lambda layer, x: (steps.call(layer, x), None))
        return super().compute_output_spec(images, targets, sample_weight, training)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(**keras.saving.deserialize_keras_object(config))


@register
class RandomApply(ChoiceLayer):
    """Applies a layer to each image by chance. It runs on about that share of the batch.

    Args:
        layer: A layer or a list of layers, ours or Keras's, that keep the images' shape.
        prob: Chance that an image goes through them.
        data_format: By default that of the layers.
        seed: Integer that makes the draws repeatable, and those of layers without a seed.
    """

    arguments = ("prob", "data_format")

    def __init__(self, layer: Any, prob: schedules.Strength = 0.5, **kwargs: Any) -> None:
        super().__init__("layer", [layer, []], **kwargs)
        self.prob = schedules.check("prob", prob, "[0, 1]")

    def chances(self) -> tuple[Tensor, ...]:
        prob = self.read(self.prob, 1.0)
        return prob, 1.0 - prob

    def get_config(self) -> dict[str, Any]:
        layer = keras.saving.serialize_keras_object(list(self.chains[0]))
        return {**super().get_config(), "layer": layer}


@register
class RandomChoice(ChoiceLayer):
    """Applies one of several layers to each image. Each runs on its share of the batch.

    Args:
        layers: The choices. Each is a layer or a list of layers, ours or Keras's, that
            keep the images' shape. An empty list leaves an image as it is.
        probs: Their relative chances, equal by default.
        data_format, seed: As in `RandomApply`.
    """

    arguments = ("probs", "data_format")

    def __init__(self, layers: Any, probs: Any = None, **kwargs: Any) -> None:
        if not isinstance(layers, list | tuple):
            raise checks.invalid("layers", "a list of layers", layers)
        super().__init__("layers", layers, **kwargs)
        given = [1] * len(layers) if probs is None else checks.sequence(probs)
        self.probs = tuple(checks.number("probs", p, "[0, inf)") for p in given)
        if len(self.probs) != len(layers) or not any(self.probs):
            raise checks.invalid("probs", f"{len(layers)} chances, not all 0", probs)

    def chances(self) -> tuple[Tensor, ...]:
        return tuple(p / sum(self.probs) for p in self.probs)

    def get_config(self) -> dict[str, Any]:
        layers = keras.saving.serialize_keras_object([list(chain) for chain in self.chains])
        return {**super().get_config(), "layers": layers}
