"""Which strength of decay each weight gets, and how that is saved."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from keras_reg import checks, selection

_ARGUMENT = "decay_rules"


@dataclass
class _Rule:
    #: A part of a selector, or a dict with a `name` pattern or a list of `paths`.
    part: Any
    #: `None` for an exclusion, which no rule overrides.
    strength: float | None
    #: What it matched in the variables that `DecayRules.signature` stands for.
    positions: Sequence[int] | None = None
    #: Whether it matched before it was saved. Its weights may have been frozen since.
    proven: bool = False


def _signature(variables: Sequence[keras.Variable]) -> str:
    layout = [(variable.name, tuple(map(int, variable.shape))) for variable in variables]
    return hashlib.blake2b(repr(layout).encode(), digest_size=8).hexdigest()


def _same_path(a: str, b: str) -> bool:
    # Loading can add or remove the name of the enclosing model.
    return f"/{a}".endswith(f"/{b}") or f"/{b}".endswith(f"/{a}")


class DecayRules:
    """The rules and exclusions of one optimizer.

    Automatic layer names can change when a model is loaded, so a saved rule also
    holds the positions that it matched. They serve as long as the variables have
    the same names and shapes; for any others the rule is matched anew.
    """

    def __init__(self, rules: Any, spare: bool, model: keras.Model | None) -> None:
        if model is not None and not isinstance(model, keras.Model):
            raise checks.invalid("model", "a Keras model", model)
        if not isinstance(rules, Mapping | None):
            raise checks.invalid(_ARGUMENT, "a dict from selectors to strengths", rules)
        self.spare, self.model = spare, model
        self.signature: str | None = None
        self.rules = [
            _Rule(part, checks.number(_ARGUMENT, strength, "[0, inf)"))
            for selector, strength in (rules or {}).items()
            for part in selection.parts(_ARGUMENT, selector)
        ]

    def exclude(self, variables: Iterable[keras.Variable], names: Iterable[str]) -> None:
        """Adds exclusions, as `exclude_from_weight_decay` takes them."""
        parts: list[Any] = [{"name": selection.pattern("var_names", name)} for name in names]
        if paths := [variable.path for variable in variables]:
            parts.append({"paths": paths})
        self.rules += [_Rule(part, None) for part in parts]

    def strengths(self, variables: Sequence[keras.Variable], default: float) -> list[float]:
        """The strength for each variable. Of the rules that match it, the last one counts."""
        matches = self._matches(variables)
        winners: dict[int, _Rule] = {}
        excluded: set[int] = set()
        for rule, positions in zip(self.rules, matches, strict=True):
            if rule.strength is None:
                excluded.update(positions)
            else:
                winners.update(dict.fromkeys(positions, rule))
            # Frozen weights need no exclusion, so a list of variables may miss.
            needed = not rule.proven and (rule.strength is not None or "name" in rule.part)
            if needed and not positions:
                raise self._no_match(rule, variables)
        in_force = {id(rule) for rule in winners.values()}
        for rule, positions in zip(self.rules, matches, strict=True):
            if rule.strength is not None and not rule.proven and id(rule) not in in_force:
                raise ValueError(
                    f"`{_ARGUMENT}` names {selection.describe(rule.part)}, but later rules "
                    "override it on all its weights. Put general rules before specific ones."
                )
            rule.positions = positions
        self.signature = _signature(variables)

        def strength(i: int, variable: keras.Variable) -> float:
            if i in excluded:
                return 0.0
            if i in winners:
                return winners[i].strength or 0.0
            return 0.0 if self.spare and selection.is_bias_or_norm(variable) else default

        return [strength(i, variable) for i, variable in enumerate(variables)]

    def _no_match(self, rule: _Rule, variables: Sequence[keras.Variable]) -> ValueError:
        if rule.strength is not None:
            paths = [variable.path for variable in variables]
            return selection.no_match(_ARGUMENT, rule.part, "trainable weight", paths)
        names = ", ".join(sorted({variable.name for variable in variables}))
        return ValueError(
            f"`var_names` holds {rule.part['name']!r}, which matches none of the variables' own "
            f"names: {names}. For a layer or a path, use `{_ARGUMENT}` with a strength of 0."
        )

    def _matches(self, variables: Sequence[keras.Variable]) -> list[Sequence[int]]:
        known = self.signature == _signature(variables)
        return [
            rule.positions if known and rule.positions is not None else self._match(rule, variables)
            for rule in self.rules
        ]

    def _match(self, rule: _Rule, variables: Sequence[keras.Variable]) -> list[int]:
        part = rule.part
        if isinstance(part, dict):
            return [
                i
                for i, variable in enumerate(variables)
                if ("name" in part and re.search(part["name"], variable.name))
                or any(_same_path(variable.path, path) for path in part.get("paths", ()))
            ]
        if isinstance(part, type) and self.model is None:
            raise ValueError(
                f"`{_ARGUMENT}` names {selection.describe(part)}, but an optimizer sees weights "
                "and not their layers. Pass it `model=model`, or use it on a regularized model."
            )
        return selection.weights(part, variables, self.model, self.spare)

    def get_config(self) -> dict[str, Any]:
        """The rules in JSON, with layers and classes as the paths of their weights."""
        signature, matches = self.signature, [rule.positions for rule in self.rules]
        if signature is None and self.model is not None and self.model.built:
            variables = self.model.trainable_variables
            signature, matches = _signature(variables), list(self._matches(variables))
        rules = [
            {"part": self._portable(rule), "strength": rule.strength, "positions": positions}
            for rule, positions in zip(self.rules, matches, strict=True)
        ]
        return {"signature": signature, "rules": rules}

    def _portable(self, rule: _Rule) -> Any:
        if isinstance(rule.part, str | dict):
            return rule.part
        owner = rule.part if isinstance(rule.part, keras.Layer) else self.model
        variables = [] if owner is None else owner.weights
        return {"paths": [variables[i].path for i in self._match(rule, variables)]}

    def load_config(self, config: Mapping[str, Any]) -> None:
        """Adds the rules that `get_config` gave, ahead of any others."""
        self.signature = config["signature"]
        self.rules[:0] = [_Rule(**rule, proven=bool(rule["positions"])) for rule in config["rules"]]
