"""Ties custom ops into autograd, so that a derivative they lack is an error and never a zero.

An ordinary eager call skips the dispatcher, which costs more than a small kernel does. Every other
call goes through the op, where compilers, exporters and transforms can see it.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from lswm_kernels import _torch_compat
from lswm_kernels._torch_compat import any_requires_grad, needs_dispatcher
from lswm_kernels.runtime.cache import source_digest


def differentiable(
    operator: str,
    op: Any,
    setup_context: Callable[..., None],
    backward: Callable[..., Any],
    unchecked_body: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """A `torch.library.custom_op` with its backward. Call the result with every argument, in order.

    `operator` is the name that users know it by. If the op repeats its caller's checks for the sake
    of traced programs, `unchecked_body` is the rest of it, which is all that an eager call needs.
    """
    op.register_autograd(backward, setup_context=setup_context)  # for exported programs
    body = unchecked_body or _torch_compat.body_of(op)

    def direct_forward(ctx: Any, *arguments: Any) -> Any:
        output = body(*arguments)
        setup_context(ctx, arguments, output)
        return output

    def op_forward(*arguments: Any) -> Any:
        return op(*arguments)

    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise _lacks(operator, "forward-mode derivative")

    # `apply` inspects the signature on every call, which is quick only if it is stored.
    op_forward.__signature__ = inspect.signature(op_forward)  # type: ignore[attr-defined]
    direct = _function(operator, forward=direct_forward, backward=backward)
    # `torch.func` takes only this form of function, and cannot use the op's own backward.
    dispatched = _function(
        operator, forward=op_forward, setup_context=setup_context, backward=backward, jvp=jvp
    )
    dispatched.generate_vmap_rule = True

    # Dynamo records this call without looking inside, and the later stages trace through it.
    @torch.compiler.allow_in_graph
    def through_dispatcher(*arguments: Any) -> Any:
        return dispatched.apply(*arguments)

    # The compiler's disk cache does not notice a changed backward (pytorch#144344) without this.
    _torch_compat.key_compile_cache(through_dispatcher, source_digest())

    def call(*arguments: Any) -> Any:
        if needs_dispatcher(arguments):
            return through_dispatcher(*arguments)
        if torch.is_grad_enabled() and any_requires_grad(arguments):
            return direct.apply(*arguments)
        return body(*arguments)

    return call


def final_derivative(operator: str, op: Any) -> Callable[..., Any]:
    """A backward op that raises if it is differentiated in turn.

    The error is sure to be reached only if autograd links the op's arguments to every input of the
    forward: pass those inputs, or a differentiable output.
    """

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.layouts = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            _second_derivative(operator, gradients[0].detach(), *layout) if needed else None
            for layout, needed in zip(ctx.layouts, ctx.needs_input_grad, strict=False)
        )

    return differentiable(operator, op, setup_context, backward)


def is_plain_backward(arguments: Iterable[object]) -> bool:
    """Whether nothing will differentiate or watch a backward pass, so that it can skip its op."""
    return not torch.is_grad_enabled() and not needs_dispatcher(arguments)


def refuse_tangents(operator: str) -> None:
    """For an op's body: an exported model calls it directly, and would drop the tangents."""
    if _torch_compat.in_forward_mode():
        raise _lacks(operator, "forward-mode derivative")


# An op, so that it raises when it runs. The compiler also traces backwards that never will.
@torch.library.custom_op("lswm_kernels::second_derivative", mutates_args=())
def _second_derivative(
    operator: str, gradient: Tensor, shape: list[int], dtype: torch.dtype
) -> Tensor:
    raise _lacks(operator, "second derivative")


@_second_derivative.register_fake
def _(operator: str, gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name, (torch.autograd.Function,), members)


def _lacks(operator: str, derivative: str) -> NotImplementedError:
    return NotImplementedError(
        f'the fused {operator} has no {derivative}; pass backend="reference" to compute one'
    )
