"""Everything that names a backend.

The pure maths imports `ops` from here. It is `keras.ops`, but for a few
primitives that Keras lacks or that cost too much through it: on PyTorch each
`keras.ops` call spends longer converting its arguments than a small tensor
takes to compute, and a gather spends two passes wrapping negative indices.
"""

import contextlib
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
    for _name in ("abs", "relu", "sign", "sqrt"):
        _native[_name] = getattr(torch, _name)
else:
    raise ImportError(
        f"keras_reg needs the tensorflow, jax or torch backend. Received: KERAS_BACKEND={_NAME}."
    )

#: Whether the stock warps that declare `supports_jit = False` compile all the same.
#: For them the flag stands for TensorFlow's projective transform, which has no XLA kernel.
STOCK_WARPS_COMPILE = _NAME == "jax"

#: Whether `keras.ops.abs`, and so Keras's L1, has a gradient of 1 at zero instead of 0.
ABS_RISES_AT_ZERO = _NAME == "jax"

ops: Any = types.ModuleType("ops")
vars(ops).update({k: v for k, v in vars(keras.ops).items() if not k.startswith("_")} | _native)


def compiled(function: Function) -> Function:
    """Runs `function` as one XLA program on JAX and TensorFlow, whether or not its caller is.

    Positional arguments are tensors, or nests of them. Keyword arguments are
    hashable constants, or tensors. Keep it off the path of gradients: inside a step that
    TensorFlow compiles, differentiating through it makes XLA recompile each step.
    """
    if _jit is None:
        return function
    jit = _jit

    @functools.lru_cache(maxsize=256)
    def specialize(**constants: Any) -> Any:
        return jit(functools.partial(function, **constants))

    @functools.wraps(function)
    def run(*tensors: Any, **keywords: Any) -> Any:
        varying = {k: keywords.pop(k) for k, v in list(keywords.items()) if ops.is_tensor(v)}
        return specialize(**keywords)(*tensors, **varying)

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


def kth_largest(rows: Tensor, k: int) -> Tensor:
    """The k-th largest value in each row of a matrix, as a column. None may be negative."""
    if _NAME == "torch":
        return rows.topk(k, sorted=False).values.amin(1, keepdim=True)
    # XLA's top-k sorts. Such floats are ordered as their bits are, which 31 counts can find.
    size = 64 if rows.dtype == "float64" else 32
    bits = ops.view(rows, f"int{size}")

    def refine(level: Tensor, bit: Tensor) -> tuple[Tensor, Tensor]:
        count = ops.sum(ops.cast(bits >= level + bit, "int32"), 1, keepdims=True)
        return ops.where(count >= k, level + bit, level), bit // 2

    start = (bits[:, :1] * 0, ops.convert_to_tensor(1 << (size - 2), bits.dtype))
    return ops.view(ops.while_loop(lambda level, bit: bit > 0, refine, start)[0], f"float{size}")


def dense(gradient: Tensor) -> Tensor:
    """A gradient as a tensor; on TensorFlow, that of an embedding can come as slices."""
    return tf.convert_to_tensor(gradient) if _NAME == "tensorflow" else gradient


def shrink(variables: Sequence[keras.Variable], share: Tensor) -> None:
    """Takes a share off each variable, in place where the backend can."""
    if _NAME == "torch":
        with torch.no_grad():
            torch._foreach_mul_([variable.value for variable in variables], 1 - share)
    else:
        for variable in variables:
            variable.assign(variable - variable * ops.cast(share, variable.dtype))


def replicas() -> int:
    """The number by which each replica divides its loss, so that their gradients add up."""
    return int(tf.distribute.get_strategy().num_replicas_in_sync) if _NAME == "tensorflow" else 1


def outside_traces() -> Any:
    """A context in which operations give values, even while a function is being traced."""
    if _NAME == "torch":
        return contextlib.nullcontext()
    return jax.ensure_compile_time_eval() if _NAME == "jax" else tf.init_scope()


def pullbacks(
    function: Callable[[list[Tensor]], list[Tensor]],
    xs: list[Tensor],
    directions: Callable[[list[Tensor]], list[list[Tensor]]],
) -> list[list[Tensor]]:
    """vᵀJ for each v in `directions(function(xs))`, where J is the Jacobian at `xs`.

    The results can be differentiated in turn.
    """
    if _NAME == "jax":
        ys, pull = jax.vjp(function, xs)
        return [pull(v)[0] for v in directions(ys)]
    if _NAME == "tensorflow":
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(xs)
            ys = function(xs)
        return [list(map(dense, tape.gradient(ys, xs, v, "zero"))) for v in directions(ys)]

    # Neither `torch.compile` nor the fused attention kernels have a second derivative.
    @torch.compiler.disable
    @torch.enable_grad()
    def run(xs: list[Tensor]) -> list[list[Tensor]]:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            ys = function(xs)
        pull = functools.partial(torch.autograd.grad, create_graph=True, materialize_grads=True)
        return [list(pull(ys, xs, v)) for v in directions(ys)]

    return list(run([x.detach().requires_grad_() for x in xs]))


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
                variables = _state_variables(model)
                for variable, value in zip(variables, keras.tree.flatten(args[0]), strict=True):
                    if not value.is_deleted():
                        variable.assign(value)
            raise

    return run


def optimizer_value(model: keras.Model, variable: keras.Variable, *args: Any) -> Tensor:
    """What an optimizer's variable holds as `Model.train_step` begins with `args`."""
    if _NAME == "jax":
        return args[0][2][[id(v) for v in model.optimizer.variables].index(id(variable))]
    return variable.value + 0  # A copy, since the step changes the variable in place.


def run_step(
    model: keras.Model,
    step: Callable[..., Any],
    before: Callable[[Any], Any],
    after: Callable[[], None] | None,
    *args: Any,
) -> Any:
    """Runs Keras's `step` on `before(data)`, then `after()`, keeping what they assign to variables.

    `args` are those of `Model.train_step`. On JAX they include the variables' values.
    """
    if _NAME != "jax":
        logs = step(before(*args))
        if after is not None:
            after()
        return logs

    def run(state: Any, function: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
        variables = _state_variables(model)
        mapping = list(zip(variables, keras.tree.flatten(state), strict=True))
        with keras.StatelessScope(mapping) as scope:
            result = function(*args)
        values = map(scope.get_current_value, variables)
        return tuple([next(values) for _ in part] for part in state), result

    logs, state = step(*run(args[0], before, args[1]))
    return logs, state if after is None else run(state, after)[0]


def _state_variables(model: keras.Model) -> list[keras.Variable]:
    """The variables whose values JAX passes to a training step."""
    return [
        *model.trainable_variables,
        *model.non_trainable_variables,
        *model.optimizer.variables,
        *model.metrics_variables,
    ]
