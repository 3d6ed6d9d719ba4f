"""The strengths of each named recipe. docs/evidence.md shows how they were chosen."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "small-images": {
        "weight_decay": 0.2,
        "label_smoothing": 0.05,
        "mixup": 0.2,
        "cutmix": 1.0,
        "mix_prob": 0.5,
        "crop": 1,
        "flip": True,
    },
    "digits": {
        "weight_decay": 0.3,
        "label_smoothing": 0.05,
        "mixup": 0.2,
        "cutmix": 1.0,
        "mix_prob": 0.5,
        "crop": 2,
        "rand_augment": 0.17,
        "num_ops": 1,
    },
    "fine-tune": {
        "weight_decay": 0.05,
        "label_smoothing": 0.1,
        "flip": True,
        "rand_augment": 0.17,
        "num_ops": 1,
        "erasing": 0.25,
    },
    "tabular": {"weight_decay": 1.0, "mixup": 0.4, "noise": 0.5},
    "time-series": {"weight_decay": 1.5, "cutmix": 0.3, "mix_prob": 0.25},
    "deit": {
        "weight_decay": 0.05,
        "label_smoothing": 0.1,
        "mixup": 0.8,
        "cutmix": 1.0,
        "stochastic_depth": 0.1,
        "rand_augment": 0.9,
        "operations": "timm",
        "erasing": 0.25,
    },
    "torchvision-resnet": {
        "weight_decay": 2e-5,
        "optimizer": "sgd",
        "label_smoothing": 0.1,
        "mixup": 0.2,
        "cutmix": 1.0,
        "trivial_augment": 1.0,
        "erasing": 0.1,
    },
}
