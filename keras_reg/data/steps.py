"""Applies augmentation and mixing to a batch, with draws that depend on a label alone."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_reg import backend, checks, schedules
from keras_reg.backend import ops
from keras_reg.layers import base, chain, masks, states
from keras_reg.layers.batches import Batch
from keras_reg.layers.manifold import ManifoldMixUp
from keras_reg.layers.mixing import MixingLayer
from keras_reg.maths import random

_ADVICE = "List keras_reg's MixUp, CutMix or MixUpCutMix as a step of its own."


def _parse(steps: Any) -> list[chain.Step]:
    if isinstance(steps, keras.Sequential | keras.layers.Pipeline):
        steps = steps.layers
    if isinstance(steps, list | tuple):
        return [step for part in steps for step in _parse(part)]
    if isinstance(steps, ManifoldMixUp):
        expected = "without ManifoldMixUp, which works through `regularize` alone"
        raise checks.invalid("steps", expected, steps)
    if isinstance(steps, MixingLayer):
        return [(None, steps)]
    if not isinstance(steps, Mapping | keras.Layer):
        raise checks.invalid("steps", "Keras layer instances, or dicts of them by input", steps)
    return chain.parse("steps", steps, _ADVICE)


class Steps:
    """Layers in order. Their own random states are left alone, so threads can share them."""

    def __init__(self, steps: Any, seed: int | None, ignore_class: int | None) -> None:
        self.steps = _parse(steps)
        self.ignore_class = (
            None if ignore_class is None else checks.integer("ignore_class", ignore_class)
        )
        self.seed = base.default_seed() if seed is None else checks.integer("seed", seed)
        # A list for each step, so that a layer that is listed twice draws twice.
        self._seeds = []
        for index, (_, layer) in enumerate(self.steps):
            derived = states.derive([layer], random.child_seed(self.seed, index))
            seeds = {id(state): seed for state, seed in derived}
            own = [(state, int(base.export_state(state)[0])) for state in states.of(layer)]
            self._seeds.append([(state, seeds.get(id(state), seed)) for state, seed in own])

    def __call__(self, batch: Batch, label: object = None, step: int = 0) -> Batch:
        """The augmented batch, as tensors. Schedules are read at `step`."""
        batch = Batch(*masks.each(lambda _, v: ops.convert_to_tensor(v), tuple(batch)))
        for index, (key, layer) in enumerate(self.steps):
            fresh = [
                (state, np.array([random.child_seed(seed, (index, label)), 0], state.dtype))
                for state, seed in self._seeds[index]
            ]
            with keras.StatelessScope(fresh), schedules.at(step), backend.unsharded():
                if isinstance(layer, MixingLayer):
                    x, undo = chain.as_images(self.steps, batch.x)
                    batch = layer.apply(batch._replace(x=x), ignore=self.ignore_class)
                    batch = batch._replace(x=undo(batch.x))
                else:
                    batch = chain.apply([(key, layer)], batch, lambda _: self.ignore_class)
        return batch
