"""Manifold mixup: mixup at a hidden layer that is drawn anew for each step."""

import re
import threading
from typing import Any

import keras

from keras_reg import backend, checks, schedules, selection
from keras_reg.backend import Tensor, ops
from keras_reg.layers.base import register
from keras_reg.layers.mixing import MixingLayer
from keras_reg.maths import mixing, random
from keras_reg.maths.tensors import per_sample

# For each thread, since replicas draw for their own batches.
_step = threading.local()


@backend.compiled
def _draw(key: Tensor, like: Tensor, *, alpha: float, prob: Tensor, points: int) -> Any:
    rates = {"mixup_alpha": alpha, "cutmix_alpha": None, "prob": prob, "switch_prob": 0.0}
    mix = mixing.draw(key, ops.shape(like)[0], (), **rates)
    return mix, random.to_integer(random.uniform(random.child_key(key, 0), (1,)), points)


@register
class ManifoldMixUp(MixingLayer):
    """For `regularize(mix=...)`: each step blends the samples at one point, drawn at random.

    The points are the input and the outputs of `layers`. Whatever bypasses the
    point is blended there too. Token ids are blended after their embedding.

    Args:
        alpha: Each sample has its own λ ~ Beta(α, α).
        layers: Layers, or patterns for their names. By default, up to four evenly
            spaced tensors that every path runs through.
        prob: Chance that a sample is mixed.
        num_classes: Accepted as by the other mixing layers. `regularize` does not need it.
        seed: Integer that makes the draws repeatable.
    """

    arguments = ("alpha", "prob", "num_classes")

    def __init__(
        self,
        alpha: float = 2.0,
        layers: Any = None,
        *,
        prob: schedules.Strength = 1.0,
        num_classes: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(prob, num_classes, None, seed, None, None, **kwargs)
        self.alpha = self.mixup_alpha = checks.number("alpha", alpha, "(0, inf)")
        self.patterns = None
        if layers is not None:
            parts = checks.sequence(layers)
            if not parts or not all(isinstance(part, str | keras.Layer) for part in parts):
                raise checks.invalid("layers", "one or more layers, or patterns for names", layers)
            names = (p if isinstance(p, str) else re.escape(p.name) for p in parts)
            self.patterns = tuple(selection.pattern("layers", name) for name in names)

    def draw(self, like: Tensor, points: int) -> mixing.Mix:
        """Draws a mix for the rows of `like`, and which of the `MixPoint`s applies it."""
        prob = self.read(self.prob, 1.0)
        mix, point = _draw(self.next_key(), like, alpha=self.alpha, prob=prob, points=points)
        _step.draw = mix, point
        return mix  # type: ignore[no-any-return]

    @staticmethod
    def forget() -> None:
        """Ends the step, after which the points pass their inputs on."""
        _step.draw = None

    def call(self, x: Any, y: Any = None, sample_weight: Any = None, training: bool = True) -> Any:
        raise ValueError(
            "ManifoldMixUp mixes inside a model, so it works only as "
            "`kr.regularize(model, mix=ManifoldMixUp())`. For the inputs alone use MixUp."
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "layers": self.patterns}


class MixPoint(keras.Layer):
    """Blends one tensor, or unites one mask, in the steps that draw the point `index`."""

    def __init__(self, index: int, is_mask: bool) -> None:
        super().__init__(autocast=False)
        self.index, self.is_mask = index, is_mask
        self.built = self.supports_masking = True

    def _apply(self, x: Tensor, is_mask: bool) -> Tensor:
        if x is None or getattr(_step, "draw", None) is None:
            return x
        mix, point = _step.draw
        share = ops.where(point == self.index, mix.share, 1.0)
        if not is_mask:
            return mixing.mix_input(x, mix._replace(share=share), None)
        other = mixing.partners(x, mix.partner)
        gained = per_sample(share < 1, len(x.shape)) & ~ops.cast(x, "bool")
        return ops.where(gained, other, x)

    def call(self, x: Tensor) -> Tensor:
        return self._apply(x, self.is_mask)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> Tensor:
        return self._apply(previous_mask, True)
