"""The plots of the report. Each draws on `ax`, or in a new figure, and returns the axes.

Data is `(x, y[, w])`, or a dataset of such batches.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_reg import checks, drawing
from keras_reg.diagnostics import measures
from keras_reg.diagnostics.curves import Curves
from keras_reg.diagnostics.measures import Measures

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMED, _MOST_CLASSES = 30, 10


def plot_learning_curves(history: Any, name: str = "loss", *, ax: "Axes | None" = None) -> "Axes":
    """A result in training and in validation, by epoch, with the epoch that was restored."""
    curves = Curves.of(history)
    checks.choice("name", name, dict.fromkeys(key.removeprefix("val_") for key in curves.results))
    ax = drawing.axes(ax)
    for key, label, colour in (
        (name, "Training batches", "C0"),
        (f"val_{name}", "Validation", "C1"),
    ):
        if key in curves.results:
            epochs, values = curves.points(key)
            marker = "o" if len(values) < 20 else None
            ax.plot(epochs + 1, values, color=colour, label=label, marker=marker, markersize=3)
    if curves.restored is not None:
        label = f"Restored: epoch {curves.restored + 1}"
        ax.axvline(curves.restored + 1, color="0.3", linestyle="--", linewidth=1, label=label)
    ax.locator_params("x", integer=True)
    ax.set_xlabel("Epoch")
    ax.set_ylabel(name, parse_math=False)
    drawing.legend(ax)
    return ax


def plot_gap(
    model: keras.Model, train: Any, validation: Any, *, ax: "Axes | None" = None
) -> "Axes":
    """The error on clean training data and on validation data, with two standard errors."""
    both = [Measures.of(model, "train", train), Measures.of(model, "validation", validation)]
    scale = 1 if both[1].scores is None else 100
    means = [scale * part.errors.mean for part in both]
    margins = [2 * scale * part.errors.variance**0.5 for part in both]
    ax = drawing.axes(ax)
    bars = ax.bar(
        ["Clean training data", "Validation"], means, 0.5, yerr=margins, color=["C0", "C1"]
    )
    ax.bar_label(bars, fmt="%.3g", padding=2)
    ax.margins(x=0.2, y=0.12)
    ax.set_ylim(bottom=0)
    ax.set_ylabel("Mean squared error" if scale == 1 else "Error (%)")
    return ax


def plot_reliability(
    model: keras.Model, data: Any, *, bins: int = 15, ax: "Axes | None" = None
) -> "Axes":
    """Accuracy against confidence. Points above the diagonal are under-confident."""
    count = checks.integer("bins", bins, 1)
    found = Measures.of(model, "data", data).bins(count)
    ax = drawing.axes(ax)
    ax.bar(
        (found.position + 0.5) / count,
        found.share,
        0.9 / count,
        color="0.85",
        label="Share of samples",
    )
    ax.plot([0, 1], [0, 1], color="0.3", linestyle="--", linewidth=1, label="Calibrated")
    sizes = 8 + 200 * found.share
    ax.scatter(
        found.confidence, found.accuracy, sizes, "C1", zorder=3, label=f"ECE {found.ece:.1%}"
    )
    ax.set(xlabel="Confidence", ylabel="Accuracy", xlim=(0, 1.03), ylim=(0, 1.05))
    drawing.legend(ax)
    return ax


def _plot_zeros(zeros: Mapping[str, Sequence[int]], colour: str, ax: "Axes | None") -> "Axes":
    ax = drawing.axes(ax)
    shares = [100 * count / max(size, 1) for count, size in zeros.values()]
    bars = ax.barh(np.arange(len(shares)) + 1, shares, color=colour)
    if len(shares) <= _MOST_NAMED:
        tails = ("/".join(path.split("/")[-2:]) for path in zeros)
        names = [name if len(name) <= 36 else f"…{name[-35:]}" for name in tails]
        ax.set_yticks(np.arange(len(shares)) + 1, names, fontsize="x-small", parse_math=False)
        ax.bar_label(bars, fmt="%.0f", padding=2, fontsize="x-small")
    else:
        ax.set_ylabel("In the model's order")
    ax.set(xlabel="Exact zeros (%)", xlim=(0, 108), ylim=(len(shares) + 0.7, 0.3))
    return ax


def plot_weight_sparsity(model: keras.Model, *, ax: "Axes | None" = None) -> "Axes":
    """The share of exact zeros in each weight, apart from biases and normalization."""
    return _plot_zeros(measures.weight_zeros(model), "C2", ax)


def plot_activation_sparsity(model: keras.Model, data: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The share of exact zeros in the output of each layer with an activation."""
    return _plot_zeros(Measures.of(model, "data", data).activation_zeros, "C4", ax)


def plot_clusters(
    model: keras.Model,
    data: Any,
    *,
    class_names: Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The ten commonest classes in the penultimate layer, on the plane that parts them most."""
    clusters = Measures.of(model, "data", data).clusters
    if clusters is None:
        raise ValueError(
            "`model` must have one output, from a layer with a kernel, and `data` one class for "
            "each sample. Received: another kind."
        )
    ids, counts = np.unique(clusters.labels, return_counts=True)
    ids = np.sort(ids[np.argsort(-counts, kind="stable")[:_MOST_CLASSES]])
    shown = np.isin(clusters.labels, ids)
    features, labels = clusters.features[shown], clusters.labels[shown]
    centre = features.mean(0)
    # The means of two classes span a line alone.
    spread = (clusters.means()[shown] if len(ids) > 2 else features) - centre
    points = (features - centre) @ np.linalg.svd(spread, full_matrices=False)[2][:2].T
    points = np.pad(points, ((0, 0), (0, 2 - points.shape[1])))
    ax = drawing.axes(ax)
    for id_ in ids:
        # With the space, matplotlib does not hide a name that begins with an underscore.
        label = f" {drawing.class_name(class_names, int(id_))}"
        ax.scatter(
            points[labels == id_, 0],
            points[labels == id_, 1],
            s=14,
            alpha=0.8,
            linewidths=0,
            label=label,
        )
    ax.set(xticks=[], yticks=[])
    ax.set_xlabel(f"{clusters.within_share:.0%} of the variance lies within classes")
    drawing.legend(ax, outside=True)
    return ax
