"""The `stochastic_depth` argument: which blocks are dropped, at which rates, and how."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_reg import checks, inspection, schedules, selection
from keras_reg.backend import Tensor, ops
from keras_reg.layers.base import RandomLayer
from keras_reg.layers.depth import DropPath, StochasticBlock
from keras_reg.maths.depth import linear_drop_rates
from keras_reg.maths.tensors import same_shape
from keras_reg.surgery import residuals
from keras_reg.surgery.graph import Call, Graph, as_function, kernels

_ARGUMENT = "stochastic_depth"
_ADVICE = (
    "If a layer adds its input inside its own code, name it or its class, as in "
    f"`{_ARGUMENT}={{EncoderBlock: 0.1}}`; a sum can be named likewise. A network without "
    "shortcuts has nothing to drop, so use `dropout=` there."
)


@dataclasses.dataclass
class Block:
    """A block that is dropped: a sum in the graph by its name, or a whole layer by its address."""

    name: str
    rate: Any
    address: Sequence[int] | None = None
    note: str = ""


class Blocks(Sequence[Block]):
    """The blocks of a regularized model. Print it for a table."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = list(blocks)

    def __getitem__(self, index: Any) -> Any:
        return self._blocks[index]

    def __len__(self) -> int:
        return len(self._blocks)

    def _rates(self) -> list[float]:
        return [
            b.rate if isinstance(b.rate, float) else schedules.value_at(b.rate, 0) for b in self
        ]

    @property
    def expected_depth(self) -> float:
        """How many of the blocks a sample goes through, on average; under a schedule, at step 0."""
        return sum(1 - rate for rate in self._rates())

    def __repr__(self) -> str:
        width = max((len(block.name) for block in self), default=5)
        rows = [
            f"{block.name:{width}}  {rate:.4f}  {block.note}".rstrip()
            for block, rate in zip(self, self._rates(), strict=True)
        ]
        when = "" if all(isinstance(block.rate, float) for block in self) else ", at step 0"
        total = f"Expected depth: {self.expected_depth:.2f} of {len(self)} blocks{when}"
        return "\n".join([f"{'Block':{width}}  Rate", *rows, total])


def choose(model: keras.Model, graph: Graph | None, argument: Any) -> Blocks:
    """Checks the argument, and lists the blocks that it stands for."""
    if not model.built:
        raise ValueError(
            f"`{_ARGUMENT}` needs a built model. Give {model.name} a `keras.Input`, or call it on "
            "a batch."
        )
    if isinstance(argument, Mapping) and not argument:
        raise checks.invalid(_ARGUMENT, "a rate, or a dict that names some blocks", argument)
    found = [] if graph is None else residuals.find(graph)
    chosen: dict[Any, Block] = {}
    for selector, rate in (
        argument.items() if isinstance(argument, Mapping) else [(model, argument)]
    ):
        final = schedules.check(_ARGUMENT, rate, "[0, 1)")
        blocks = {
            (block.name, block.address): block
            for part in selection.parts(_ARGUMENT, selector)
            for block in _named(part, model, graph, found)
        }
        order = (
            {} if graph is None else {c.name: i for i, c in reversed(list(enumerate(graph.calls)))}
        )
        places = {place.path: i for i, place in enumerate(inspection.places(model))}
        ordered = sorted(blocks, key=lambda key: (_position(key[0], order), places.get(key[0], 0)))
        for key, share in zip(ordered, linear_drop_rates(len(ordered), 0.5), strict=True):
            chosen[key] = dataclasses.replace(blocks[key], rate=schedules.scale(final, 2 * share))
    return Blocks(list(chosen.values()))


def _position(path: str, order: Mapping[str, int]) -> int:
    """When a layer runs, or else the nearest layer around it that the graph shows."""
    while path and path not in order:
        path = path.rpartition("/")[0]
    return order.get(path, 0)


