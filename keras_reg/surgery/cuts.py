"""Cuts through a graph for manifold mixup, and the head that dropout goes ahead of."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_reg import inspection, selection
from keras_reg.maths.tensors import is_float
from keras_reg.surgery.graph import Call, Graph, Value, ancestors, kernels

# Each point costs a pass over its tensors in every step, whether or not it is the chosen one.
_MOST_POINTS = 5
_PROBE = 7


class Cut(NamedTuple):
    """All the values that cross from the calls in `before` to the rest of the graph."""

    name: str
    before: set[Call]
    blended: list[Value]
    #: Padding masks. A mixed sample has a position wherever either of its two has one.
    masks: list[Value]


def _folded(graph: Graph) -> set[Value]:
    """The values whose first axis is a multiple of the batch, as for frames or windows."""
    batch = graph.inputs[0].shape[0]
    values = [value for call in graph.calls for value in call.outputs if value.shape]
    if batch is not None:
        return {v for v in values if v.shape[0] and v.shape[0] > batch and v.shape[0] % batch == 0}
    # Unknown sizes all look alike, so the shapes are worked out again for a known batch.
    tensors = {v: keras.KerasTensor((_PROBE, *v.shape[1:]), v.dtype) for v in graph.inputs}
    for call in graph.calls:
        call.run(tensors, training=False)
    unknown = (v for v in values if v.shape[0] is None)
    return {v for v in unknown if tensors[v].shape[0] not in (None, _PROBE)}


class _Cutter:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.readers = graph, graph.readers()
        self.folded = _folded(graph)

    def _holds_quantities(self, value: Value) -> bool:
        def looks_up(op: Any) -> bool:
            if value.call is None and len(value.shape) <= 2 and isinstance(op, keras.Layer):
                return any(isinstance(p, keras.layers.Embedding) for p in inspection.walk(op))
            return isinstance(op, keras.layers.Embedding)

        return is_float(value) and not any(looks_up(call.op) for call in self.readers[value])

    def after(self, call: Call | None) -> Cut | str:
        """The cut just after a call or at the inputs, or else the reason why there is none."""
        before = ancestors(call.outputs) if call else set()
        batch = self.graph.inputs[0].shape[:1]
        while True:
            values = [
                *self.graph.inputs,
                *(v for c in self.graph.calls if c in before for v in c.outputs),
            ]
            live = [
                v
                for v in values
                if (v.shape[:1] == batch or v in self.folded)
                and not before.issuperset(self.readers[v])
            ]
            ids = [v for v in live if not self._holds_quantities(v)]
            # Ids cannot be blended, so the cut moves past what reads them, such as an embedding.
            ahead = {
                reader
                for v in ids
                for reader in self.readers[v]
                if reader not in before and reader.outputs and not self._reads_past(reader, call)
            }
            if not ahead:
                break
            before |= ancestors([v for reader in ahead for v in reader.outputs])
        if self.folded.intersection(live):
            return "a tensor there has several rows for each sample"
        name = call.name if call else "input"
        blended = [v for v in live if v not in ids]
        masks = [v for v in ids if v not in self.graph.exit.inputs]
        for value in masks:
            later = [reader.name for reader in self.readers[value] if reader not in before]
            if later and value.dtype != "bool" and "mask" not in value.name.lower():
                return f"{later[0]} reads {value.dtype} ids from before it, which cannot be blended"
        if not blended or (call and not any(v in blended for v in call.outputs)):
            return "it gives no float tensor with a row for each sample"
        return Cut(name, before, blended, masks)

    def _reads_past(self, reader: Call, call: Call | None) -> bool:
        """Whether moving the cut past `reader` would move it past quantities too."""
        if call is not None:
            return call in ancestors(reader.inputs)
        return any(
            self._holds_quantities(v) and v.call is not None and kernels(v.call.op)
            for c in ancestors(reader.outputs)
            for v in c.inputs
        )


def mixing_cuts(graph: Graph, patterns: Sequence[str] | None) -> list[Cut]:
    """The cut at the inputs, and those after the named layers or at automatic points."""
    cutter = _Cutter(graph)
    first = cutter.after(None)
    cuts = [] if isinstance(first, str) else [first]
    if patterns is None:
        calls = [call for call in graph.calls if _ends_a_stage(call, cutter.readers)]
        each = [
            cut
            for cut in map(cutter.after, calls)
            if isinstance(cut, Cut) and len(cut.blended) == 1
        ]
    else:
        each = []
        for pattern in patterns:
            if not (calls := graph.named(pattern)):
                paths = [call.name for call in graph.calls if call.path]
                raise selection.no_match("layers", pattern, "layer in the model's graph", paths)
            for call in calls:
                if isinstance(cut := cutter.after(call), str):
                    raise ValueError(f"ManifoldMixUp cannot mix after {call.name}: {cut}.")
                each.append(cut)
    for cut in each:
        if all(cut.blended != other.blended for other in cuts):
            cuts.append(cut)
    if not cuts:
        raise ValueError(f"ManifoldMixUp found no point at which to mix. At the input, {first}.")
    if patterns is None and len(cuts) > _MOST_POINTS:
        cuts = [cuts[i] for i in np.linspace(0, len(cuts) - 1, _MOST_POINTS).round().astype(int)]
    return cuts


def _ends_a_stage(call: Call, readers: Mapping[Value, list[Call]]) -> bool:
    """Whether a call's output has been through a kernel, and goes into another or forks."""
    following = readers[call.outputs[0]]
    feeds = len(following) > 1 or any(kernels(reader.op) for reader in following)
    return bool(call.path) and feeds and any(kernels(c.op) for c in ancestors(call.outputs))


def insert(graph: Graph, cuts: Sequence[Cut], make: Callable[[int, bool], Any]) -> None:
    """Puts `make(index of the cut, is_mask)` on each value where it crosses a cut."""
    readers = graph.readers()
    # A value can cross several cuts, and then each reader has its own latest version of it.
    latest: dict[tuple[Call, Value], Value] = {}
    for index, cut in enumerate(cuts):
        for value in (*cut.blended, *cut.masks):
            groups = defaultdict(list)
            for reader in dict.fromkeys(c for c in readers[value] if c not in cut.before):
                groups[latest.get((reader, value), value)].append(reader)
            for version, group in groups.items():
                new = graph.insert(make(index, value in cut.masks), version, group)
                latest.update({(reader, value): new for reader in group})


def own_dropout(head: Call, readers: Mapping[Value, list[Call]]) -> Call | None:
    """The `Dropout` that the model has ahead of this head alone, if any."""
    call = head
    while readers[call.inputs[0]] == [call] and call.inputs[0].call is not None:
        call = call.inputs[0].call
        if type(call.op) is keras.layers.Dropout:
            return call
        if not isinstance(call.op, keras.layers.Flatten | keras.layers.Reshape):
            break
    return None


def heads(graph: Graph) -> list[Call]:
    """For each output, the last call with a kernel."""
    found = []
    for value in graph.exit.inputs:
        call = value.call
        while call is not None and len(call.inputs) == 1 and not kernels(call.op):
            call = call.inputs[0].call
        if (
            call is None
            or len(call.inputs) != 1
            or len(kernels(call.op)) != 1
            or not is_float(call.inputs[0])
            or isinstance(call.op, keras.layers.Embedding)
        ):
            raise ValueError(
                "`dropout` goes ahead of the head, so each output must come from a layer with one "
                "kernel, such as Dense or Conv2D. Add a head, or place `Dropout` yourself. "
                f"Received: an output that comes from {call.name if call else 'an input'}."
            )
        found.append(call)
    return list(dict.fromkeys(found))
