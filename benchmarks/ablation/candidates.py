"""The strengths among which each preset was chosen, on validation data."""

_BOTH_MIXES = {"mixup": 0.2, "cutmix": 1.0, "mix_prob": 0.5}
_ONE_OPERATION = {"rand_augment": 0.17, "num_ops": 1}
_IMAGES = {"label_smoothing": 0.05, "stochastic_depth": 0.1, "flip": True}
_TUNING = {"weight_decay": 0.05, "label_smoothing": 0.1, "flip": True}

CANDIDATES = {
    "small-images": [
        {**_IMAGES, **_BOTH_MIXES, **_ONE_OPERATION, "weight_decay": 0.05, "crop": 2},
        {**_IMAGES, **_BOTH_MIXES, **_ONE_OPERATION, "weight_decay": 0.3, "crop": 2},
        {**_IMAGES, **_BOTH_MIXES, "weight_decay": 0.3, "crop": 1},
        {**_IMAGES, "weight_decay": 0.3, "crop": 1, "erasing": 0.25},
        {**_IMAGES, **_BOTH_MIXES, "weight_decay": 0.1, "crop": 1},
        {**_IMAGES, **_BOTH_MIXES, "weight_decay": 0.2, "crop": 1, "stochastic_depth": 0},
    ],
    "digits": [
        {**_BOTH_MIXES, **_ONE_OPERATION, "weight_decay": 0.3, "crop": 2, "label_smoothing": 0.05},
        {"weight_decay": 0.3, "crop": 2, "rand_augment": 0.3, "label_smoothing": 0.1},
        {
            "weight_decay": 1.0,
            "crop": 2,
            "rand_augment": 0.3,
            "label_smoothing": 0.1,
            "erasing": 0.25,
        },
        {"weight_decay": 0.3, "crop": 2, "rand_augment": 0.5, "label_smoothing": 0.1},
    ],
    "fine-tune": [
        {**_TUNING, "resized_crop": 0.2},
        {**_TUNING, **_ONE_OPERATION, "erasing": 0.25},
        {**_TUNING, "resized_crop": 0.2, "mixup": 0.2, "stochastic_depth": 0.1},
        {**_TUNING, "resized_crop": 0.2, "dropout": 0.3, "erasing": 0.25},
        _TUNING,
    ],
    "tabular": [
        {},
        {"weight_decay": 1.0},
        {"weight_decay": 1.0, "noise": 0.5, "dropout": 0.3},
        {"weight_decay": 1.0, "noise": 0.3, "mixup": 0.4, "dropout": 0.3},
        {"weight_decay": 3.0, "noise": 0.5, "mixup": 0.4},
        {"weight_decay": 0.3, "noise": 0.8, "mixup": 0.4, "dropout": 0.3},
        {"weight_decay": 1.0, "noise": 0.5, "mixup": 0.4},
        {"weight_decay": 0.3, "noise": 0.5, "mixup": 1.0},
        {"weight_decay": 0.3, "noise": 0.5},
    ],
    "time-series": [
        {},
        {"weight_decay": 1.0, "dropout": 0.2},
        {"weight_decay": 0.3, "noise": 0.1, "mixup": 0.4},
        {"weight_decay": 0.3, "cutmix": 1.0, "mix_prob": 0.5},
        {"weight_decay": 1.0, "mixup": 0.4, "cutmix": 1.0},
        {"weight_decay": 1.0, "cutmix": 0.2, "mix_prob": 0.5},
        {"weight_decay": 1.0, "cutmix": 1.0, "mix_prob": 0.25, "dropout": 0.1},
        {"weight_decay": 3.0, "cutmix": 1.0, "mix_prob": 0.25},
        {"weight_decay": 1.5},
        {"weight_decay": 1.5, "label_smoothing": 0.1},
        {"weight_decay": 1.5, "cutmix": 0.3, "mix_prob": 0.25},
        {"weight_decay": 1.5, "label_smoothing": 0.1, "cutmix": 0.3, "mix_prob": 0.25},
    ],
}
