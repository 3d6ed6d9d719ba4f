"""Trains one model under one recipe after another, and scores each on validation data."""

import hashlib
import math
from collections.abc import Collection
from typing import Any

import keras

from keras_reg import backend, checks, inspection
from keras_reg.callbacks import monitors, snapshots
from keras_reg.data import held_out, sources
from keras_reg.losses import SmoothedBinaryCrossentropy, SmoothedCrossentropy
from keras_reg.optimizers.stock import unwrapped
from keras_reg.recipes.recipe import Recipe


def _name(x: Any) -> str:
    return x if isinstance(x, str) else getattr(x, "__name__", type(x).__name__)


class _Watching(keras.callbacks.Callback):
    """Reports each epoch's result to the trial, and ends a trial that has no chance."""

    def __init__(self, monitor: monitors.Monitor, trial: Any, verbose: bool) -> None:
        super().__init__()
        self._monitor, self._trial, self._verbose = monitor, trial, verbose
        self.verdict: str | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._bar = keras.utils.Progbar(
            self.params["epochs"],
            interval=1,
            stateful_metrics=[self._monitor.name],
            unit_name="epoch",
        )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        value, _ = self._monitor.read(self.model, logs)
        if not math.isfinite(value + logs["loss"]):
            self.verdict = f"not finite in epoch {epoch + 1}"
        else:
            self._trial.report(self._monitor.sign(self.model) * value, epoch)
            if epoch + 1 < self.params["epochs"] and self._trial.should_prune():
                self.verdict = f"pruned in epoch {epoch + 1}"
        self.model.stop_training = self.model.stop_training or self.verdict is not None
        if self._verbose:
            last = self.model.stop_training or None
            self._bar.update(epoch + 1, [(self._monitor.name, value)], finalize=last)


class Trials:
    """`fit` and `apply` are keyword arguments of those methods. `train` is `(x, y, w)`."""

    def __init__(
        self,
        model: keras.Model,
        start: Recipe,
        train: Any,
        validation: Any,
        fit: dict[str, Any],
        apply: dict[str, Any],
        seed: int,
    ) -> None:
        self._model, self._fit, self._apply, self._seed = model, fit, apply, seed
        self._train = dict(zip(("x", "y", "sample_weight"), train, strict=True))
        self._validation = validation
        parts = {"x": train[0] if train[1] is None else train, "validation_data": validation}
        firsts = [next(held_out.batches(name, data, 32, 1)) for name, data in parts.items()]
        if not model.built:
            model(
                keras.tree.map_structure(keras.ops.convert_to_tensor, firsts[0].x), training=False
            )
        # Applied once ahead of the search, for its errors, and for the state of any added layers.
        self._first = start.apply(model, **apply)
        self._initial = snapshots.Copy(self._first.variables)
        # A dataset may be shuffled or augmented anew on each pass, so only arrays are compared.
        self._arrays = [data for data in parts.values() if sources.is_arrays(data)]

    def judge_by(self, name: str | None, mode: str, searched: Collection[str]) -> None:
        """Sets `monitor`, and adds accuracy to the metrics where that needs it."""
        classifies = isinstance(self._first.loss, SmoothedCrossentropy | SmoothedBinaryCrossentropy)
        name = ("val_accuracy" if classifies else "val_loss") if name is None else name
        self.monitor = monitors.Monitor(name, mode, None, None, None, None, None)
        if not self.monitor.validates:
            raise checks.invalid("monitor", 'a result on validation data, starting in "val_"', name)
        if name.endswith("loss") and "label_smoothing" in searched:
            expected = "a metric, since a loss changes with the `label_smoothing` that is searched"
            raise checks.invalid("monitor", expected, name)
        metrics = keras.tree.flatten(self._apply.get("metrics") or [])
        if name == "val_accuracy" and "accuracy" not in [getattr(m, "name", m) for m in metrics]:
            self._apply = {**self._apply, "metrics": [*metrics, "accuracy"]}

    def setting(self) -> dict[str, Any]:
        """What scores depend on, so that those of two searches are never compared."""
        digest, weights = hashlib.sha256(), self._fit.get("class_weight") or {}
        for array in keras.tree.flatten([tuple(sources.as_batch(part)) for part in self._arrays]):
            if array is not None:
                values = held_out.to_numpy(array)
                sample = values[:: len(values) // 64 + 1]
                digest.update(repr(values.shape).encode())
                digest.update(
                    sample.astype("float32" if sample.dtype.kind in "biuf" else str).tobytes()
                )
        return {
            "model": [list(weight.shape) for weight in self._model.weights],
            "set of layers": [
                [type(layer).__name__, _name(getattr(layer, "activation", None))]
                for layer in inspection.walk(self._model)
            ],
            "loss": list(map(_name, keras.tree.flatten(self._first.loss))),
            "class_weight": sorted([int(k), float(w)] for k, w in weights.items()),
            "set of data, or split": digest.hexdigest(),
            "monitor": self.monitor.name,
            "batch_size": self._fit["batch_size"],
            "learning_rate": unwrapped(self._first.optimizer).get_config()["learning_rate"],
        }

    def run(self, recipe: Recipe, trial: Any, verbose: bool) -> tuple[float | None, str]:
        """The score if it has one, lower being better, and the outcome in words."""
        try:
            with backend.transient():
                return self._run(recipe, _Watching(self.monitor, trial, verbose))
        finally:
            self._initial.assign()

    def _run(self, recipe: Recipe, watching: _Watching) -> tuple[float | None, str]:
        keras.utils.set_random_seed(self._seed)
        model = recipe.apply(self._model, **self._apply)
        callbacks = [*keras.tree.flatten(self._fit.get("callbacks") or []), watching]
        fit = {**self._train, **self._fit, "callbacks": callbacks}
        model.fit(**fit, validation_data=self._validation, verbose=0)
        if watching.verdict:
            return None, watching.verdict
        # Evaluated anew, since a callback may have restored other weights than the last.
        data = self._validation
        x, y, weight = sources.as_batch(data) if sources.is_arrays(data) else (data, None, None)
        size = self._fit["batch_size"] if sources.is_arrays(data) else None
        steps = self._fit.get("validation_steps")
        results = model.evaluate(x, y, size, 0, weight, steps, return_dict=True)
        value, _ = self.monitor.read(model, {f"val_{k}": v for k, v in results.items()})
        return self.monitor.sign(model) * value, f"{self.monitor.name} {value:.4g}"
