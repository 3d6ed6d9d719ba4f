"""Operations on tensors, the same on each backend.

The pure maths imports `ops` from here. It is `keras.ops`, but for a few
primitives that Keras lacks or that cost too much through it: on PyTorch each
`keras.ops` call spends longer converting its arguments than a small tensor
takes to compute, and a gather spends two passes wrapping negative indices.
"""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any, TypeAlias

import keras

Tensor: TypeAlias = Any

NAME = keras.backend.backend()
_native: dict[str, Callable[..., Tensor]]

# Each backend provides, for indices known to be in range:
#   take_rows(x, rows)          x[rows]
#   take_subset(x, rows)        the same, for distinct rows
#   take_runs(x, starts, n)     the stack of x[start : start + n]
#   add_rows(x, rows, updates)  x with updates added at distinct rows
#   count(ids, size)            how often each id occurs
# pad_with(x, widths, value) pads with a constant of any dtype, and constant(values, dtype)
# makes a tensor from tuples. Where XLA fuses, there are two loops over rows:
#   map_rows(f, xs, dtype)      the stack of f(row)
#   fold(f, x, xs)              x after x = f(x, row) for each
if NAME == "jax":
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

    _native = {
        "take_rows": _take,
        "take_runs": lambda x, starts, n: jax.vmap(
            lambda i: jax.lax.dynamic_slice_in_dim(x, i, n, allow_negative_indices=False)
        )(starts),
        "map_rows": lambda f, xs, dtype: jax.lax.map(f, xs),
        "fold": lambda f, x, xs: jax.lax.scan(lambda *both: (f(*both), None), x, xs)[0],
        "pad_with": lambda x, widths, value: jax.numpy.pad(x, widths, constant_values=value),
        # Both directions are gathers, which XLA fuses; a scatter needs a buffer of its own.
        "take_subset": lambda x, rows: _linear(
            _take, functools.partial(_spread, size=len(x)), x, rows
        ),
        "add_rows": lambda x, rows, updates: (
            x + _linear(functools.partial(_spread, size=len(x)), _take, updates, rows)
        ),
    }
elif NAME == "tensorflow":
    import tensorflow as tf

    def _take_subset(x: Tensor, rows: Tensor) -> Tensor:
        def spread(gradient: Tensor) -> Tensor:
            # A gather uses all threads, and the scatter of its own gradient does not.
            count, gradient = tf.size(rows), tf.convert_to_tensor(gradient)
            source = tf.fill(tf.shape(x)[:1], count)
            source = tf.tensor_scatter_nd_update(source, rows[:, None], tf.range(count))
            return tf.gather(tf.concat([gradient, tf.zeros_like(gradient[:1])], 0), source)

        return tf.custom_gradient(lambda x: (tf.gather(x, rows), spread))(x)

    _native = {
        "take_rows": tf.gather,
        "take_runs": lambda x, starts, n: tf.gather(x, starts[:, None] + tf.range(n)),
        "map_rows": lambda f, xs, dtype: tf.map_fn(f, xs, fn_output_signature=dtype),
        "fold": lambda f, x, xs: tf.foldl(f, xs, x),
        "pad_with": lambda x, widths, v: tf.pad(x, widths, constant_values=tf.cast(v, x.dtype)),
        "take_subset": _take_subset,
        "add_rows": lambda x, rows, updates: tf.tensor_scatter_nd_add(x, rows[:, None], updates),
    }
elif NAME == "torch":
    import torch

    def _cast(x: Tensor, dtype: Any) -> Tensor:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        if dtype == torch.uint8 and x.is_cpu and x.is_floating_point():
            x = x.short()  # Each of the two steps is vectorized, and the direct cast is not.
        return x.to(dtype)

    def _torch_count(ids: Tensor, size: int) -> Tensor:
        # `bincount` is faster, but reads its size back from the device.
        if ids.is_cpu and not torch.compiler.is_compiling():
            return ids.bincount(minlength=size).int()
        return ids.new_zeros(size).index_add_(0, ids, torch.ones_like(ids))

    def _where(condition: Tensor, a: Any, b: Any) -> Tensor:
        if all(isinstance(v, torch.Tensor) and v.dtype == torch.uint8 and v.is_cpu for v in (a, b)):
            return b + (a - b) * condition  # Vectorized, which `torch.where` is not.
        return torch.where(condition, a, b)

    @functools.lru_cache(maxsize=1024)
    @torch.inference_mode(False)
    def _kept(values: tuple[Any, ...], dtype: str, device: torch.device) -> Tensor:
        return keras.ops.convert_to_tensor(values, dtype)

    def _constant(values: tuple[Any, ...], dtype: str) -> Tensor:
        # Each copy to a GPU would wait for the work that is queued there.
        if torch.compiler.is_compiling():
            return keras.ops.convert_to_tensor(values, dtype)
        return _kept(values, dtype, keras.ops.empty((), "int32").device)

    def _take_runs(x: Tensor, starts: Tensor, length: int) -> Tensor:
        if x.requires_grad:  # The gradient of all the overlapping runs would be huge.
            return x[starts[:, None] + torch.arange(length, device=x.device)]
        return x.unfold(0, length, 1).movedim(-1, 1).index_select(0, starts)

    def _pad(x: Tensor, widths: Any, value: float = 0) -> Tensor:
        return torch.nn.functional.pad(x, sum(widths[::-1], ()), value=value)

    _native = {
        "take_rows": lambda x, rows: x.index_select(0, rows),
        "take_runs": _take_runs,
        "pick": lambda x, ids: x.gather(-1, ids.long()[..., None])[..., 0],
        "blend": lambda a, b, share: torch.lerp(b, a, share),
        "logistic_loss": functools.partial(
            torch.nn.functional.binary_cross_entropy_with_logits, reduction="none"
        ),
        "take_subset": lambda x, rows: x.index_select(0, rows),
        "add_rows": lambda x, rows, updates: x.index_add(0, rows, updates),
        "count": _torch_count,
        "segment_sum": lambda x, ids, size: x.new_zeros(size).index_add_(0, ids, x),
        "cast": _cast,
        "constant": _constant,
        "clip": torch.clamp,
        "argsort": lambda x, axis=-1: x.argsort(axis).int(),
        "stop_gradient": torch.Tensor.detach,
        "max": torch.amax,
        "min": torch.amin,
        "pad": _pad,
        "pad_with": _pad,
        "transpose": lambda x, axes=(1, 0): x.permute(axes),
        "right_shift": operator.rshift,
        "unstack": lambda x, count, axis: x.unbind(axis),
    }
    for _name in ("concatenate", "cumsum", "mean", "ones_like", "reshape", "stack", "sum"):
        _native[_name] = getattr(torch, _name)
    for _name in ("cos", "erfinv", "exp", "floor", "log", "round", "sigmoid", "sin", "trunc"):
        _native[_name] = getattr(torch, _name)
    _native["where"] = _where
    for _name in ("abs", "relu", "sign", "sqrt"):
        _native[_name] = getattr(torch, _name)
