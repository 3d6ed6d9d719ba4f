"""The published policies, as tables of operations and ranges."""

from collections.abc import Mapping, Sequence
from typing import Any

from keras_reg import checks
from keras_reg.maths.operations import OPERATIONS
from keras_reg.maths.policy import Entries, Entry

#: Operation -> its amount at magnitude 1, or its amounts just above 0 and at 1.
Ranges = Mapping[str, Any]

_WARPS = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
_BLENDS = ("brightness", "color", "contrast", "sharpness")
_OTHERS = ("posterize", "solarize", "autocontrast", "equalize")


def _standard(*names: str) -> dict[str, Any]:
    return {name: OPERATIONS[name].limit for name in names}


RAND_AUGMENT: Mapping[str, Ranges] = {
    "torchvision": _standard(*_WARPS, *_BLENDS, *_OTHERS, "identity"),
    "timm": {
        **_standard(*_WARPS, *_BLENDS, *_OTHERS, "invert", "solarize_add"),
        **dict.fromkeys(("translate_x", "translate_y"), 0.45),
        # timm clears 4 + ⌊4m⌋ bits, and we round.
        "posterize": (3.5001, 7.5001),
    },
}
TRIVIAL_AUGMENT: Ranges = {
    **_standard("shift_x", "shift_y", *_OTHERS, "identity"),
    **dict.fromkeys(("shear_x", "shear_y", *_BLENDS), 0.99),
    "rotate": 135.0,
    "posterize": 6.0,
}
AUGMIX: Ranges = {
    **_standard(*_WARPS, *_BLENDS, *_OTHERS),
    **dict.fromkeys(("translate_x", "translate_y"), 1 / 3),
    "posterize": (4.0, 8.0),
}

# Cubuk et al., 2019. Each step of a sub-policy has a name, a chance and a magnitude out of 9.
_AUTO_AUGMENT = {
    "imagenet": """
        posterize 0.4 8, rotate 0.6 9; solarize 0.6 5, autocontrast 0.6;
        equalize 0.8, equalize 0.6; posterize 0.6 7, posterize 0.6 6;
        equalize 0.4, solarize 0.2 4; equalize 0.4, rotate 0.8 8;
        solarize 0.6 3, equalize 0.6; posterize 0.8 5, equalize 1;
        rotate 0.2 3, solarize 0.6 8; equalize 0.6, posterize 0.4 6;
        rotate 0.8 8, color 0.4 0; rotate 0.4 9, equalize 0.6;
        equalize 0, equalize 0.8; invert 0.6, equalize 1;
        color 0.6 4, contrast 1 8; rotate 0.8 8, color 1 2;
        color 0.8 8, solarize 0.8 7; sharpness 0.4 7, invert 0.6;
        shear_x 0.6 5, equalize 1; color 0.4 0, equalize 0.6;
        equalize 0.4, solarize 0.2 4; solarize 0.6 5, autocontrast 0.6;
        invert 0.6, equalize 1; color 0.6 4, contrast 1 8;
        equalize 0.8, equalize 0.6
    """,
    "cifar10": """
        invert 0.1, contrast 0.2 6; rotate 0.7 2, translate_x 0.3 9;
        sharpness 0.8 1, sharpness 0.9 3; shear_y 0.5 8, translate_y 0.7 9;
        autocontrast 0.5, equalize 0.9; shear_y 0.2 7, posterize 0.3 7;
        color 0.4 3, brightness 0.6 7; sharpness 0.3 9, brightness 0.7 9;
        equalize 0.6, equalize 0.5; contrast 0.6 7, sharpness 0.6 5;
        color 0.7 7, translate_x 0.5 8; equalize 0.3, autocontrast 0.4;
        translate_y 0.4 3, sharpness 0.2 6; brightness 0.9 6, color 0.2 8;
        solarize 0.5 2, invert 0; equalize 0.2, autocontrast 0.6;
        equalize 0.2, equalize 0.6; color 0.9 9, equalize 0.6;
        autocontrast 0.8, solarize 0.2 8; brightness 0.1 3, color 0.7 0;
        solarize 0.4 5, autocontrast 0.9; translate_y 0.9 9, translate_y 0.7 9;
        autocontrast 0.9, solarize 0.8 3; equalize 0.8, invert 0.1;
        translate_y 0.7 9, autocontrast 0.9
    """,
    "svhn": """
        shear_x 0.9 4, invert 0.2; shear_y 0.9 8, invert 0.7;
        equalize 0.6, solarize 0.6 6; invert 0.9, equalize 0.6;
        equalize 0.6, rotate 0.9 3; shear_x 0.9 4, autocontrast 0.8;
        shear_y 0.9 8, invert 0.4; shear_y 0.9 5, solarize 0.2 6;
        invert 0.9, autocontrast 0.8; equalize 0.6, rotate 0.9 3;
        shear_x 0.9 4, solarize 0.3 3; shear_y 0.8 8, invert 0.7;
        equalize 0.9, translate_y 0.6 6; invert 0.9, equalize 0.6;
        contrast 0.3 3, rotate 0.8 4; invert 0.8, translate_y 0 2;
        shear_y 0.7 6, solarize 0.4 8; invert 0.6, rotate 0.8 4;
        shear_y 0.3 7, translate_x 0.9 3; shear_x 0.1 6, invert 0.6;
        solarize 0.7 2, translate_y 0.6 7; shear_y 0.8 4, invert 0.8;
        shear_x 0.7 9, translate_y 0.8 3; shear_y 0.8 5, autocontrast 0.7;
        shear_x 0.7 2, invert 0.1
    """,
}


