"""Where the backends differ in gradients, variables, tracing and the training step."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_reg.backend.primitives import NAME, Tensor, ops

if NAME == "jax":
    import jax
elif NAME == "tensorflow":
    import tensorflow as tf
else:
    import torch


def in_foreign_graph(args: Any) -> bool:
    """Whether these are tensors of a TensorFlow graph, such as `tf.data`'s, on another backend."""
    if NAME == "tensorflow" or (NAME == "torch" and torch.compiler.is_compiling()):
        return False
    tf = sys.modules.get("tensorflow")
    return bool(tf and tf.inside_function() and any(map(tf.is_tensor, keras.tree.flatten(args))))


def dense(gradient: Tensor) -> Tensor:
    """A gradient as a tensor; on TensorFlow, that of an embedding can come as slices."""
    return tf.convert_to_tensor(gradient) if NAME == "tensorflow" else gradient


def shrink(variables: Sequence[keras.Variable], share: Tensor) -> None:
    """Takes a share off each variable, in place where the backend can."""
    if NAME == "torch":
        with torch.no_grad():
            torch._foreach_mul_([variable.value for variable in variables], 1 - share)
    else:
        for variable in variables:
            variable.assign(variable - variable * ops.cast(share, variable.dtype))


def outside_traces() -> Any:
    """A context in which operations give values, even while a function is being traced."""
    if NAME == "torch":
        return contextlib.nullcontext()
    return jax.ensure_compile_time_eval() if NAME == "jax" else tf.init_scope()


def pullbacks(
    function: Callable[[list[Tensor]], list[Tensor]],
    xs: list[Tensor],
    directions: Callable[[list[Tensor]], list[list[Tensor]]],
) -> list[list[Tensor]]:
    """vᵀJ for each v in `directions(function(xs))`, where J is the Jacobian at `xs`.

    The results can be differentiated in turn.
    """
    if NAME == "jax":
        ys, pull = jax.vjp(function, xs)
        return [pull(v)[0] for v in directions(ys)]
    if NAME == "tensorflow":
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
            if NAME == "jax":
                variables = _state_variables(model)
                for variable, value in zip(variables, keras.tree.flatten(args[0]), strict=True):
                    if not value.is_deleted():
                        variable.assign(value)
            raise

    return run


def seeded(function: Callable[..., Any], next_seed: Callable[[], int]) -> Callable[..., Any]:
    """Wraps a step so that what it draws from a global generator comes from `next_seed()`.

    On PyTorch, Keras's unseeded dropout draws from there, and no file holds that state.
    """
    if NAME != "torch":
        return function

    def run(*args: Any) -> Any:
        seed, generators = next_seed(), (torch.default_generator, *torch.cuda.default_generators)
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(seed)
        try:
            return function(*args)
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    return run


@contextlib.contextmanager
def keeping_mode(model: keras.Model) -> Iterator[None]:
    """A context for `evaluate` within an epoch, which leaves PyTorch's modules in eval mode."""
    training = NAME == "torch" and model.training
    try:
        yield
    finally:
        if training:
            model.train()


def optimizer_value(model: keras.Model, variable: keras.Variable, *args: Any) -> Tensor:
    """What an optimizer's variable holds as `Model.train_step` begins with `args`."""
    if NAME == "jax":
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
    if NAME != "jax":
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