else:
    raise ImportError(
        f"keras_reg needs the tensorflow, jax or torch backend. Received: KERAS_BACKEND={NAME}."
    )

#: Whether the stock warps that declare `supports_jit = False` compile all the same.
#: For them the flag stands for TensorFlow's projective transform, which has no XLA kernel.
STOCK_WARPS_COMPILE = NAME == "jax"

#: Whether the maths runs under XLA, which fuses operations.
FUSES = NAME != "torch"

#: Whether a gradient can leave a compiled function that holds a loop.
LOOPS_HAVE_GRADIENTS = NAME != "tensorflow"

#: Whether `keras.ops.abs`, and so Keras's L1, has a gradient of 1 at zero instead of 0.
ABS_RISES_AT_ZERO = NAME == "jax"


ops: Any = types.ModuleType("ops")
vars(ops).update({k: v for k, v in vars(keras.ops).items() if not k.startswith("_")})
ops.count = lambda ids, size: ops.segment_sum(ops.ones_like(ids), ids, size)
# The value at an id on the last axis. XLA fuses its gradient, and not that of a gather.
ops.pick = lambda x, ids: ops.sum(
    ops.where(ids[..., None] == ops.arange(ops.shape(x)[-1], dtype="int32"), x, 0.0), -1
)
ops.blend = lambda a, b, share: share * a + (1.0 - share) * b
ops.logistic_loss = lambda z, q: ops.softplus(z) - q * z
ops.constant = keras.ops.convert_to_tensor
vars(ops).update(_native)


def kth_largest(rows: Tensor, k: int) -> Tensor:
    """The k-th largest value in each row of a matrix, as a column. None may be negative."""
    if NAME == "torch":
        return rows.topk(k, sorted=False).values.amin(1, keepdim=True)
    # XLA's top-k sorts. Such floats are ordered as their bits are, which 31 counts can find.
    size = 64 if rows.dtype == "float64" else 32
    bits = ops.view(rows, f"int{size}")

    def refine(level: Tensor, bit: Tensor) -> tuple[Tensor, Tensor]:
        count = ops.sum(ops.cast(bits >= level + bit, "int32"), 1, keepdims=True)
        return ops.where(count >= k, level + bit, level), bit // 2

    start = (bits[:, :1] * 0, ops.convert_to_tensor(1 << (size - 2), bits.dtype))
    return ops.view(ops.while_loop(lambda level, bit: bit > 0, refine, start)[0], f"float{size}")


#: The fill modes for which `bilinear` exists. PyTorch has one kernel for the whole job.
BILINEAR_MODES = (
    {"constant": "zeros", "reflect": "reflection", "nearest": "border"} if NAME == "torch" else {}
)


def bilinear(images: Tensor, y: Tensor, x: Tensor, mode: str, fill: Tensor | None) -> Tensor:
    """`geometry.sample` with bilinear interpolation, for float images."""
    _, height, width, _ = images.shape
    grid = torch.cat(torch.broadcast_tensors(x * (2 / width) - 1, y * (2 / height) - 1), -1)
    planes = images.permute(0, 3, 1, 2).contiguous()
    planes = planes if fill is None else planes - fill[:, None, None]
    grid = grid.to(planes.dtype).expand(len(planes), -1, -1, -1)
    planes = torch.nn.functional.grid_sample(planes, grid, "bilinear", BILINEAR_MODES[mode], False)
    return torch.stack((planes if fill is None else planes + fill[:, None, None]).unbind(1), -1)
