"""The data, network and schedule on which each preset is chosen and judged."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.ablation import networks
from examples import image_data
from examples.resnet import small_resnet


class Data(NamedTuple):
    train: tuple
    #: Serves `calibrate` and early stopping.
    validation: tuple
    #: Serves the choice of presets, and holds no test sample.
    choice: tuple
    test: tuple


class Task(NamedTuple):
    #: From each data set's name to a function of the Fashion-MNIST folder and the seed.
    data: dict[str, Callable]
    network: Callable
    epochs: int
    batch_size: int
    learning_rate: float


def _fashion(train, choice, test):
    def read(folder, seed):
        known, tested = image_data.fashion_mnist(folder)
        spans = (slice(train), slice(4000, 5000), slice(5000, 5000 + choice))
        parts = [tuple(array[span] for array in known) for span in spans]
        return Data(*parts, tuple(array[:test] for array in tested))

    return read


def _all_fashion(folder, seed):
    train, test = image_data.fashion_mnist(folder)
    return Data(train, None, None, test)


def _digits(folder, seed):
    train, validation, test = image_data.mnist()
    return Data(train, validation, validation, test)


def _split(x, y, seed):
    """40% for the test, always the same. The seed halves the rest."""
    order = np.random.default_rng(0).permutation(len(x))
    test, rest = np.split(order, [len(x) * 2 // 5])
    train, validation = np.array_split(np.random.default_rng(seed).permutation(rest), 2)

    def standardized(values, axes):
        spread = values[train].std(axes)
        return ((values - values[train].mean(axes)) / np.where(spread, spread, 1)).astype("float32")

    x = standardized(x, tuple(range(x.ndim - 1)))
    y = standardized(y, 0) if y.dtype.kind == "f" else np.unique(y, return_inverse=True)[1]
    return Data(*((x[part], y[part]) for part in (train, validation, validation, test)))


def _table(name):
    def read(folder, seed):
        from sklearn import datasets

        return _split(*getattr(datasets, f"load_{name}")(return_X_y=True), seed)

    return read


def _signals(name):
    def read(folder, seed):
        from sktime.datasets import load_UCR_UEA_dataset

        frame, y = load_UCR_UEA_dataset(name, return_type="nested_univ")
        series = [np.stack(row, 1) for row in frame.to_numpy()]
        length = max(map(len, series))
        return _split(
            np.stack([np.pad(s, ((0, length - len(s)), (0, 0))) for s in series]), y, seed
        )

    return read


def _on_signals(*names):
    return Task({name: _signals(name) for name in names}, networks.signal_cnn, 100, 16, 3e-3)


TASKS = {
    "small-images": Task(
        {"Fashion-MNIST": _fashion(4000, 20000, 10000)}, small_resnet, 50, 64, 5e-3
    ),
    "digits": Task({"MNIST": _digits}, small_resnet, 40, 64, 5e-3),
    "fine-tune": Task(
        {"Fashion-MNIST": _fashion(500, 3000, 3000)}, networks.pretrained_resnet18, 12, 32, 2e-3
    ),
    "tabular": Task(
        {name: _table(name) for name in ("breast_cancer", "digits", "diabetes")},
        networks.mlp,
        100,
        32,
        3e-3,
    ),
    "time-series": _on_signals("OSULeaf", "ArrowHead", "JapaneseVowels"),
    "other-signals": _on_signals("GunPoint", "ItalyPowerDemand", "ACSF1"),
    "resnet20": Task(
        {"Fashion-MNIST": _all_fashion}, networks.preactivation_resnet20, 200, 128, 1e-3
    ),
}
