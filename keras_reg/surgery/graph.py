"""A model as a flat list of calls, with its nested models spliced in."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from keras_reg import inspection, selection
from keras_reg.backend import Tensor
from keras_reg.maths.tensors import is_float
from keras_reg.surgery import replay


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor of the graph."""

    shape: tuple[int | None, ...]
    dtype: str
    #: `None` for an input of the model.
    call: "Call | None" = None
    #: Names an input of the model.
    name: str = ""


class Call:
    """One call of a layer, operation or function. `Value`s stand for its tensors."""

    def __init__(self, op: Any, path: str, args: Sequence[Any], kwargs: Any = None) -> None:
        self.path = path
        #: The path, numbered if its model calls the same layer several times.
        self.name = path
        self.outputs: list[Value] = []
        self.become(op, args, kwargs)

    def become(self, op: Any, args: Sequence[Any], kwargs: Any = None) -> None:
        """Changes what computes the outputs."""
        self.op, self.arguments = op, (tuple(args), dict(kwargs or {}))
        self.inputs = [v for v in keras.tree.flatten(self.arguments) if isinstance(v, Value)]

    def gives(self, like: Any, dtype: str | None = None) -> Value:
        """Adds an output with the shape of `like`."""
        self.outputs.append(Value(tuple(like.shape), dtype or like.dtype, self))
        return self.outputs[-1]

    def replace(self, old: Value, new: Value) -> None:
        """Reads `new` in place of `old`."""
        self.become(
            self.op, *keras.tree.map_structure(lambda v: new if v is old else v, self.arguments)
        )

    def run(self, tensors: dict[Value, Tensor], training: bool = True) -> None:
        """Computes the outputs and adds them to `tensors`."""
        args, kwargs = self.arguments
        if len(args) == 1 and isinstance(args[0], Value) and len(self.inputs) == 1:
            args = (tensors[args[0]],)
        else:
            args, kwargs = keras.tree.map_structure(
                lambda v: tensors[v] if isinstance(v, Value) else v, self.arguments
            )
        if isinstance(self.op, keras.Layer):
            kwargs = {"training": training, **kwargs}
        outputs = keras.tree.flatten(self.op(*args, **kwargs))
        tensors.update(zip(self.outputs, outputs, strict=True))