def check_operations(value: Any, own: Ranges, named: Mapping[str, Ranges]) -> Any:
    """`operations` in the form that is saved: `None`, the name of a set, or a dict of ranges."""
    if value is None or (isinstance(value, str) and value in named):
        return value
    names = list(value) if isinstance(value, Mapping) else checks.sequence(value)
    known = all(isinstance(name, str) and name in OPERATIONS for name in names)
    if not (names and known) or len(set(names)) < len(names):
        sets = "".join(f"{name!r}, " for name in named)
        expected = f"{sets}a list of distinct names from {', '.join(OPERATIONS)}, or a dict by them"
        raise checks.invalid("operations", expected, value)
    found = {}
    for name in names:
        amounts = value[name] if isinstance(value, Mapping) else None
        if amounts is None:
            amounts = own.get(name, OPERATIONS[name].limit)
        if len(checks.sequence(amounts)) == 1:
            amounts = (0, *checks.sequence(amounts))
        interval = {"posterize": "[0, 8]", "solarize": "[0, 1]"}.get(name, "[0, inf)")
        found[name] = checks.bounds("operations", amounts, interval)
    return found


def entries(ranges: Ranges, probs: Mapping[str, float]) -> Entries:
    """One entry for each operation, in the order of the table, with chance 1 by default."""
    found = []
    for name in filter(ranges.__contains__, OPERATIONS):
        least, most = (0.0, *checks.sequence(ranges[name]))[-2:]
        found.append(_entry(name, least, most, probs.get(name, 1.0)))
    return tuple(found)


def _entry(name: str, least: float, most: float, prob: float) -> Entry:
    return Entry(name, least, most, prob) if prob else Entry("identity", 0.0, 0.0)


def check_policy(value: Any) -> Any:
    """`policy` in the form that is saved: a name, or sub-policies of (name, chance, magnitude)."""
    if isinstance(value, str):
        return checks.choice("policy", value, _AUTO_AUGMENT)
    found = [list(map(checks.sequence, checks.sequence(sub))) for sub in checks.sequence(value)]
    steps = [step for sub in found for step in sub]
    if not steps or any(len(s) != 3 or not isinstance(s[0], str) for s in steps):
        names = ", ".join(map(repr, _AUTO_AUGMENT))
        expected = f"one of {names}, or a list of lists of (operation, chance, magnitude)"
        raise checks.invalid("policy", expected, value)
    return [[_check_step(*step) for step in sub] for sub in found]


def _check_step(name: str, chance: Any, magnitude: Any) -> tuple[str, float, float]:
    checks.choice("policy", name, OPERATIONS)
    try:
        shares = (chance, 0 if magnitude is None else magnitude)
        chance, magnitude = (checks.number("policy", share, "[0, 1]") for share in shares)
    except ValueError:
        expected = "steps whose chance and magnitude lie in [0, 1]"
        raise checks.invalid("policy", expected, (name, chance, magnitude)) from None
    return name, chance, magnitude


def _published(name: str) -> list[list[tuple[str, float, float]]]:
    words = [[step.split() for step in sub.split(",")] for sub in _AUTO_AUGMENT[name].split(";")]
    return [[(s[0], float(s[1]), int((*s, "0")[2]) / 9) for s in sub] for sub in words]


def _fixed(name: str, prob: float, magnitude: float) -> Entry:
    amount = OPERATIONS[name].limit * magnitude
    return _entry(name, amount, amount, prob)


def sub_policies(policy: str | Sequence[Sequence[Any]]) -> tuple[Entries, ...]:
    """For each round of AutoAugment, the entry of each sub-policy."""
    subs: Any = _published(policy) if isinstance(policy, str) else policy
    rounds = []
    for i in range(max(map(len, subs))):
        steps = [sub[i] if i < len(sub) else ("identity", 1.0, 0.0) for sub in subs]
        rounds.append(tuple(_fixed(*step) for step in steps))
    return tuple(rounds)
