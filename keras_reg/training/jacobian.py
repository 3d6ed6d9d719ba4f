"""The value of a `JacobianPenalty`."""

from typing import Any

import keras

from keras_reg import backend, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.layers.base import RandomLayer
from keras_reg.maths import norms, random
from keras_reg.maths.tensors import as_float, is_float, widen
from keras_reg.regularizers import JacobianPenalty
from keras_reg.training import batch


class Projections(RandomLayer):
    """Draws the random signs. It is a layer for the sake of its saved random state."""

    def __init__(self, settings: JacobianPenalty) -> None:
        super().__init__(settings.seed)
        self.settings = settings
        self.built = True

    @staticmethod
    def inputs(model: keras.Model, x: Any) -> list[int]:
        """The positions, among the leaves of `x`, of the inputs that have a derivative."""
        chosen = [i for i, wanted in enumerate(batch.continuous(model, x)) if wanted]
        if not chosen:
            raise ValueError(
                "JacobianPenalty needs a float or image input, since token ids have no "
                f"derivative. Received: inputs {x}."
            )
        return chosen

    def penalty(self, regularized: keras.Model, x: Any) -> Tensor:
        """The penalty on a batch, from a pass in training mode that changes no state."""
        leaves, chosen = keras.tree.flatten(x), self.inputs(regularized.model, x)
        keys = [self.next_key() for _ in range(self.settings.projections)]
        trainable = [v.value for v in regularized.trainable_variables]
        state = [ops.stop_gradient(v.value) for v in regularized.non_trainable_variables]

        def forward(values: list[Tensor]) -> list[Tensor]:
            changed = dict(zip(chosen, values, strict=True))
            inputs = keras.tree.pack_sequence_as(x, [changed.get(*v) for v in enumerate(leaves)])
            y, _ = regularized.stateless_call(trainable, state, inputs, training=True)
            floats = [v for v in keras.tree.flatten(y) if v is not None and is_float(v)]
            return [ops.concatenate([ops.reshape(widen(v), (-1,)) for v in floats])]

        def signs(ys: list[Tensor]) -> list[list[Tensor]]:
            draws = (random.bits(key, ops.shape(ys[0])) for key in keys)
            return [[ops.cast(ops.where(bits < 0, -1.0, 1.0), ys[0].dtype)] for bits in draws]

        rows = backend.pullbacks(forward, [widen(leaves[i]) for i in chosen], signs)
        total = sum(norms.squared(row) for each in rows for row in each)
        factor = schedules.read(self.settings.strength) / (as_float(batch.size(x)) * len(keys))
        return ops.cast(total, "float32") * factor