def _named(
    part: Any, model: keras.Model, graph: Graph | None, found: Sequence[residuals.Residual]
) -> Iterator[Block]:
    """The blocks that one part of a selector names."""
    by_join = {residual.join: residual for residual in found}
    places = selection.layers(part, model)
    sums = [] if graph is None else [call for call in graph.named(part) if residuals.is_sum(call)]
    if not (places or sums):
        paths = [residual.join.name for residual in found]
        paths = paths or [place.path for place in inspection.places(model)][1:]
        raise selection.no_match(_ARGUMENT, part, "layer or sum", paths)
    summed = {id(call.op) for call in sums}
    joins = [by_join.get(call) or residuals.assume(call) for call in sums]
    for place in (place for place in places if id(place.layer) not in summed):
        prefix = f"{place.path}/".lstrip("/")
        calls = [] if graph is None else [c for c in graph.calls if c.path.startswith(prefix)]
        if place.layer is not model and not calls:
            _check_whole(place, graph)
            yield Block(place.path, None, place.address, "whole layer")
        elif inside := [by_join[call] for call in calls if call in by_join]:
            joins += inside
        else:
            hidden = "" if graph else ", whose own code hides its graph"
            if any(isinstance(x, StochasticBlock) for x in inspection.walk(place.layer)):
                hidden = ", other than StochasticBlocks, which have their own rates"
            raise ValueError(
                f"`{_ARGUMENT}` found no residual block in {place.layer.name}{hidden}. {_ADVICE}"
            )
    for residual in joins:
        notes = ["projection shortcut"] * residual.projected
        notes += ["replaces the model's own drop"] * (_own_drop(residual) is not None)
        yield Block(residual.join.name, None, None, ", ".join(notes))


def _check_whole(place: inspection.Place, graph: Graph | None) -> None:
    if isinstance(place.layer, keras.layers.Add):
        raise ValueError(
            f"`{_ARGUMENT}` names {place.path}, a sum inside a layer's own code, where its "
            "shortcut cannot be told from its branch. Name the layer around it."
        )
    if inspection.has_graph(place.layer) and residuals.find(Graph(place.layer)):
        raise ValueError(
            f"`{_ARGUMENT}` names {place.path}, whose blocks cannot be reached, since another "
            "layer's code calls it. Build its blocks with `StochasticBlock`."
        )
    for call in [] if graph is None else graph.named(place.layer):
        _check_change(place.path, call.inputs[0], call.outputs)


def _check_change(name: str, x: Any, outputs: Sequence[Any]) -> None:
    shapes = [getattr(y, "shape", None) for y in outputs]
    if len(shapes) != 1 or shapes[0] is None or not same_shape(tuple(x.shape), tuple(shapes[0])):
        raise ValueError(
            f"`{_ARGUMENT}` names {name}, which can be dropped only if it returns one tensor in "
            f"the shape of its first input, {tuple(x.shape)}. Received: output shapes {shapes}."
        )


def _own_drop(residual: residuals.Residual) -> Call | None:
    """The layer with which the model drops this branch already, as EfficientNet does."""
    _, (term, *others) = residuals.split(residual.join, residual.position)
    call = None if others else term.call
    while call in residual.region and len(call.inputs) == 1 and not kernels(call.op):
        if isinstance(call.op, keras.layers.Dropout):
            if tuple(call.op.noise_shape or ()) == (None, *[1] * (len(term.shape) - 1)):
                return call
        elif type(call.op).__name__ in ("DropPath", "StochasticDepth"):
            return call
        call = call.inputs[0].call
    return None


