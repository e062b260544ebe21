"""What the package asks of torch's internals, with every private name, for torch 2.11 and later.

Each is here because no public name does its job. When a new torch breaks one, mend it here.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C: Any = torch._C


def _dispatch_keys_of_plain_tensors() -> frozenset[int]:
    """For a CPU or a GPU, inside and outside inference mode."""
    found = set()
    for device in ("CPU", "CUDA"):
        keys = _C.DispatchKeySet(getattr(_C.DispatchKey, device))
        for name in (f"Autocast{device}", f"Autograd{device}", "ADInplaceOrView"):
            keys = keys.add(getattr(_C.DispatchKey, name))
            found.add(keys.raw_repr())
    return frozenset(found)


_PLAIN_KEYS = _dispatch_keys_of_plain_tensors()


def needs_dispatcher(arguments: Iterable[object]) -> bool:
    """Whether a call must go through its custom op, rather than straight to the op's Python body.

    It must if anything traces, transforms or intercepts it, or if a tensor among `arguments` is
    more than its memory: a subclass, a wrapper, a meta tensor, a lazy negation or a lazy zero.
    """
    if (
        torch.compiler.is_compiling()
        or forward_ad._current_level >= 0
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or _C._dynamo.eval_frame.get_eval_frame_callback()
    ):
        return True
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    for tensor in tensors:
        if _C._dispatch_keys(tensor).raw_repr() not in _PLAIN_KEYS:
            return True
    return torch.overrides.has_torch_function(tensors)


def exporting_to_onnx() -> bool:
    """ONNX has no custom ops, so their callers then give formulas in standard ones."""
    return torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export()


def stack(tensors: Any, dim: int) -> Tensor:
    """`torch.stack`, which in torch 2.11 mislabels DTensors that are sharded along `dim`.

    The backward of `unbind` stacks too, so index a tensor that may be a DTensor instead.
    """
    if hasattr(tensors[0], "device_mesh"):
        return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
    return torch.stack(tensors, dim)


def scan(
    step: Callable[..., Any], carry: Tensor, sequences: list[Tensor], constants: list[Tensor]
) -> Any:
    """A loop over the first axis of `sequences` that an exporter keeps as a loop.

    `step` maps (carry, *each sequence's element, *constants) to the next carry and an output, and
    may use no other tensor. torch's own `scan` finds those through Dynamo, whose cached guards
    then fix the sizes of every later loop in the process to those of its example.
    """
    from torch._higher_order_ops.scan import scan_op

    return scan_op(step, [carry], sequences, tuple(constants))


def without_torch_function(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a subclass's `__torch_function__`: the call as on plain tensors, with a plain result."""
    with _C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def body_of(op: Any) -> Callable[..., Any]:
    """The function that `torch.library.custom_op` decorated."""
    return op._init_fn


def any_requires_grad(arguments: Iterable[object]) -> bool:
    return _C._any_requires_grad(*arguments)


def in_forward_mode() -> bool:
    """Whether tensors may be carrying forward-mode tangents."""
    return forward_ad._current_level >= 0 and _C._is_fwd_grad_enabled()


def is_any_autocast_enabled() -> bool:
    """Several times quicker than asking about one tensor's device."""
    return _C._is_any_autocast_enabled()


def key_compile_cache(function: Callable[..., Any], version: str) -> None:
    """Lets `torch.compile` keep graphs that call `function` on disk, until `version` changes."""
    from torch._inductor import config

    config.unsafe_marked_cacheable_functions[f"{function.__module__}.{function.__name__}"] = version


def write_count(tensor: Tensor) -> int | None:
    """How often `tensor` was changed in place. Tensors made in inference mode keep no count."""
    return None if tensor.is_inference() else tensor._version


def assert_on_device(condition: Tensor, message: str) -> None:
    """An assertion that the host does not wait for."""
    torch._assert_async(condition, message)


def register_named_tuple(kind: type, stored_name: str) -> None:
    """Lets an exported program that takes or returns `kind` be saved."""
    torch.utils._pytree._register_namedtuple(kind, serialized_type_name=stored_name)


def prefers_composable_kernel() -> bool:
    """Whether matrix products go to AMD's Composable Kernel library."""
    return torch.backends.cuda.preferred_blas_library() == _C._BlasBackend.Ck


def sm_carveout() -> int | None:
    """How many SMs the user has asked torch's kernels to leave free, if any number."""
    return _C._get_sm_carveout_experimental()


def extension_path() -> str:
    """The shared library through which torch's C functions can be looked up."""
    return _C.__file__


def modules_of(module: torch.nn.Module) -> list[torch.nn.Module]:
    """What `module.modules()` gives, several times quicker."""
    found = [module]
    for child in module._modules.values():
        if child is not None:
            found += modules_of(child)
    return found


def tensors_of(modules: Iterable[torch.nn.Module]) -> list[Tensor]:
    """Each module's own parameters and buffers, several times quicker than by its methods."""
    owned = [x for each in modules for x in (*each._parameters.values(), *each._buffers.values())]
    return [tensor for tensor in owned if tensor is not None]


def loads_by_assignment(metadata: dict[str, Any]) -> bool:
    """Whether `load_state_dict` was given `assign=True`, from the metadata that a module gets."""
    return metadata.get("assign_to_params_buffers", False)


def saved_metadata(state_dict: Any, prefix: str) -> dict[str, Any]:
    """Where a module that is being saved can leave notes for the module that loads it."""
    return getattr(state_dict, "_metadata", {}).get(prefix[:-1], {})


class ExplainedKey(str):
    """A missing key that adds an explanation to the error of a strict `load_state_dict`.

    torch tells no module whether a load is strict, and any message in `errors` fails the load. But
    only a strict load formats the missing keys, and it reads `errors` after that.
    """

    _explanation: str
    _errors: list[str]

    def __new__(cls, key: str, explanation: str, errors: list[str]) -> "ExplainedKey":
        self = super().__new__(cls, key)
        self._explanation, self._errors = explanation, errors
        return self

    def __format__(self, spec: str) -> str:
        if self._explanation not in self._errors:
            self._errors.append(self._explanation)
        return super().__format__(spec)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def register_sharding(op: Any) -> Callable[[Callable[..., Any]], None]:
    """DTensor's decorator of that name, for a rule that also reads arguments that are not tensors.

    DTensor caches a rule's choice, and left to itself it leaves those out of the key.
    """
    from torch.distributed.tensor import DTensor, experimental
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo

    def register(rule: Callable[..., Any]) -> None:
        experimental.register_sharding(op)(rule)
        keys = DTensor._op_dispatcher.sharding_propagator.op_to_schema_info
        keys[op] = RuntimeSchemaInfo(static_argnum=0)

    return register
