"""Pictures of what regularization does. They need matplotlib, from the `plot` extra."""

from keras_reg.diagnostics.plots import (
    plot_activation_sparsity,
    plot_clusters,
    plot_gap,
    plot_learning_curves,
    plot_reliability,
    plot_weight_sparsity,
)
from keras_reg.diagnostics.reporting import Report, report
from keras_reg.diagnostics.samples import preview

__all__ = [
    "Report",
    "plot_activation_sparsity",
    "plot_clusters",
    "plot_gap",
    "plot_learning_curves",
    "plot_reliability",
    "plot_weight_sparsity",
    "preview",
    "report",
]
