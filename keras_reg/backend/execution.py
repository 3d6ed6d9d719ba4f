"""How each backend is made to run the maths quickly. Nothing here changes a result."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from keras_reg.backend import devices
from keras_reg.backend.primitives import NAME, Tensor, ops

if NAME == "jax":
    import jax
elif NAME == "tensorflow":
    import tensorflow as tf
else:
    import torch

Function = TypeVar("Function", bound=Callable[..., Any])

BLOCK_VALUES = 2**20
_XLA = {"jit_compile": True, "autograph": False}
_transient = False


def compiled(function: Function) -> Function:
    """Runs `function` as one XLA program on JAX and TensorFlow, whether or not its caller is.

    Positional arguments are tensors, or nests of them. Keyword arguments are
    hashable constants, or tensors.
    """
    if NAME == "torch":
        return function
    jit = jax.jit if NAME == "jax" else functools.partial(tf.function, **_XLA)

    @functools.lru_cache(maxsize=256)
    def specialize(mesh: Any, /, **constants: Any) -> Any:
        # Not a `partial`, whose keywords TensorFlow would inspect again on every call.
        return jit(lambda *tensors, **varying: function(*tensors, **varying, **constants))

    @functools.wraps(function)
    def run(*tensors: Any, **keywords: Any) -> Any:
        if NAME == "tensorflow" and (_transient or _under_xla()):
            # A gradient through a nested program would make XLA recompile each step.
            return tf.autograph.experimental.do_not_convert(function)(*tensors, **keywords)
        varying = {k: keywords.pop(k) for k, v in list(keywords.items()) if ops.is_tensor(v)}
        return specialize(devices.mesh(), **keywords)(*tensors, **varying)

    return cast(Function, run)


def _under_xla(x: Any = None) -> bool:
    if NAME == "tensorflow":
        return bool(tf.__internal__.get_enclosing_xla_context())
    return NAME == "jax" and isinstance(x, jax.core.Tracer)


@contextlib.contextmanager
def transient() -> Iterator[None]:
    """A context for one of many short-lived models, which leaves no compiled code behind.

    TensorFlow never frees an XLA program, so there `compiled` makes none meanwhile.
    """
    global _transient
    before, _transient = _transient, True
    try:
        yield
    finally:
        _transient = before
        # A model and its compiled steps refer to each other, so only a collection frees them.
        gc.collect()
        if NAME == "jax":
            jax.clear_caches()


def torch_compiling() -> bool:
    """Whether `torch.compile` is tracing."""
    return NAME == "torch" and bool(torch.compiler.is_compiling())


def on_gpu() -> bool:
    """Whether the backend computes on a GPU, or any device but the CPU."""
    if NAME == "torch":
        return not ops.empty((), "int32").is_cpu
    if NAME == "jax":
        return bool(jax.default_backend() != "cpu")
    return bool(tf.config.get_visible_devices("GPU"))


def branches_are_free(x: Tensor) -> bool:
    """Whether a loop or switch may depend on values, without a wait or a break in the graph."""
    return shapes_are_free(x) if NAME == "torch" else not on_gpu()


def shapes_are_free(x: Tensor) -> bool:
    """Whether a shape may depend on the values of `x`, at no cost in compiling or waiting."""
    return NAME == "torch" and x.is_cpu and not torch.compiler.is_compiling()


def calls_dominate(x: Tensor) -> bool:
    """Whether an operation on `x` spends more time being called than computing."""
    if NAME != "torch" or torch.compiler.is_compiling():
        return False
    return bool(not x.is_cpu or x.numel() <= BLOCK_VALUES)


def with_operators(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function(*tensors)`, for a function of integer tensors that uses operators alone.

    On small tensors in main memory, a call costs less in NumPy than in eager PyTorch.
    """
    if calls_dominate(tensors[0]) and tensors[0].is_cpu and tensors[0].numel() <= 2**14:
        return torch.from_numpy(function(*(tensor.numpy() for tensor in tensors)))
    return function(*tensors)


def in_blocks(
    function: Callable[..., Tensor], x: Tensor, *others: Tensor, parts: int = 1
) -> Tensor:
    """`function(x, *others)`, for a function that works row by row and returns the like of `x`.

    PyTorch fuses nothing in eager mode, so on the CPU a large batch goes through
    in blocks whose intermediate results stay in the cache. For a function that holds many at
    once, `parts` divides them further.
    """
    if not shapes_are_free(x) or x.requires_grad:
        return function(x, *others)
    rows = max(1, BLOCK_VALUES * len(x) // max(1, parts * x.numel()))
    if rows >= len(x):
        return function(x, *others)
    out = torch.empty_like(x)
    for start in range(0, len(x), rows):
        block = slice(start, start + rows)
        out[block] = function(x[block], *(other[block] for other in others))
    return out


def stored(x: Tensor) -> Tensor:
    """`x`, computed once and kept in memory.

    On the CPU, XLA would compute it again, unvectorized, for each value that a gather reads,
    and it ignores an optimization barrier. It does not look through a scatter.
    """
    if not _under_xla(x) or on_gpu() or x.dtype == "bool":
        return x
    if NAME == "jax":
        return x.at[(jax.numpy.zeros(2, "int32"),) * x.ndim].add(0)
    return tf.tensor_scatter_nd_add(x, [[0] * len(x.shape)] * 2, tf.zeros(2, x.dtype))


def like_rows(values: Tensor, images: Tensor) -> Tensor:
    """`values`, ready to be broadcast to channels-last images.

    Eager PyTorch vectorizes the last axis alone unless whole rows are spelled out.
    """
    if not shapes_are_free(images):
        return values
    return values.expand(*values.shape[:-2], *images.shape[-2:]).contiguous()
