"""Training on several devices: which replica and process this is, and work within a shard.

TensorFlow and PyTorch run the step once for each replica. JAX runs one step on the whole
batch, where shuffling rows would send them between devices, so such work goes shard by shard.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_reg.backend.primitives import NAME, Tensor, ops

if NAME == "jax":
    import jax
    from jax.experimental import multihost_utils
elif NAME == "tensorflow":
    import tensorflow as tf
else:
    import torch.distributed


class _Scope(threading.local):
    #: Within `by_shard`, the index of the shard. Within `unsharded`, that of the process.
    shard: Any = None


_scope = _Scope()


def replicas() -> int:
    """The number by which each replica divides its loss, so that their gradients add up."""
    return int(tf.distribute.get_strategy().num_replicas_in_sync) if NAME == "tensorflow" else 1


def process() -> int:
    """The rank of this process among those that train one model."""
    if NAME == "torch":
        return int(torch.distributed.get_rank()) if torch.distributed.is_initialized() else 0
    return int(jax.process_index()) if NAME == "jax" else 0


def agreed(value: float) -> float:
    """The value that process 0 passes. Every process must call it, and waits for that one."""
    if NAME == "torch" and torch.distributed.is_initialized():
        values = [value]
        torch.distributed.broadcast_object_list(values)
        return values[0]
    if NAME == "jax" and jax.process_count() > 1:
        halves = multihost_utils.broadcast_one_to_all(np.array([value], "float64").view("int32"))
        return float(np.asarray(halves).view("float64")[0])
    return value


def replica() -> Tensor | None:
    """The index of the replica or shard that is computing, or `None` if it is known to be 0."""
    if NAME == "jax":
        return _scope.shard if ops.is_tensor(_scope.shard) else _scope.shard or None
    if NAME == "torch":
        return process() or None
    context = tf.distribute.get_replica_context()
    return context.replica_id_in_sync_group if context and replicas() > 1 else None


def mesh() -> tuple[Any, str] | None:
    """On JAX, the devices and the name of the axis over which a batch is spread here."""
    spread = keras.distribution.distribution() if NAME == "jax" else None
    if spread is None or _scope.shard is not None:
        return None
    return spread.device_mesh.backend_mesh, spread.batch_dim_name


def shards(batch: Any) -> int:
    """Into how many parts `by_shard` cuts a batch of this size. Each has two rows or more."""
    found = mesh()
    count = int(found[0].shape[found[1]]) if found and isinstance(batch, int) else 1
    return count if count > 1 and batch % count == 0 and batch >= 2 * count else 1


@contextlib.contextmanager
def _within(shard: Any) -> Iterator[None]:
    before, _scope.shard = _scope.shard, shard
    try:
        yield
    finally:
        _scope.shard = before


def unsharded() -> contextlib.AbstractContextManager[None]:
    """A context for work on this process's own data, before that is spread over devices."""
    return _within(process())


def by_shard(
    function: Callable[..., Any],
    *args: Any,
    state: Callable[[], Sequence[keras.Variable]] | None = None,
) -> Any:
    """`function(*args)`, run on each shard's rows of the tensors in `args`, on its own device.

    The first tensor holds the whole batch. `state` gives the variables that the function
    assigns, alike in each shard. A tensor that it passes through comes back as it is.
    """
    found = mesh()
    if found is None:
        return function(*args)
    given = keras.tree.flatten(args)
    # A layer's work needs no shards outside a compiled step, and would be compiled for each call.
    if shards(given[0].shape[0]) == 1 or (state and not isinstance(given[0], jax.core.Tracer)):
        return function(*args)
    variables, result, kept = state() if state else [], [], {}

    def local(values: list[Tensor], leaves: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        mapping = list(zip(variables, values, strict=True))
        with keras.StatelessScope(mapping) as scope, _within(jax.lax.axis_index(found[1])):
            result.append(function(*keras.tree.pack_sequence_as(args, leaves)))
        outputs, whole = (
            keras.tree.flatten(result[0]),
            dict(zip(map(id, leaves), given, strict=True)),
        )
        kept.update({i: whole[id(v)] for i, v in enumerate(outputs) if id(v) in whole})
        return list(map(scope.get_current_value, variables)), outputs

    specs = (jax.sharding.PartitionSpec(), jax.sharding.PartitionSpec(found[1]))
    run = jax.shard_map(
        local,
        mesh=found[0],
        in_specs=specs,
        out_specs=specs,
        axis_names={found[1]},
        check_vma=False,
    )
    values, outputs = jax.jit(run)([variable.value for variable in variables], given)
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    return keras.tree.pack_sequence_as(result[0], [kept.get(i, v) for i, v in enumerate(outputs)])
