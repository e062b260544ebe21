"""Defines ops through torch's `Library`, so that a derivative they lack is an error, never a zero.

Every call goes through the dispatcher, where profilers, compilers and transforms see it. An op's
schema comes from its function's annotations. Stored programs hold those schemas, so a function may
only gain arguments that have defaults.
"""

import functools
import inspect
import itertools
import sys
import typing
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from lswm_kernels._core.compat import BELOW_AUTOGRAD
from lswm_kernels.runtime.cache import source_digest

_LIBRARY = torch.library.Library("lswm_kernels", "DEF")
# The compiler's disk cache does not notice a changed backward (pytorch#144344), but it does notice
# a changed argument. So a compiled call passes this as `revision`, which is otherwise unused.
_REVISION = source_digest()[:16]

Function = Callable[..., Any]


def define(
    name: str,
    run: Function,
    fake: Function,
    tags: Sequence[torch.Tag] = (),
    mutates: Sequence[str] = (),
    revised: bool = False,
) -> Any:
    """An op with no derivative. `fake` takes what `run` takes, and gives outputs without values."""
    schema = torch.library.infer_schema(run, mutates_args=mutates)
    if revised:
        schema = schema.replace(") ->", ', *, str revision="") ->')
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    op = getattr(torch.ops.lswm_kernels, name).default
    _LIBRARY.impl(op, _hidden_from_dynamo(run), "CompositeExplicitAutograd")
    torch.library.register_fake(op, _with_defaults(fake, run), lib=_LIBRARY)
    return op


def differentiable(
    name: str,
    run: Function,
    fake: Function,
    setup_context: Function,
    backward: Function,
    tags: Sequence[torch.Tag] = (),
) -> Function:
    """An op with a backward, which returns a gradient for each of `run`'s arguments."""
    op = define(name, run, fake, tags, revised=True)
    operator = _operator_of(name)

    def forward_mode(*_: Any) -> NoReturn:
        raise _lacks(operator, "forward-mode derivative")

    def below_autograd(ctx: Any, *arguments: Any) -> Any:
        """The last argument is the dispatcher's keys."""
        output = op.redispatch(arguments[-1], *arguments[:-1])
        setup_context(ctx, arguments[:-1], output)
        return output

    recorded = _function(
        operator, forward=below_autograd, backward=lambda *given: (*backward(*given), None)
    )
    defaults, hints = _defaults(run), typing.get_type_hints(run)
    is_tensor = [
        hints[name] in (Tensor, Tensor | None) for name in inspect.signature(run).parameters
    ]

    # torch's `register_autograd` takes three times as long, and silently drops tangents.
    def autograd_kernel(keys: Any, *arguments: Any) -> Any:
        tensors = [x for x in itertools.compress(arguments, is_tensor) if x is not None]
        if in_forward_mode(tensors[0]) and any(unpack_dual(x).tangent is not None for x in tensors):
            forward_mode()
        keys = keys & BELOW_AUTOGRAD
        if torch.is_grad_enabled() and True in [tensor.requires_grad for tensor in tensors]:
            return recorded.apply(*arguments, *defaults[len(arguments) :], keys)
        return op.redispatch(keys, *arguments)

    # `torch.func` takes only this form of function, and only above its own layers of dispatch.
    transformed = _function(
        operator,
        forward=lambda *arguments: op(*arguments),
        setup_context=setup_context,
        backward=backward,
        jvp=forward_mode,
        vmap=functools.partial(_for_each_sample, op),
    )
    transforms_kernel = _with_defaults(transformed.apply, run)
    _LIBRARY.impl(op, _hidden_from_dynamo(autograd_kernel), "Autograd", with_keyset=True)
    _LIBRARY.impl(op, _hidden_from_dynamo(transforms_kernel), "FuncTorchDynamicLayerFrontMode")

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*arguments, revision=_REVISION)
        return op(*arguments)

    return call


def final_derivative(
    name: str, run: Function, fake: Function, tags: Sequence[torch.Tag] = ()
) -> Function:
    """A backward op, which raises if it is differentiated in turn.

    The error is sure to be reached only if autograd links the op's arguments to every input of the
    forward: pass those inputs, or a differentiable output.
    """
    operator = _operator_of(name)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.layouts = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            _second_derivative(operator, gradients[0].detach(), *layout) if needed else None
            for layout, needed in zip(ctx.layouts, ctx.needs_input_grad, strict=False)
        )

    return differentiable(name, run, fake, setup_context, backward, tags)


def in_forward_mode(tensor: Tensor) -> bool:
    """Whether tensors may be carrying tangents. Outside that mode, unpacking changes nothing."""
    return unpack_dual(tensor).primal is not tensor


def _operator_of(name: str) -> str:
    """The name that users know an op by."""
    return "lswm" if name.startswith("lswm") else "fft_conv"


def _defaults(run: Function) -> tuple[Any, ...]:
    parameters = inspect.signature(run).parameters.values()
    return tuple(each.default for each in parameters if each.kind != each.KEYWORD_ONLY)


def _with_defaults(function: Function, run: Function) -> Function:
    """The dispatcher leaves out trailing arguments that equal their defaults."""
    defaults = _defaults(run)

    def complete(*arguments: Any, revision: str = "", **keywords: Any) -> Any:
        return function(*arguments, *defaults[len(arguments) :], **keywords)

    return complete


def _hidden_from_dynamo(kernel: Function) -> Function:
    """Dynamo would try to compile a kernel that is called from a frame which it has given up on."""
    disabled = functools.cache(lambda: torch.compiler.disable(kernel))

    def hidden(*arguments: Any, revision: str = "", **keywords: Any) -> Any:
        # Importing Dynamo takes a second, and until someone does, it compiles nothing.
        return (disabled() if "torch._dynamo" in sys.modules else kernel)(*arguments, **keywords)

    return hidden


def _for_each_sample(op: Any, info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    """`vmap`, as a loop."""
    results = [
        op(
            *(
                x.select(dim, i) if type(dim) is int else x
                for x, dim in zip(arguments, dims, strict=True)
            )
        )
        for i in range(info.batch_size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])


def _function(name: str, **methods: Function) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name, (torch.autograd.Function,), members)


def _lacks(operator: str, derivative: str) -> NotImplementedError:
    return NotImplementedError(
        f'the fused {operator} has no {derivative}; pass backend="reference" to compute one'
    )


def _refuse(operator: str, gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise _lacks(operator, "second derivative")


# An op, so that it raises when it runs. The compiler also traces backwards that never will.
_second_derivative = define(
    "second_derivative",
    _refuse,
    lambda _, gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)