class _Run(keras.Layer):
    """A branch that is given its function with each call."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.built = self.supports_masking = True

    def call(self, *tensors: Tensor, function: Callable[..., Tensor]) -> Tensor:
        return function(*tensors)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None


def _drop(
    block: StochasticBlock,
    function: Callable[..., Tensor],
    x: Tensor,
    *others: Tensor,
    shared: Collection[int] = (),
) -> Tensor:
    """`x + function(x, *others)`, through the block. `shared` others have no batch axis."""
    batch = x.shape[0]
    follow = [
        i
        for i, v in enumerate(others)
        if v is not None and i not in shared and len(v.shape) and v.shape[0] in (None, batch)
    ]

    def branch(x: Tensor, *subsets: Tensor) -> Tensor:
        taken = dict(zip(follow, subsets, strict=True))
        return function(x, *(taken.get(*item) for item in enumerate(others)))

    # Not `__call__`, which would put the layers of a frozen backbone in training mode.
    return block.call(x, [others[i] for i in follow], None, {"function": branch}, True, mask=True)


def rewrite(
    graph: Graph, blocks: Blocks, found: Mapping[Call, residuals.Residual]
) -> list[RandomLayer]:
    """Makes each sum in `blocks` drop its branch, and returns the layers that draw for them."""
    rates = {block.name: block.rate for block in blocks if block.address is None}
    readers, position = graph.readers(), {call: i for i, call in enumerate(graph.calls)}
    made: list[RandomLayer] = []
    plans = []
    for join, residual in found.items():
        # Only calls that nothing else reads can skip the dropped samples.
        inside = {join}
        for call in sorted(residual.region, key=position.__getitem__, reverse=True):
            if all(inside.issuperset(readers[v]) for v in call.outputs):
                inside.add(call)
        plans.append((residual, inside - {join}))
    removed: set[Call] = set()
    for residual, inside in plans:
        join, rate, own = residual.join, rates[residual.join.name], _own_drop(residual)
        shortcut, terms = residuals.split(join, residual.position)
        if own is not None and own in inside:
            own.become(lambda x: x, own.inputs)
        calls = sorted(inside - removed, key=position.__getitem__)
        removed |= inside
        given = [
            v for v in [*(v for call in calls for v in call.inputs), *terms] if v.call not in inside
        ]
        inputs = list(dict.fromkeys([shortcut, *given]))
        branch = _sum_of(as_function(calls, inputs, terms), [v.shape for v in terms], join)
        if shortcut.shape[0] is None:
            dtype = join.outputs[0].dtype
            made.append(StochasticBlock(_Run(autocast=False), rate, dtype=dtype))
            shared = {i for i, v in enumerate(inputs[1:]) if v.shape[:1] != (None,)}
            join.become(functools.partial(_drop, made[-1], branch, shared=shared), inputs)
        else:
            made.append(DropPath(rate, dtype=join.outputs[0].dtype))
            join.become(functools.partial(_mask, made[-1], join.op, branch), inputs)
    graph.calls = [call for call in graph.calls if call not in removed]
    return made


def _sum_of(
    terms: Callable[..., list[Tensor]], shapes: list[Any], join: Call
) -> Callable[..., Tensor]:
    is_layer = isinstance(join.op, keras.Layer)
    add = keras.layers.Add(dtype=join.outputs[0].dtype)
    add.build(shapes)

    def branch(*tensors: Tensor) -> Tensor:
        each = terms(*tensors)
        total = each[0] if len(each) == 1 else add(each)
        # `+` loses a Keras mask where `Add` keeps it, and training must see what inference sees.
        return total if is_layer else total * 1

    return branch


def _mask(drop: DropPath, add: Any, branch: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """For a model with a fixed batch size, whose layers may not take a subset."""
    terms = [tensors[0], drop(branch(*tensors), training=True)]
    return add(terms) if isinstance(add, keras.Layer) else add(*terms)


class WholeLayer:
    """Stands in for a layer's `call` in training: input + b · (output − input) / (1 − rate)."""

    def __init__(self, layer: keras.Layer, block: Block) -> None:
        self.layer, self.name, self.call, self.ran = layer, block.name, layer.call, False
        # Under the layer's policy, its variables are cast as in its own call.
        policy = layer.dtype_policy.name
        branch = _Run(dtype=policy, autocast=layer.autocast)
        self.block = StochasticBlock(branch, block.rate, dtype=policy)
        self._subtract = keras.layers.Subtract(dtype=policy)
        self._subtract.build([(None, 1)] * 2)  # Any two shapes of one rank.

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        self.ran = True
        leaves = keras.tree.flatten((args, list(kwargs.values())))
        where = [i for i, leaf in enumerate(leaves) if ops.is_tensor(leaf)]

        def change(*tensors: Tensor) -> Tensor:
            taken = dict(zip(where, tensors, strict=True))
            given, values = keras.tree.pack_sequence_as(
                (args, list(kwargs.values())), [taken.get(*item) for item in enumerate(leaves)]
            )
            y = self.call(*given, **dict(zip(kwargs, values, strict=True)))
            _check_change(self.name, tensors[0], keras.tree.flatten(y))
            return self._subtract([y, tensors[0]])

        return _drop(self.block, change, *(leaves[i] for i in where))
