"""Finds the sums in a graph that join a shortcut and a residual branch."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_reg import inspection
from keras_reg.maths.tensors import is_float
from keras_reg.surgery.graph import Call, Graph, Value, ancestors, kernels

_UPSAMPLING = re.compile(r"UpSampling\dD|Resizing|Resize|Repeat|DepthToSpace")
_NONLINEAR = re.compile(
    r".*(elu\d?|silu|swish|mish|sigmoid|tanh|softmax|softplus|softsign|maximum|lambda)", re.I
)


class Residual(NamedTuple):
    """`join` adds a shortcut, which is its input at `position`, and the terms of a branch."""

    join: Call
    position: int
    #: The calls of the branch.
    region: set[Call]
    #: Whether the shortcut has a kernel of its own.
    projected: bool


def split(join: Call, position: int) -> tuple[Value, list[Value]]:
    """The input of `join` at `position`, and its other inputs."""
    return join.inputs[position], join.inputs[:position] + join.inputs[position + 1 :]


def is_sum(call: Call) -> bool:
    """Whether a call is Keras's `Add` or `+` on several tensors."""
    stock = any(
        c.__name__ == "Add" and c.__module__.startswith("keras.") for c in type(call.op).__mro__
    )
    own_code = isinstance(call.op, keras.Layer) and not inspection.has_stock_call(call.op)
    return stock and not own_code and len(call.inputs) > 1


def _joins_equals(call: Call) -> bool:
    out = call.outputs[0]
    return is_float(out) and all(value.shape == out.shape for value in call.inputs)


def find(graph: Graph) -> list[Residual]:
    """The residual blocks in order. A skip over other blocks is not one itself."""
    # Each value's ancestry as a set of bits, so that a question about it needs no search.
    bits = {value: 1 << i for i, value in enumerate(graph.inputs)}
    lineage = dict(bits)
    for call in graph.calls:
        inherited = 0
        for value in call.inputs:
            inherited |= lineage[value]
        for value in call.outputs:
            bits[value] = 1 << len(bits)
            lineage[value] = inherited | bits[value]

    found: dict[Call, Residual] = {}
    readers = graph.readers()

    def residual(join: Call, position: int) -> Residual | None:
        shortcut, terms = split(join, position)
        forks = list(_forks(shortcut))
        first = found.get(shortcut.call) if shortcut.call and readers[shortcut] == [join] else None
        if first is not None and not first.projected:
            # In x + f(x) + g(x), the sum with f carries x to the sum with g.
            forks.append((split(first.join, first.position)[0], True))
        shared = (f for f in forks if all(lineage[term] & bits[f[0]] for term in terms))
        fork, least = next(shared, (None, False))
        if fork is None:
            return None
        region = ancestors(terms, lambda v: v is not fork and bool(lineage[v] & bits[fork]))
        # Beside a projection or among several terms, a branch as shallow is a parallel tower.
        deep = sum(len(kernels(call.op)) for call in region) > least
        if not deep or (len(terms) > 1 and fork is not shortcut) or not is_float(fork):
            return None
        if any(map(_upsamples, region)) or _ignores(fork, region):
            return None
        return Residual(join, position, region, least and first is None)

    for call in graph.calls:
        if is_sum(call) and _joins_equals(call):
            block = next(filter(None, (residual(call, i) for i in range(len(call.inputs)))), None)
            if block and not any(inner in found for inner in block.region):
                found[call] = block
    return list(found.values())


def assume(join: Call) -> Residual:
    """A sum that the user names as residual. Its shortcut is the term with the fewest kernels."""
    each = [ancestors([value]) for value in join.inputs]
    common = set.intersection(*each)
    depths = [sum(len(kernels(call.op)) for call in calls - common) for calls in each]
    if not _joins_equals(join) or depths.count(min(depths)) > 1:
        raise ValueError(
            f"`stochastic_depth` names {join.name}, but its terms differ in shape or are equally "
            "deep, so none of them is a shortcut. Build the block with `StochasticBlock`. "
            f"Received: shapes {[value.shape for value in join.inputs]}, with {depths} kernels."
        )
    i = depths.index(min(depths))
    return Residual(join, i, ancestors(split(join, i)[1]) - each[i], depths[i] > 0)


def _forks(value: Value) -> Iterator[tuple[Value, bool]]:
    """The values that a shortcut to `value` could start from, and whether it would project."""
    count = 0
    while count <= 1:
        yield value, count == 1
        call = value.call
        if call is None or len(call.inputs) != 1 or not all(map(_is_linear, _parts(call.op))):
            return
        count += len(kernels(call.op))
        value = call.inputs[0]


def _parts(op: Any) -> list[Any]:
    return list(inspection.walk(op)) if isinstance(op, keras.Layer) else [op]


def _is_linear(op: Any) -> bool:
    """Whether a layer could be part of a projection: no activation, and no overlapping windows."""
    if getattr(op, "activation", None) not in (None, keras.activations.linear):
        return False
    overlaps = np.any(np.greater(getattr(op, "kernel_size", 1), getattr(op, "strides", None) or 1))
    return not (overlaps or _NONLINEAR.fullmatch(type(op).__name__))


def _upsamples(call: Call) -> bool:
    """Whether a call raises the resolution, as on the far side of a U-Net or pyramid skip."""
    for op in _parts(call.op):
        name = type(op).__name__
        if _UPSAMPLING.fullmatch(name) or (
            re.fullmatch(r"Conv\dDTranspose", name) and max(op.strides) > 1
        ):
            return True
    if not isinstance(call.op, keras.Layer) or inspection.has_stock_call(call.op):
        return False
    # Code that cannot be read is judged by its shapes: two axes of an image at least double.
    before, after = call.inputs[0].shape, call.outputs[0].shape
    doubled = [a and b and 1 < a <= b / 2 for a, b in zip(before[1:], after[1:], strict=False)]
    return len(before) == len(after) and sum(map(bool, doubled)) >= 2


def _ignores(fork: Value, region: set[Call]) -> bool:
    """Whether a branch reads only the shape of its input, as a position embedding does."""
    for part in (part for call in region for part in _parts(call.op)):
        transforms = isinstance(part, keras.Layer) and not isinstance(part, keras.layers.Embedding)
        if transforms and inspection.has_stock_call(part) and kernels(part):
            return False
    return all(_is_constant(call, fork) for call in region if fork in call.inputs)


def _is_constant(call: Call, fork: Value) -> bool:
    """Tries the call on two random samples, with random weights, since real ones may be zeros."""
    rng = np.random.default_rng(0)
    if set(call.inputs) != {fork}:
        return False
    x = rng.normal(size=(2, *(size or 4 for size in fork.shape[1:])))
    weights = [(w, rng.random(w.shape)) for w in getattr(call.op, "weights", ()) if is_float(w)]
    # A layer that refuses the made-up sizes is taken to read its input.
    with contextlib.suppress(ValueError, TypeError, RuntimeError), keras.StatelessScope(weights):
        tensors = {fork: keras.ops.convert_to_tensor(x, fork.dtype)}
        call.run(tensors, training=False)
        y = keras.ops.convert_to_numpy(tensors[call.outputs[0]])
        return bool(y.shape[:1] != (2,) or (y[0] == y[1]).all())
    return False
