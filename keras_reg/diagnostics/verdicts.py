"""Decides whether a model overfits, and what to change. docs/diagnostics.md gives the rules."""

from collections.abc import Collection

from keras_reg.diagnostics.measures import Errors

#: What to try against overfitting, in order, and whether it needs images or classes.
_REMEDIES = (
    ("augmentation", "images", "augmentation, as in `augment=[kr.layers.RandAugment()]`"),
    ("weight decay", "", "weight decay, as in `kr.optimizers.AdamW(weight_decay=0.05)`"),
    ("mixing", "", "mixup, as in `mix=kr.layers.MixUp()`"),
    ("label smoothing", "classes", "smoothing, with `kr.losses.SmoothedCrossentropy`"),
    ("dropout", "", "dropout, as in `dropout=0.2`"),
)
_HARMLESS = ("early stopping", "weight averaging")
_LOSS_RISE, _MOST_ECE = 0.1, 0.03


def decide(train: Errors, validation: Errors, rise: float) -> tuple[str, str]:
    """The verdict and its reason. `rise` is the share by which validation loss is over its best."""
    gap, scale = validation.mean - train.mean, max(validation.baseline, train.baseline)
    margin = 2 * (train.variance + validation.variance) ** 0.5
    real = gap > max(margin, 0.02 * scale)
    if real and rise > _LOSS_RISE:
        return "overfitting", f"validation loss has risen {rise:.0%} from its lowest"
    if train.mean > 0.5 * scale:
        return "underfitting", "it makes over half the errors of a constant, on its training data"
    if real and (gap > 0.75 * validation.mean or gap > 0.1 * scale):
        return "overfitting", "it does far better on its training data than on held-out data"
    # The lower the training error, the surer it must be that the gap is small.
    doubt = -margin if train.mean > 0.15 * scale else margin
    if train.mean > 0.05 * scale and gap + doubt < 0.25 * validation.mean:
        return "underfitting", "it errs nearly as much on its training data as on held-out data"
    return "balanced", "neither the training error nor the gap stands out"


def advise(
    verdict: str,
    kinds: Collection[str],
    data: Collection[str],
    trend: tuple[float, bool],
    calibration: tuple[float, float] | None,
) -> list[str]:
    """What to change, given the kinds of regularizer in force, and whether data holds images.

    `calibration` is the ECE, and the mean of confidence − accuracy.
    """
    rise, falling = trend
    acting = ", ".join(kind for kind in kinds if kind not in _HARMLESS)
    advice = []
    if rise > _LOSS_RISE and "early stopping" not in kinds:
        advice.append("Keep the best epoch, with `kr.callbacks.EarlyStopping`.")
    if verdict == "overfitting":
        untried = [
            text for kind, need, text in _REMEDIES if kind not in kinds and need in ("", *data)
        ]
        advice += [f"Add {text}." for text in untried[:3]]
        advice += [f"Strengthen what is in force: {acting}."] * bool(acting)
        advice.append("Get more data, if you can.")
    elif verdict == "underfitting":
        advice += [f"Weaken or remove what is in force: {acting}."] * bool(acting)
        advice.append(
            "Train longer: validation loss was still falling."
            if falling
            else "Try a larger model or another learning rate, unless the labels allow no better."
        )
    elif falling:
        advice.append("Try training longer: validation loss was still falling.")
    if calibration is not None and calibration[0] > _MOST_ECE and verdict != "underfitting":
        way = "over" if calibration[1] > 0 else "under"
        advice.append(f"It is {way}-confident: fit a temperature with `kr.calibrate`.")
    return advice or ["Nothing needs to change."]