class Graph:
    """The calls of a Sequential or Functional model, each after those that it reads."""

    def __init__(self, model: keras.Model) -> None:
        inputs, outputs = replay.ends(model)
        # Checks and converts the data as the model does, and lists it.
        self._entry = keras.Model(inputs, keras.tree.flatten(inputs))
        self._structure = outputs
        self.inputs = [Value(tuple(x.shape), x.dtype, name=x.name) for x in model.inputs]
        self.calls: list[Call] = []
        #: Reads the model's outputs, and is not among `calls`.
        self.exit = Call(None, "", self._trace(model, self.inputs, "", {}))

    def _trace(
        self, model: keras.Model, inputs: list[Value], prefix: str, context: dict[str, Any]
    ) -> list[Value]:
        values = {id(x): value for x, value in zip(model.inputs, inputs, strict=True)}
        alive, own = [], []  # An `id` stands for a tensor only while that exists.

        def record(op: Any, *args: Any, **kwargs: Any) -> Any:
            results = op(*args, **kwargs)
            alive.append(results)
            args, kwargs = keras.tree.map_structure(lambda x: values.get(id(x), x), (args, kwargs))
            if kwargs.get("training") is None:
                kwargs.pop("training", None)
            if isinstance(op, keras.Layer):
                kwargs = {**context, **kwargs}
            call = Call(op, prefix + op.name, args, kwargs)
            if _can_splice(call):
                given = [self._convert(v, x) for v, x in zip(call.inputs, op.inputs, strict=False)]
                inner = {k: v for k, v in kwargs.items() if k != "mask"}
                outputs = self._trace(op, given, f"{call.path}/", inner)
            else:
                outputs = [
                    call.gives(_NONE if x is None else x) for x in keras.tree.flatten(results)
                ]
                self.calls.append(call)
                own.append(call)
            pairs = zip(keras.tree.flatten(results), outputs, strict=True)
            values.update({id(x): value for x, value in pairs if x is not None})
            return results

        clone = replay.replay(model, record, replay.ends(model)[0])
        totals, seen = Counter(call.path for call in own), Counter[str]()
        for call in (call for call in own if totals[call.path] > 1):
            seen[call.path] += 1
            call.name = f"{call.path}#{seen[call.path]}"
        return [values[id(x)] for x in clone.outputs]

    def _convert(self, value: Value, declared: keras.KerasTensor) -> Value:
        """Casts as a nested model does with what it is given."""
        if value.dtype == declared.dtype:
            return value
        if is_float(value) and is_float(declared):
            # Unlike an operation, a layer keeps the mask.
            call = Call(keras.layers.Identity(dtype=declared.dtype), "", [value])
        else:
            call = Call(keras.ops.cast, "", [value, declared.dtype])
        self.calls.append(call)
        return call.gives(value, declared.dtype)

    def readers(self) -> dict[Value, list[Call]]:
        """The calls that read each value."""
        found = defaultdict(list)
        for call in (*self.calls, self.exit):
            for value in call.inputs:
                found[value].append(call)
        return found

    def named(self, part: Any) -> list[Call]:
        """The calls that one part of a selector names."""
        return [
            call
            for call in self.calls
            if call.path and any(selection.names(part, call.op, n) for n in {call.path, call.name})
        ]

    def insert(self, op: Any, value: Value, readers: Iterable[Call]) -> Value:
        """Makes `readers` read `op(value)` in place of `value`, and returns that."""
        call = Call(op, "", [value])
        new = call.gives(value)
        self.calls.insert(0 if value.call is None else self.calls.index(value.call) + 1, call)
        for reader in readers:
            reader.replace(value, new)
        return new

    def __call__(self, inputs: Any) -> Any:
        """The model's outputs in training."""
        tensors = keras.tree.flatten(self._entry(inputs))
        outputs = as_function(self.calls, self.inputs, self.exit.inputs)(*tensors)
        packed = keras.tree.pack_sequence_as(self._structure, outputs)
        return packed[0] if isinstance(packed, list | tuple) and len(packed) == 1 else packed


_NONE = Value((), "bool")


def _can_splice(call: Call) -> bool:
    model, (args, kwargs) = call.op, call.arguments
    if not (inspection.has_graph(model) and len(args) == 1):
        return False
    if replay.KEEPS_ARGUMENTS and any(
        m is not None for m in keras.tree.flatten(kwargs.get("mask"))
    ):
        return False
    given = keras.tree.flatten_with_path(args[0])
    declared = keras.tree.flatten_with_path(replay.ends(model)[0])
    return (
        model.activity_regularizer is None
        and len(given) == len(declared)
        and all(
            isinstance(v, Value) and len(v.shape) == len(x.shape) and (a == b or len(given) == 1)
            for (a, v), (b, x) in zip(given, declared, strict=True)
        )
    )


def as_function(
    calls: Sequence[Call], inputs: Sequence[Value], outputs: Sequence[Value]
) -> Callable[..., list[Tensor]]:
    """The function that runs `calls`."""

    def run(*given: Tensor) -> list[Tensor]:
        tensors = dict(zip(inputs, given, strict=True))
        for call in calls:
            call.run(tensors)
        return [tensors[value] for value in outputs]

    return run


def ancestors(values: Iterable[Value], within: Callable[[Value], bool] | None = None) -> set[Call]:
    """The calls that lead to `values`, through values that are `within`."""
    found: set[Call] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.call is not None and value.call not in found and (not within or within(value)):
            found.add(value.call)
            pending += value.call.inputs
    return found


def kernels(op: Any) -> list[keras.Variable]:
    """The weights of a layer other than biases and those of normalization."""
    if isinstance(op, keras.layers.Normalization | keras.layers.PReLU):
        return []
    return [w for w in getattr(op, "weights", ()) if not selection.is_bias_or_norm(w)]
