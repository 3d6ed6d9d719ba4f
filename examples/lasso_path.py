"""Selects features of the diabetes data with L1, and plots the Lasso path beside scikit-learn's.

One `fit` traces the whole path: the strength is a schedule that steps down each epoch.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes
from sklearn.linear_model import lasso_path

import keras_reg as kr

STEPS = 1000


def trace(x, y, alphas):
    """The coefficients at each strength, as rows."""
    # scikit-learn's objective has half the mean squared error, so our strength is twice its alpha.
    boundaries = [STEPS * epoch - 1 for epoch in range(1, len(alphas))]
    strength = keras.optimizers.schedules.PiecewiseConstantDecay(boundaries, (2 * alphas).tolist())
    dense = keras.layers.Dense(1, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input(x.shape[1:]), dense])
    model = kr.regularize(model, penalties=kr.regularizers.L1(strength))
    model.compile(kr.optimizers.SGD(0.1, momentum=0.9), "mse")

    path = []
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: path.append(dense.kernel.numpy()[:, 0])
    )
    repeated = np.tile(x, (STEPS, 1)), np.tile(y, STEPS)
    model.fit(*repeated, len(x), len(alphas), verbose=0, callbacks=[record], shuffle=False)
    return np.array(path)


def plot(alphas, path, reference, names, file):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for i, name in enumerate(names):
        axes.plot(alphas, path[:, i], color=f"C{i}", label=name)
        axes.plot(alphas, reference[:, i], ".", color=f"C{i}")
    axes.set(xscale="log", xlabel="Strength (scikit-learn's alpha)", ylabel="Coefficient")
    axes.set_title("Lasso path: keras_reg (lines) and scikit-learn (dots)")
    axes.invert_xaxis()
    figure.legend(loc="outside right upper")
    figure.savefig(file, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=20, help="strengths on the path")
    parser.add_argument("--output", type=Path, default=Path("lasso_path.png"))
    args = parser.parse_args()
    if args.points < 2:
        parser.error(f"--points must be at least 2, not {args.points}")
    data = load_diabetes()
    x, y = ((v - v.mean(0)) / v.std(0) for v in (data.data, data.target))
    alphas = np.geomspace(0.6, 0.002, args.points)
    path = trace(x.astype("float32"), y.astype("float32"), alphas)
    reference = lasso_path(x, y, alphas=alphas, tol=1e-10, max_iter=100_000)[1].T

    print(f"{'alpha':>7}  features kept")
    for alpha, row in zip(alphas, path, strict=True):
        print(f"{alpha:7.4f}  {' '.join(np.array(data.feature_names)[row != 0])}")
    print(f"Largest gap to scikit-learn: {np.abs(path - reference).max():.1e}")
    print(f"Zeros that differ: {np.sum((path == 0) != (reference == 0))}")
    plot(alphas, path, reference, data.feature_names, args.output)


if __name__ == "__main__":
    main()
