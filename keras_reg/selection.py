"""Selectors: a layer, a layer class, a pattern, or a tuple of these.

A pattern is a regular expression that must match whole parts of a path such as
`backbone/block1_conv/kernel`, so that `head` does not find `multi_head_attention`.
"""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_reg import checks, inspection

# Names decide as well as ranks: an attention bias, or a gamma over two axes, has rank 2.
_BIAS_OR_NORM = re.compile(r"(.*[_.])?(bias|gamma|beta)|scale")


def is_bias_or_norm(variable: keras.Variable) -> bool:
    """Whether a weight is one that decay and penalties spare by default."""
    vector = len(variable.shape) <= 1 and variable.name != "kernel"
    return vector or _BIAS_OR_NORM.fullmatch(variable.name) is not None


def by_path(variables: Sequence[keras.Variable]) -> dict[str, keras.Variable]:
    """Variables by their paths, numbered where those repeat."""
    seen = collections.Counter[str]()
    found = {}
    for variable in variables:
        seen[variable.path] += 1
        count = seen[variable.path]
        found[variable.path if count == 1 else f"{variable.path} ({count})"] = variable
    return found


def parts(argument: str, selector: Any) -> Iterator[Any]:
    """Checks a selector, and yields each of its layers, classes and patterns."""
    for part in checks.sequence(selector) or [None]:
        if isinstance(part, str):
            yield pattern(argument, part)
        elif issubclass(part if isinstance(part, type) else type(part), keras.Layer):
            yield part
        else:
            expected = "keyed by layers, layer classes or path patterns"
            raise checks.invalid(argument, expected, {"key": selector})


def pattern(argument: str, text: str) -> str:
    """A regular expression."""
    try:
        re.compile(f"(?:{text})")
    except re.error as error:
        raise ValueError(
            f"A pattern in `{argument}` must be a regular expression, in which `.*` stands for "
            f"any text. Received: {text!r} ({error})."
        ) from None
    return text


def describe(part: Any) -> str:
    """A selector's part, for an error message."""
    if isinstance(part, keras.Layer):
        return f"the layer {part.name!r}"
    return f"the class {part.__name__}" if isinstance(part, type) else repr(part)


def no_match(argument: str, part: Any, kind: str, names: Sequence[str]) -> ValueError:
    """The error for a selector that finds nothing among `names`."""
    shown = ", ".join([*names[:6], "…", *names[-6:]] if len(names) > 12 else names)
    hint = " A pattern must match whole parts of a path; `.*` stands for any text."
    return ValueError(
        f"`{argument}` names {describe(part)}, which matches no {kind}."
        f"{hint if isinstance(part, str) else ''} There are: {shown or 'none'}."
    )


def names(part: Any, op: Any, path: str) -> bool:
    """Whether one part of a selector names a layer or operation that has this path."""
    if isinstance(part, str):
        # No more parts than it spells, or `block.*` would name each layer inside a block too.
        steps = path.split("/")
        tails = ("/".join(steps[-n - 1 :]) for n in range(part.count("/") + 1))
        return any(re.fullmatch(part, tail) for tail in tails)
    return isinstance(op, part) if isinstance(part, type) else op is part


def layers(part: Any, model: keras.Model) -> list[inspection.Place]:
    """The places in `model` of the layers that one part of a selector names."""
    root, *inside = inspection.places(model)
    return [root] if part is model else [p for p in inside if names(part, p.layer, p.path)]


def weights(
    part: Any, variables: Sequence[keras.Variable], model: keras.Model | None, spare: bool = True
) -> list[int]:
    """The positions in `variables` of the weights that one part of a selector names.

    With `spare`, biases and normalization weights are left out, unless a pattern
    spells out their name or nothing else is found.
    """
    if isinstance(part, str):
        found = re.compile(f"(^|/)(?:{part})($|/)").search
        # A variable's own path lacks the names of the models that its layer was put in later.
        places = [] if model is None else inspection.places(model)
        full = {id(w): f"{place.path}/{w.name}" for place in places for w in place.layer.weights}
        chosen = {id(v) for v in variables if found(v.path) or found(full.get(id(v), v.path))}
    else:
        owners = [part] if isinstance(part, keras.Layer) else [p.layer for p in layers(part, model)]
        chosen = {id(w) for owner in owners for w in owner.weights}
    positions = [i for i, variable in enumerate(variables) if id(variable) in chosen]
    spelled = re.findall(r"\w+", part) if isinstance(part, str) else ()
    main = [i for i in positions if not is_bias_or_norm(variables[i])]
    if not (spare and main):
        return positions
    return sorted({*main, *(i for i in positions if variables[i].name in spelled)})
