"""Records how the weights and losses move along a run."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_reg import checks, drawing, selection
from keras_reg.backend import ops
from keras_reg.callbacks.counting import Counting
from keras_reg.maths.tensors import widen

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MEASURES = {"l1_norm": "L1 norm", "l2_norm": "L2 norm", "sparsity": "Share of exact zeros"}
_MOST_VALUES, _MOST_LINES = 100_000, 10


class RegularizationPath(Counting):
    """Records weight norms, sparsity and the logs, before training and after each epoch.

    Args:
        weights: A layer, layer class or path pattern, or a tuple of these. By default,
            the whole model. Biases and normalization weights count only where named.
        every_n_steps: Record after every so many batches too.
        keep_values: Whether to record each coefficient too, for up to 100,000 of them.

    Attributes:
        steps: The batches before each record.
        history: Name -> one number for each record: `l1_norm`, `l2_norm` and `sparsity`
            over all the weights, and each result in the logs, or NaN where it was not.
        by_weight: Path -> the same three measures of that weight.
        values: Path -> its value at each record, with `keep_values`.
    """

    def __init__(
        self, weights: Any = None, *, every_n_steps: int | None = None, keep_values: bool = False
    ) -> None:
        super().__init__(every_n_steps)
        self._parts = None if weights is None else list(selection.parts("weights", weights))
        self.keep_values = checks.boolean("keep_values", keep_values)
        self.on_train_begin()

    def on_train_begin(self, logs: Any = None) -> None:
        self.count_from(0, 0)
        self.steps: list[int] = []
        self.history: dict[str, list[float]] = {}
        self.by_weight: dict[str, dict[str, list[float]]] = {}
        self.values: dict[str, list[np.ndarray[Any, Any]]] = {}
        self._chosen: dict[str, Any] = {}

    def _choose(self) -> dict[str, Any]:
        model, positions = self.model, set[int]()
        weights = model.trainable_weights
        for part in self._parts or [model]:
            if not (found := selection.weights(part, weights, model)):
                raise selection.no_match(
                    "weights", part, "trainable weight", [w.path for w in weights]
                )
            positions.update(found)
        chosen = selection.by_path([weights[i] for i in sorted(positions)])
        size = sum(math.prod(weight.shape) for weight in chosen.values())
        if self.keep_values and size > _MOST_VALUES:
            raise ValueError(
                f"With `keep_values`, `weights` must select at most {_MOST_VALUES:,} values. "
                f"Received: {size:,}."
            )
        return chosen

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.count_from(epoch, self.step)
        if not self.steps and self.model.built:
            self.on_interval({})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.steps and self.steps[-1] == self.step:
            self._log(logs or {})
        else:
            self.on_interval(logs or {})

    def on_interval(self, logs: Mapping[str, Any]) -> None:
        # On JAX, reading `model` brings the variables up to date.
        self._chosen = self._chosen if self.model and self._chosen else self._choose()
        values = [widen(ops.stop_gradient(weight.value)) for weight in self._chosen.values()]
        sums = [
            ops.stack([ops.sum(part) for part in (ops.abs(v), v * v, ops.cast(v == 0, v.dtype))])
            for v in values
        ]
        rows = np.array([ops.convert_to_numpy(row) for row in sums], "float64")
        sizes = [math.prod(v.shape) for v in values]
        self.steps.append(self.step)
        for (path, weight), row, size in zip(self._chosen.items(), rows, sizes, strict=True):
            for name, value in _measures(row, size).items():
                self.by_weight.setdefault(path, {}).setdefault(name, []).append(value)
            if self.keep_values:
                self.values.setdefault(path, []).append(weight.numpy())
        self._log({**logs, **_measures(rows.sum(0), sum(sizes))})

    def _log(self, logs: Mapping[str, Any]) -> None:
        numbers = {name: float(value) for name, value in logs.items() if not np.ndim(value)}
        for name in {**self.history, **numbers}:
            column = self.history.setdefault(name, [])
            column += [math.nan] * (len(self.steps) - len(column))
            column[-1] = numbers.get(name, column[-1])

    def plot(self, what: str = "l2_norm", ax: "Axes | None" = None) -> "Axes":
        """Draws against the step, and returns the axes.

        Args:
            what: `"l1_norm"`, `"l2_norm"`, `"sparsity"`, a result such as `"loss"`, which
                comes with its validation twin, or `"values"` for each coefficient.
            ax: Where to draw. By default, in a new figure.
        """
        if not self.steps:
            raise ValueError("RegularizationPath has no record yet. Pass it to `fit` first.")
        checks.choice("what", what, [*self.history, *["values"] * self.keep_values])
        ax = drawing.axes(ax)
        if what == "values":
            for values in self.values.values():
                ax.plot(self.steps, np.reshape(values, (len(values), -1)), linewidth=1)
        else:
            lines = {name: self.history.get(name) for name in (what, f"val_{what}")}
            if what in _MEASURES:
                few = self.by_weight if 1 < len(self.by_weight) < _MOST_LINES else {}
                lines = {"all": self.history[what], **{k: v[what] for k, v in few.items()}}
            for name, column in lines.items():
                if column is not None:
                    known = ~np.isnan(column)
                    ax.plot(np.array(self.steps)[known], np.array(column)[known], label=name)
            drawing.legend(ax)
        ax.set_xlabel("Step")
        ax.set_ylabel(_MEASURES.get(what, what.capitalize()), parse_math=False)
        return ax


def _measures(sums: Any, size: int) -> dict[str, float]:
    values = (sums[0], math.sqrt(sums[1]), sums[2] / max(size, 1))
    return dict(zip(_MEASURES, map(float, values), strict=True))
