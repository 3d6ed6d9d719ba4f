"""Everything that names a backend.

The pure maths imports `ops` from here. It is `keras.ops`, but for a few
primitives that Keras lacks or that cost too much through it: on PyTorch each
`keras.ops` call spends longer converting its arguments than a small tensor
takes to compute, and a gather spends two passes wrapping negative indices.
"""

import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import keras

Tensor: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

_NAME = keras.backend.backend()
_BLOCK_VALUES = 2**18
_jit: Callable[..., Any] | None
_native: dict[str, Callable[..., Tensor]]

# Each backend provides, for indices known to be in range:
#   take_rows(x, rows)          x[rows]
#   take_subset(x, rows)        the same, for distinct rows
#   add_rows(x, rows, updates)  x with updates added at distinct rows
if _NAME == "jax":
    import jax

    def _take(x: Tensor, rows: Tensor) -> Tensor:
        return jax.numpy.take(x, rows, axis=0, mode="clip")

    def _spread(x: Tensor, rows: Tensor, size: int) -> Tensor:
        source = jax.numpy.full(size, -1).at[rows].set(jax.numpy.arange(len(rows)))
        return jax.numpy.where(source.reshape(-1, *[1] * (x.ndim - 1)) < 0, 0, _take(x, source))

    def _linear(forward: Any, transpose: Any, x: Tensor, rows: Tensor) -> Tensor:
        function = jax.custom_vjp(forward)
        function.defvjp(lambda x, r: (function(x, r), r), lambda r, g: (transpose(g, r), None))
        return function(x, rows)

    _jit = jax.jit
    _native = {
        "take_rows": _take,
        # Both directions are gathers, which XLA fuses; a scatter needs a buffer of its own.
        "take_subset": lambda x, rows: _linear(
            _take, functools.partial(_spread, size=len(x)), x, rows
        ),
        "add_rows": lambda x, rows, updates: (
            x + _linear(functools.partial(_spread, size=len(x)), _take, updates, rows)
        ),
    }
elif _NAME == "tensorflow":
    import tensorflow as tf

    _jit = functools.partial(tf.function, jit_compile=True, autograph=False)
    _native = {
        "take_rows": tf.gather,
        "take_subset": tf.gather,
        "add_rows": lambda x, rows, updates: tf.tensor_scatter_nd_add(x, rows[:, None], updates),
    }
elif _NAME == "torch":
    import torch

    _jit = None
    _native = {
        "take_rows": lambda x, rows: x.index_select(0, rows),
        "take_subset": lambda x, rows: x.index_select(0, rows),
        "add_rows": lambda x, rows, updates: x.index_add(0, rows, updates),
        "segment_sum": lambda x, ids, size: x.new_zeros(size).index_add_(0, ids, x),
        "cast": lambda x, dtype: x.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype),
        "clip": torch.clamp,
        "argsort": lambda x, axis=-1: x.argsort(axis).int(),
        "stop_gradient": torch.Tensor.detach,
        "max": torch.amax,
        "min": torch.amin,
        "pad": lambda x, widths: torch.nn.functional.pad(x, sum(widths[::-1], ())),
        "right_shift": operator.rshift,
        "unstack": lambda x, count, axis: x.unbind(axis),
    }
    for _name in ("concatenate", "cumsum", "mean", "ones_like", "reshape", "stack", "sum", "where"):
        _native[_name] = getattr(torch, _name)
    for _name in ("cos", "erfinv", "exp", "floor", "log", "round", "sigmoid", "sin", "trunc"):
        _native[_name] = getattr(torch, _name)
else:
    raise ImportError(
        f"keras_reg needs the tensorflow, jax or torch backend. Received: KERAS_BACKEND={_NAME}."
    )

#: Whether the stock warps that declare `supports_jit = False` compile all the same.
#: For them the flag stands for TensorFlow's projective transform, which has no XLA kernel.
STOCK_WARPS_COMPILE = _NAME == "jax"

ops: Any = types.ModuleType("ops")
vars(ops).update({k: v for k, v in vars(keras.ops).items() if not k.startswith("_")} | _native)


def compiled(function: Function) -> Function:
    """Runs `function` as one XLA program on JAX and TensorFlow, whether or not its caller is.

    Positional arguments are tensors, or nests of them. Keyword arguments are
    hashable constants. Keep it off the path of gradients: inside a step that
    TensorFlow compiles, differentiating through it makes XLA recompile each step.
    """
    if _jit is None:
        return function
    jit = _jit

    @functools.lru_cache(maxsize=256)
    def specialize(**constants: Any) -> Any:
        return jit(functools.partial(function, **constants))

    @functools.wraps(function)
    def run(*tensors: Any, **constants: Any) -> Any:
        return specialize(**constants)(*tensors)

    return cast(Function, run)


def calls_dominate(x: Tensor) -> bool:
    """Whether an operation on `x` spends more time being called than computing."""
    if _NAME != "torch" or torch.compiler.is_compiling():
        return False
    return bool(not x.is_cpu or x.numel() <= 4 * _BLOCK_VALUES)


def with_operators(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function(*tensors)`, for a function of integer tensors that uses operators alone.

    On small tensors in main memory, a call costs less in NumPy than in eager PyTorch.
    """
    if calls_dominate(tensors[0]) and tensors[0].is_cpu and tensors[0].numel() <= 2**14:
        return torch.from_numpy(function(*(tensor.numpy() for tensor in tensors)))
    return function(*tensors)


def in_blocks(function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    """`function(x, *others)`, for a function that works row by row and returns the like of `x`.

    PyTorch fuses nothing in eager mode, so on the CPU a large batch goes through
    in blocks whose intermediate results stay in the cache.
    """
    if _NAME != "torch" or not x.is_cpu or x.requires_grad or torch.compiler.is_compiling():
        return function(x, *others)
    rows = max(1, _BLOCK_VALUES * len(x) // max(1, x.numel()))
    if rows >= len(x):
        return function(x, *others)
    out = torch.empty_like(x)
    for start in range(0, len(x), rows):
        block = slice(start, start + rows)
        out[block] = function(x[block], *(other[block] for other in others))
    return out


def recoverable(model: keras.Model, train_function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a model's `train_function` so that the model outlives an error in its first step.

    On JAX, `fit` empties every variable before the step and refills them from its
    result. On TensorFlow, a function whose first trace failed cannot make variables.
    """

    def run(*args: Any) -> Any:
        try:
            return train_function(*args)
        except (ValueError, TypeError, KeyboardInterrupt):
            model.train_function = None
            if _NAME == "jax":
                variables = [
                    *model.trainable_variables,
                    *model.non_trainable_variables,
                    *model.optimizer.variables,
                    *model.metrics_variables,
                ]
                for variable, value in zip(variables, keras.tree.flatten(args[0]), strict=True):
                    if not value.is_deleted():
                        variable.assign(value)
            raise

    return run


def train_step(
    step: Callable[..., Any],
    prepare: Callable[[Any], Any],
    state_variables: Callable[[], Sequence[keras.Variable]],
    *args: Any,
) -> Any:
    """Runs Keras's `step` on `prepare(data)`, keeping what `prepare` assigns to variables.

    `args` are those of `Model.train_step`. On JAX they include the values of
    the model's non-trainable variables, which `state_variables` lists.
    """
    if _NAME != "jax":
        return step(prepare(*args))
    (trainable, values, *rest), data = args
    variables = state_variables()
    with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
        data = prepare(data)
    return step((trainable, [scope.get_current_value(v) for v in variables], *rest), data)
