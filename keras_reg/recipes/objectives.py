"""The loss and metrics of a recipe, matched to what each output of the model holds."""

import re
from typing import Any

import keras

from keras_reg import checks
from keras_reg.losses import SmoothedBinaryCrossentropy, SmoothedCrossentropy
from keras_reg.recipes import heads
from keras_reg.recipes.heads import Head

_BINARY = (keras.losses.BinaryCrossentropy, SmoothedBinaryCrossentropy)
_CATEGORICAL = (
    keras.losses.CategoricalCrossentropy,
    keras.losses.SparseCategoricalCrossentropy,
    SmoothedCrossentropy,
)
#: Whether each name stands for a binary crossentropy. `None` leaves that to the output.
_NAMES = {
    **dict.fromkeys(("binarycrossentropy", "bce"), True),
    **dict.fromkeys(("categoricalcrossentropy", "sparsecategoricalcrossentropy"), False),
    **dict.fromkeys(("crossentropy", "ce"), None),
}
_SHOWS_LOGITS = {"logits": True, "softmax": False, "sigmoid": False}
_READS_PROBABILITIES = "crossentropy|^kl(d|divergence)$|^dice$|^tversky$"
_JUST_ABOVE_ZERO = 1e-9  # F-scores refuse a threshold of 0.
_KEPT = ("axis", "ignore_class", "class_weight", "reduction")


def _spelled(identifier: Any) -> str:
    """The name of a string or of one of Keras's functions, in one spelling."""
    stock = getattr(identifier, "__module__", "").startswith("keras.")
    name = getattr(identifier, "__name__", "") if stock else identifier
    return name.lower().replace("_", "") if isinstance(name, str) else ""


