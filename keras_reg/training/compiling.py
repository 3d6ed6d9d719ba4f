"""How a regularized model gets its optimizer, and tells it about the penalties."""

import contextlib
import warnings
from typing import Any

import keras

from keras_reg.constraints import TopK
from keras_reg.optimizers import state
from keras_reg.optimizers.stock import Regularizing
from keras_reg.training.penalties import Penalties


def attach(optimizer: Any, model: keras.Model, penalties: Penalties) -> None:
    """Hands our optimizers the model and its added penalties."""
    added = {id(weight): each for weight, each in penalties.on_weights}
    for part in state.parts(optimizer):
        if isinstance(part, Regularizing):
            part.attach(model, added)
        elif part.use_ema:
            own = [weight.constraint for weight in model.trainable_weights]
            if any(isinstance(c, TopK) for each in (own, *added.values()) for c in each):
                raise ValueError(
                    "With a stock optimizer, `use_ema=True` ends `fit` on an average that breaks "
                    "TopK's budget. Use `kr.optimizers.SGD` or `AdamW`. "
                    f"Received: optimizer={type(part).__name__}."
                )


def arguments(model: keras.Model) -> dict[str, Any] | None:
    """Those that `model` was compiled with, but for the optimizer and the loss.

    Keras shows `metrics` only in serialized form, so unregistered functions make this `None`.
    """
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(TypeError, ValueError):
        saved = {**model.get_compile_config(), "optimizer": None, "loss": None}
        return dict(keras.saving.deserialize_keras_object(saved))
    return None


def take_over(regularized: keras.Model, model: keras.Model) -> None:
    """Compiles `regularized` as `model` is compiled, or leaves that to the user."""
    optimizer = model.optimizer
    if optimizer is not None and (regularized.gates or regularized.penalties.on_weights):
        ours = [isinstance(part, Regularizing) for part in state.parts(optimizer)]
        if any(ours):
            # Ours may need more state for the penalties, which must not change `model`'s.
            optimizer = state.fresh(optimizer)
        elif regularized.gates and optimizer.built:
            return  # It has no state for the gates, and a copy would lose its exclusions.
    if (config := arguments(model)) is None:
        return  # It stays uncompiled, and `fit` asks for `compile`.
    scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    config.update(optimizer=optimizer, loss=model.loss, auto_scale_loss=scaled)
    regularized.compile(**config)
    if optimizer is not model.optimizer and model.optimizer.built:
        optimizer.build(regularized.trainable_variables)
        state.copy(model.optimizer, optimizer)
