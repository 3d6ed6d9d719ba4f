"""The forward pass of a regularized model: the user's layers, with our additions between them."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_reg import inspection, schedules
from keras_reg.layers.manifold import ManifoldMixUp, MixPoint
from keras_reg.layers.noise import DropBlock
from keras_reg.surgery import cuts, depth, residuals
from keras_reg.surgery.graph import Graph
from keras_reg.training.penalties import Penalties


class Overrides:
    """A context in which some layers have other attributes.

    This reaches a layer wherever it is called, in the code of a subclass too.
    Replicas can be inside at once, so the last to leave restores them.
    """

    def __init__(self) -> None:
        self._users = 0
        self._saved: list[tuple[keras.Layer, str, Any]] = []

    def enter(self, changes: Sequence[tuple[keras.Layer, str, Any]]) -> None:
        self._users += 1
        if self._users == 1:
            self._saved = [(layer, name, getattr(layer, name)) for layer, name, _ in changes]
            for layer, name, value in changes:
                object.__setattr__(layer, name, value)

    def leave(self) -> None:
        self._users -= 1
        if self._users == 0:
            for layer, name, value in self._saved:
                object.__setattr__(layer, name, value)


class Network:
    """Holds no weights. Inference goes through the user's own graph."""

    def __init__(self, penalties: Penalties, stochastic_depth: Any, dropout: Any, mix: Any) -> None:
        self.penalties, self.model = penalties, penalties.model
        self.dropout = None if dropout is None else schedules.check("dropout", dropout, "[0, 1)")
        manifold = isinstance(mix, ManifoldMixUp)
        #: The layers that were added for training, whose random state the wrapper keeps.
        self.random_layers: list[keras.Layer] = []
        self.blocks, self.mixing_points = depth.Blocks([]), list[str]()
        self._graph, self._overrides = None, Overrides()
        if stochastic_depth is not None or dropout is not None or manifold:
            self._graph = self._trace(
                "`dropout`" if dropout is not None else "ManifoldMixUp" if manifold else None
            )
        if isinstance(stochastic_depth, depth.Blocks):
            self.blocks = stochastic_depth
        elif stochastic_depth is not None:
            self.blocks = depth.choose(self.model, self._graph, stochastic_depth)
        joins = {block.name for block in self.blocks if block.address is None}
        self._whole = [
            depth.WholeLayer(inspection.at_address(self.model, block.address), block)
            for block in self.blocks
            if block.address is not None and block.rate != 0
        ]
        self.random_layers += [whole.block for whole in self._whole]
        if self._graph is not None and (joins or dropout is not None or manifold):
            self._edit(self._graph, joins, mix if manifold else None)
        else:
            self._graph = None

    def _trace(self, needed_by: str | None) -> Graph | None:
        if inspection.has_graph(self.model):
            return Graph(self.penalties.network)
        if needed_by is None:
            return None
        raise ValueError(
            f"{needed_by} needs the model's graph, so `model` must be Functional, or Sequential "
            f"with a `keras.Input`. Received: model={self.model!r}."
        )

    def _edit(self, graph: Graph, joins: set[str], mix: ManifoldMixUp | None) -> None:
        # All is found before anything is inserted, which would hide the structure.
        found = {r.join: r for r in residuals.find(graph)} if joins else {}
        found = {c: found.get(c) or residuals.assume(c) for c in graph.calls if c.name in joins}
        points = [] if mix is None else cuts.mixing_cuts(graph, mix.patterns)
        heads = [] if self.dropout is None else cuts.heads(graph)
        self.mixing_points = [point.name for point in points]
        readers = graph.readers()
        ahead = [(head, cuts.own_dropout(head, readers)) for head in heads]
        cuts.insert(graph, points, MixPoint)
        for head, own in ahead:
            # Keras's Dropout takes no schedule, and draws differently on each backend.
            layer = DropBlock(self.dropout, 1, dtype=head.inputs[0].dtype)
            if self.dropout != 0:
                self.random_layers.append(layer)
            if own is None:
                graph.insert(layer, head.inputs[0], [head])
            else:
                own.become(layer, own.inputs)
        self.random_layers += depth.rewrite(graph, self.blocks, found)
        for layer in self.random_layers:
            layer.built = True  # Building within a step would break the graph of `torch.compile`.

    def __call__(self, inputs: Any, training: bool) -> Any:
        changes = [(layer, "activity_regularizer", w) for layer, w in self.penalties.watchers()]
        whole = self._whole if training else []
        changes += [(each.layer, "call", each) for each in whole]
        if not changes:
            return self._run(inputs, training)
        self._overrides.enter(changes)
        try:
            outputs = self._run(inputs, training)
        finally:
            self._overrides.leave()
        if idle := [each.name for each in whole if not each.ran]:
            raise ValueError(
                f"`stochastic_depth` names {', '.join(idle)}, which the model never calls."
            )
        return outputs

    def _run(self, inputs: Any, training: bool) -> Any:
        if training and self._graph is not None:
            return self._graph(inputs)
        # An explicit False, since image layers inside the model augment by default.
        return self.penalties.network(inputs, training=training)