class Objective:
    """Reads the outputs of a model. Call `losses` first, which tells `metrics` their task."""

    def __init__(self, model: keras.Model, from_logits: bool | None) -> None:
        self._name, self._built = model.name, model.built
        self._stated = None if from_logits is None else checks.boolean("from_logits", from_logits)
        self._heads, self._structure = heads.find(model)
        paths = [path for path, _ in keras.tree.flatten_with_path(self._structure)]
        names = [(name,) for name in getattr(model, "output_names", None) or ()]
        ways = ([(i,) for i in range(len(paths))], names, paths)
        self._positions = {path: i for way in ways for i, path in enumerate(way)}
        self._crossentropies: dict[int, Any] = {}

    def _each(self, name: str, function: Any, given: Any) -> Any:
        """`function(leaf, position of its output)` for each leaf of an argument."""
        results = []
        for path, leaf in keras.tree.flatten_with_path(given):
            found = [p for n in range(len(path) + 1) if (p := path[:n]) in self._positions]
            if len(self._heads) > 1 and not found and leaf is not None:
                outputs = [path[0] for path in self._positions if path]
                raise checks.invalid(name, f"given for each output, by {outputs}", given)
            several = len(self._heads) > 1 and found
            results.append(function(leaf, self._positions[found[-1]] if several else 0))
        return keras.tree.pack_sequence_as(given, results)

    def losses(self, loss: Any, smoothing: float) -> Any:
        """The `loss` argument of `compile`, with each crossentropy smoothed."""
        nested = keras.tree.is_nested(loss)
        if len(self._heads) > 1 and not nested:
            loss = keras.tree.map_structure(lambda _: loss, self._structure)

        def smoothed(given: Any, position: int) -> Any:
            # As in `compile`, `None` among several losses leaves an output untrained.
            return None if nested and given is None else self._loss(given, position, smoothing)

        losses = self._each("loss", smoothed, loss)
        if smoothing and not self._crossentropies:
            raise ValueError(
                "`label_smoothing` needs a binary or categorical crossentropy; "
                f"`recipe.replace(label_smoothing=0)` goes without it. Received: loss={loss!r}."
            )
        return losses

    def _loss(self, given: Any, position: int, smoothing: float) -> Any:
        head = self._heads[position]
        config = given.get_config() if isinstance(given, keras.Loss) else {}
        if type(given) in (*_BINARY, *_CATEGORICAL):
            binary: bool | None = type(given) in _BINARY
        elif given is None or _spelled(given) in _NAMES:
            binary = _NAMES.get(_spelled(given))
        else:
            if "from_logits" in config:
                self._gives_logits(head, config["from_logits"])
            elif re.search(_READS_PROBABILITIES, _spelled(given) or _spelled(type(given))):
                self._gives_logits(head, False)
            return given
        if given is None and head.width == 1 and head.kind == "logits" and self._stated is None:
            raise ValueError(
                f"{self._name} gives one unbounded number, which may be a logit or a quantity. "
                'Pass `from_logits=True` for two classes, or a `loss` such as "mse" for '
                "regression. Received: neither."
            )
        logits = self._gives_logits(head, config.get("from_logits"))
        if binary is None:
            binary = head.width == 1 or (not logits and head.kind in ("sigmoid", "bounded"))
        kind = SmoothedBinaryCrossentropy if binary else SmoothedCrossentropy
        kept = {"axis": head.axis, **{k: config[k] for k in _KEPT if k in config}}
        smoothing = smoothing or config.get("smoothing") or config.get("label_smoothing") or 0
        self._crossentropies[position] = kind(smoothing, from_logits=logits, **kept)
        return self._crossentropies[position]

    def _gives_logits(self, head: Head, by_loss: bool | None) -> bool:
        """What the model, the argument and the loss say, which must be one thing."""
        if head.kind == "unknown" and not self._built:
            raise ValueError(
                f"`model` must be built, to show whether it gives logits or probabilities. Call it "
                f"on a batch first. Received: {self._name}, which is not."
            )
        claims = {
            self._name: _SHOWS_LOGITS.get(head.kind),
            "`from_logits`": self._stated,
            "`loss`": by_loss,
        }
        claims = {source: claim for source, claim in claims.items() if claim is not None}
        if not claims:
            raise ValueError(
                f"`from_logits` must be True or False, since {self._name} does not show whether "
                "it gives logits or probabilities. Received: from_logits=None."
            )
        if len(set(claims.values())) > 1:
            said = (f"{'logits' if v else 'probabilities'} by {k}" for k, v in claims.items())
            raise ValueError(
                "The model and `from_logits`, also that of the loss, must agree on what the "
                f"outputs are. Received: {', '.join(said)}."
            )
        return bool(next(iter(claims.values())))

    def metrics(self, metrics: Any) -> Any:
        """The `metrics` argument of `compile`. Keras's own take all outputs for probabilities."""
        return None if metrics is None else self._each("metrics", self._metric, metrics)

    def _metric(self, given: Any, position: int) -> Any:
        loss = self._crossentropies.get(position)
        if loss is None or given is None:
            return given
        logits, spelled = loss.from_logits, _spelled(given)
        name = given if isinstance(given, str) else getattr(given, "__name__", None)
        if spelled in ("accuracy", "acc", "binaryaccuracy"):
            # For several labels, Keras would take the first two for the accuracy of one class.
            if isinstance(loss, SmoothedBinaryCrossentropy):
                return keras.metrics.BinaryAccuracy(name, threshold=0.0 if logits else 0.5)
            return given
        if spelled in ("crossentropy", "ce"):
            raise checks.invalid("metrics", "named in full, such as `binary_crossentropy`", given)
        metric = keras.metrics.get(name) if spelled else given
        if not (isinstance(metric, keras.Metric) and type(metric).__module__.startswith("keras")):
            return given
        config = metric.get_config()
        changes = _for_outputs(config, logits, isinstance(loss, SmoothedBinaryCrossentropy))
        if changes and not spelled:
            wanted = ", ".join(f"{key}={value}" for key, value in changes.items())
            raise ValueError(
                f"`metrics` must read {'logits' if logits else 'probabilities'}, which "
                f"{self._name} gives. Pass `{wanted}` to it. Received: {type(metric).__name__}."
            )
        if logits and "num_thresholds" in config and "from_logits" not in config:
            raise ValueError(
                f"`metrics` must read logits, which {self._name} gives. End the model in a sigmoid "
                f"or softmax. Received: {type(metric).__name__}, which reads only probabilities."
            )
        return type(metric).from_config({**config, **changes, "name": name}) if changes else given


def _for_outputs(config: dict[str, Any], logits: bool, binary: bool) -> dict[str, Any]:
    """What must change in the arguments of a stock metric, for it to read these outputs."""
    if config.get("from_logits") is not None:
        return {} if config["from_logits"] == logits else {"from_logits": logits}
    if binary and config.get("threshold", 0) is None:  # An F-score then counts the top label alone.
        return {"threshold": _JUST_ABOVE_ZERO if logits else 0.5}
    if logits and config.get("threshold") == 0.5:
        return {"threshold": _JUST_ABOVE_ZERO}
    by_default = config.get("thresholds", 0) is None and config.get("top_k") is None
    return {"thresholds": 0.0} if logits and by_default else {}
