"""Which strengths `tune` searches, and between which bounds."""

import math
from collections.abc import Mapping
from typing import Any

from keras_reg import checks
from keras_reg.recipes.recipe import STRENGTHS, Recipe

Space = dict[str, tuple[float, float]]


def around(recipe: Recipe, search: Any) -> Space:
    """The bounds of each strength that `search` names, by default of all that are in force."""
    if search is None:
        search = [name for name in STRENGTHS if getattr(recipe, name)]
    given = search if isinstance(search, Mapping) else dict.fromkeys(checks.sequence(search))
    if not given:
        expected = "one or more strengths, which by default are those that the preset has"
        raise checks.invalid("search", expected, search)
    return {
        name: _bounds(recipe, checks.known("strength", name, STRENGTHS), bounds)
        for name, bounds in given.items()
    }


def _bounds(recipe: Recipe, name: str, given: Any) -> tuple[float, float]:
    start, argument = getattr(recipe, name), f"search[{name!r}]"
    if given is not None:
        low, high = checks.bounds(argument, given, STRENGTHS[name])
        for bound in (low, high):
            recipe.replace(**{name: bound})
        return low, high
    if not start:
        raise checks.invalid(argument, "(low, high), since the preset has it at 0", given)
    if name == "crop":
        return 0, 2 * start + 1
    reach = 10 if name == "weight_decay" else 4
    return start / reach, getattr(recipe.scaled(reach), name)


def distributions(space: Space) -> dict[str, Any]:
    """Optuna's form of the bounds. Those above 0 are searched on a log scale."""
    from optuna.distributions import FloatDistribution, IntDistribution

    return {
        name: IntDistribution(math.ceil(low), math.floor(high))
        if name == "crop"
        else FloatDistribution(low, high, log=low > 0)
        for name, (low, high) in space.items()
    }
