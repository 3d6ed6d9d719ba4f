"""`report`: a summary and a page on what regularization did."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_reg import checks, files
from keras_reg.data import held_out
from keras_reg.diagnostics import inventory, measures, page, plots, verdicts
from keras_reg.diagnostics.curves import Curves
from keras_reg.diagnostics.inventory import Entry
from keras_reg.diagnostics.measures import Measures


@dataclasses.dataclass(frozen=True)
class Report:
    """The findings. Errors are rates for a classifier, and else mean squared errors."""

    #: `"overfitting"`, `"underfitting"` or `"balanced"`.
    verdict: str
    reason: str
    advice: list[str]
    train_error: float
    validation_error: float
    #: On validation data, or `None` unless the model is a classifier.
    ece: float | None
    regularizers: list[Entry]
    path: Path

    @property
    def error_name(self) -> str:
        """What the errors measure."""
        return "Mean squared error" if self.ece is None else "Error"

    def spell(self, error: float) -> str:
        """An error as text."""
        return f"{error:.4g}" if self.ece is None else f"{error:.2%}"

    def __str__(self) -> str:
        kinds = ", ".join(dict.fromkeys(entry.kind for entry in self.regularizers))
        return "\n".join(
            [
                f"Verdict: {self.verdict}; {self.reason}.",
                f"{self.error_name}: {self.spell(self.train_error)} on clean training data, "
                f"{self.spell(self.validation_error)} on validation data."
                + ("" if self.ece is None else f" ECE: {self.ece:.2%}."),
                f"In force: {kinds or 'no regularizer'}.",
                *(f"- {line}" for line in self.advice),
                f"Report: {self.path}",
            ]
        )


def report(
    model: keras.Model,
    history: Any,
    train: Any,
    validation: Any,
    *,
    path: str | os.PathLike[str] = "report.html",
    class_names: Sequence[str] | None = None,
    batch_size: int = 32,
) -> Report:
    """Prints whether a trained model overfits and what to change, and writes one HTML page.

    Args:
        model: The model as it was trained, so that its optimizer and loss are known.
        history: What `fit` returned. Its `history` dict also serves, but lacks the restored epoch.
        train: The training data without augmentation, as `(x, y[, w])` or a dataset. The
            steps of a `kr.data.augmented` dataset are listed and skipped.
        validation: Held-out data, likewise. Up to 10,000 samples of each are measured.
        path: The page to write.
        class_names: The name of each class id.
        batch_size: For arrays.
    """
    curves = Curves.of(history)
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise checks.invalid("path", 'a file name that ends in ".html"', path)
    seen = Measures(model, "train", train, batch_size)
    unseen = Measures(model, "validation", validation, batch_size)
    if (seen.scores is None) != (unseen.scores is None):
        raise ValueError(
            "`train` and `validation` must have targets of one kind. Received: classes of the "
            f"model's output in `{'validation' if seen.scores is None else 'train'}` alone."
        )
    regularizers = inventory.in_force(model, train)
    if curves.outcome is not None:
        regularizers.append(Entry("early stopping", str(curves.outcome), "callback"))
    inputs = keras.tree.flatten(next(held_out.batches("train", train, batch_size, 1)).x)
    traits, calibration = ["images"] * any(len(x.shape) == 4 for x in inputs), None
    if unseen.scores is not None:
        bins = unseen.bins()
        calibration = bins.ece, float(bins.share @ (bins.confidence - bins.accuracy))
        traits.append("classes")
    trend, kinds = curves.trend(), dict.fromkeys(entry.kind for entry in regularizers)
    verdict, reason = verdicts.decide(seen.errors, unseen.errors, trend[0])
    found = Report(
        verdict=verdict,
        reason=reason,
        advice=verdicts.advise(verdict, kinds, traits, trend, calibration),
        train_error=seen.errors.mean,
        validation_error=unseen.errors.mean,
        ece=calibration[0] if calibration else None,
        regularizers=regularizers,
        path=Path(path).expanduser(),
    )
    pictures = "".join(_pictures(model, history, seen, unseen, class_names))
    parts = [*_findings(found, seen, unseen), f'<div class="plots">{pictures}</div>']
    with files.replacing(found.path) as partial:
        partial.write_text(page.document(f"Regularization of {model.name}", parts), "utf-8")
    print(found)
    return found


def _findings(found: Report, seen: Measures, unseen: Measures) -> Iterator[str]:
    advice = "".join(f"<li>{page.prose(line)}</li>" for line in found.advice)
    yield (
        f'<section class="verdict {found.verdict}"><h2>Verdict: {found.verdict}</h2>'
        f"<p>{page.prose(found.reason.capitalize())}.</p><ul>{advice}</ul></section>"
    )
    both = (seen, unseen)
    errors = [part.errors.mean for part in both]
    rows = [[found.error_name, *map(found.spell, (*errors, errors[1] - errors[0]))]]
    if found.ece is not None:
        losses = [part.crossentropy() for part in both]
        rows.append(["Crossentropy", *(f"{v:.3f}" for v in (*losses, losses[1] - losses[0]))])
        rows.append(["Expected calibration error", *(f"{p.bins().ece:.2%}" for p in both), ""])
    rows.append(["Samples measured", *(f"{part.count:,}" for part in both), ""])
    note = "At inference, without augmentation, mixing, smoothing or penalties."
    note += f" For the output {unseen.output.name}." * unseen.one_of_several
    yield page.section("Results", note, page.table(["", "Training", "Validation", "Gap"], rows))
    listed = page.table(["Kind", "Setting", "Where"], found.regularizers)
    note = "" if found.regularizers else "None."
    yield page.section("Regularizers in force", note, listed if found.regularizers else "")


def _share(zeros: Mapping[str, Sequence[int]]) -> str:
    count, size = map(sum, zip(*zeros.values(), strict=True))
    return f"{count / max(size, 1):.1%}"


def _pictures(
    model: keras.Model, history: Any, seen: Measures, unseen: Measures, class_names: Any
) -> Iterator[str]:
    results = Curves.of(history).results
    for name in [name for name in results if name == "loss" or f"val_{name}" in results]:
        note = "Training values include the effect of every regularizer."
        picture = page.picture(plots.plot_learning_curves, history, name)
        yield page.section(f"Learning curve: {name}", note, picture)
    note = "The final weights on clean data, ± two standard errors."
    yield page.section(
        "Generalization gap", note, page.picture(plots.plot_gap, model, seen, unseen)
    )
    if unseen.scores is not None:
        note = "On validation data. Points above the diagonal are under-confident."
        yield page.section("Reliability", note, page.picture(plots.plot_reliability, model, unseen))
    if zeros := measures.weight_zeros(model):
        note = f"{_share(zeros)} of the weights are zero, biases and normalization aside."
        yield page.section("Weight sparsity", note, page.picture(plots.plot_weight_sparsity, model))
    if unseen.activation_zeros:
        note = f"{_share(unseen.activation_zeros)} of the activations on validation data are zero."
        picture = page.picture(plots.plot_activation_sparsity, model, unseen)
        yield page.section("Activation sparsity", note, picture)
    if unseen.clusters is not None:
        note = f"Validation samples as the layer {unseen.clusters.layer} reads them."
        picture = page.picture(plots.plot_clusters, model, unseen, class_names=class_names)
        yield page.section("Class clusters", note, picture)
