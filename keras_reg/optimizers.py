"""Optimizers whose weight decay spares biases and normalization weights."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from keras_reg import checks

__all__ = ["AdamW"]

# On PyTorch, Keras swaps in a class with a fused update when the stock one is
# instantiated, but not for a subclass. Deriving from that class keeps it.
_StockAdamW: Any = type(keras.optimizers.AdamW.__new__(keras.optimizers.AdamW))

# Names decide as well as ranks: an attention bias, or a gamma over two axes, has rank 2.
_BIAS_OR_NORM = re.compile(r"(.*[_.])?(bias|gamma|beta)|scale")


def _is_bias_or_norm(variable: keras.Variable) -> bool:
    vector = len(variable.shape) <= 1 and variable.name != "kernel"
    return vector or _BIAS_OR_NORM.fullmatch(variable.name) is not None


@keras.saving.register_keras_serializable("keras_reg")
class AdamW(_StockAdamW):
    """`keras.optimizers.AdamW`, with decay exemptions that are on by default and are saved.

    Each step decays the other weights by θ ← (1 − learning_rate · weight_decay) · θ.

    Args:
        *args, **kwargs: Those of `keras.optimizers.AdamW`.
        exempt_bias_and_norm: Whether to spare biases, normalization weights, and
            other scalars and vectors. `exclude_from_weight_decay` adds to these.
    """

    def __init__(self, *args: Any, exempt_bias_and_norm: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.weight_decay: float | None = checks.number(
            "weight_decay", self.weight_decay, "[0, inf)"
        )
        self.exempt_bias_and_norm = checks.boolean("exempt_bias_and_norm", exempt_bias_and_norm)
        self._unused_decay: float | None = 0.0
        # Single variables are known by path until the build, and then by position,
        # since automatic layer names can change when a model is loaded.
        self._exempt: dict[str, list[Any]] = {"names": [], "paths": [], "positions": []}

    def exclude_from_weight_decay(
        self,
        var_list: Iterable[keras.Variable] | None = None,
        var_names: Iterable[str] | str | None = None,
    ) -> None:
        """Also spares the given variables, and those whose name matches one of the patterns."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        self._exempt["paths"] += [variable.path for variable in var_list or ()]
        self._exempt["names"] += [var_names] if isinstance(var_names, str) else var_names or ()

    def build(self, var_list: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        names, paths, positions = (list(self._exempt[k]) for k in ("names", "paths", "positions"))
        positions += [i for i, variable in enumerate(var_list) if variable.path in paths]
        self._exempt = {"names": names, "paths": [], "positions": positions}
        exempt = [
            variable
            for i, variable in enumerate(var_list)
            if i in positions
            or any(re.search(pattern, variable.name) for pattern in names)
            or (self.exempt_bias_and_norm and _is_bias_or_norm(variable))
        ]
        if len(exempt) == len(var_list):
            # PyTorch's fused decay fails on an empty list.
            self._unused_decay, self.weight_decay = self.weight_decay, None
        super().exclude_from_weight_decay(exempt)
        super().build(var_list)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "weight_decay": self.weight_decay or self._unused_decay,
            "exempt_bias_and_norm": self.exempt_bias_and_norm,
            "exempt": {kind: list(values) for kind, values in self._exempt.items()},
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        exempt = config.pop("exempt", {})
        optimizer = super().from_config(config, custom_objects)
        optimizer._exempt.update({k: list(v) for k, v in exempt.items()})  # noqa: SLF001
        return optimizer
