"""What all random layers share: a seed, a saved random state, and a stock stand-in."""

import math
import os
import types
from typing import Any, ClassVar

import keras
import numpy as np

from keras_reg import backend, checks, schedules
from keras_reg.backend import Tensor, ops
from keras_reg.maths import random

register = keras.saving.register_keras_serializable("keras_reg")

# A forked loader inherits every random state, and would repeat its siblings' draws.
_process = types.SimpleNamespace(forks=0, salt=0)
os.register_at_fork(
    before=lambda: setattr(_process, "forks", _process.forks + 1),
    after_in_child=lambda: setattr(
        _process, "salt", random.child_seed(_process.salt, _process.forks)
    ),
)


def export_state(state: keras.Variable) -> np.ndarray[Any, Any]:
    """A seed generator's state in one dtype; each backend holds it in its own."""
    return np.asarray(state.numpy(), "int64")


def import_state(state: keras.Variable, value: Any) -> None:
    """Undoes `export_state`."""
    state.assign(np.asarray(value).astype(state.dtype))


def default_seed() -> int:
    """The seed that Keras would give an unseeded layer, which `set_random_seed` governs."""
    return int(export_state(keras.random.SeedGenerator().state)[0])


def load_state(state: keras.Variable, store: Any, name: str) -> None:
    """Loads a state, unless the checkpoint is of a stock layer, which saves none."""
    if name in store.keys():  # noqa: SIM118 (the store is not a dict)
        import_state(state, store[name])


class RandomLayer(keras.Layer):
    """Abstract. A layer whose draws depend on its seed and on how many came before."""

    #: Constructor arguments that are kept as attributes and saved in the config.
    arguments: ClassVar[tuple[str, ...]] = ()

    def __init__(self, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.seed = None if seed is None else checks.integer("seed", seed)
        # Hashed with the class name, so that a crop and a flip given one seed are independent.
        hashed = None if self.seed is None else random.child_seed(self.seed, type(self).__name__)
        self.seed_generator = keras.random.SeedGenerator(hashed)
        self.supports_masking = True
        self._salt = _process.salt

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if backend.in_foreign_graph(args):
            raise ValueError(
                f"{type(self).__name__} runs in `tf.data.Dataset.map` on the TensorFlow backend "
                "only. Use `kr.data.augmented(dataset, [layers])`, which works on all. "
                f"Received: the {keras.backend.backend()} backend."
            )
        return super().__call__(*args, **kwargs)

    def next_key(self) -> Tensor:
        """Advances the state, and returns it as a key for `maths.random`."""
        state = self.seed_generator.state
        key = ops.cast(state.value, "int32") + ops.arange(2, dtype="int32")
        state.assign(ops.cast(key, state.dtype))
        key = random.replica_key(key)
        return key if self._salt == _process.salt else random.child_key(key, _process.salt)

    def read(self, strength: schedules.Strength, high: float = math.inf) -> Tensor:
        """A strength's value. Outside `regularize`, a schedule's step is the count of draws."""
        if isinstance(strength, float):
            return strength
        return schedules.read(strength, high, ops.cast(self.seed_generator.state.value, "int32")[1])

    def saved_weights(self) -> list[keras.Variable]:
        """The weights that the layer made itself."""
        return []

    def stock_call(self, inputs: Any, name: str) -> Any:
        """Does on symbolic tensors, with stock Keras layers, what the layer does at inference."""
        if "float" in inputs.dtype:
            return keras.layers.Identity(name=name, dtype=self.dtype_policy.name)(inputs)
        return keras.layers.Rescaling(1.0, name=name, dtype=self.dtype_policy.name)(
            inputs
        )  # A cast.

    def save_own_variables(self, store: Any) -> None:
        store["random_state"] = export_state(self.seed_generator.state)
        for weight in self.saved_weights():
            store[weight.name] = weight

    def load_own_variables(self, store: Any) -> None:
        load_state(self.seed_generator.state, store, "random_state")
        # A checkpoint from before the layer was added has nothing for it.
        for weight in self.saved_weights() if len(store.keys()) else ():
            weight.assign(store[weight.name])

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*self.arguments, "seed")}
        return {**super().get_config(), **own}
