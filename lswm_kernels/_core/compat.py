"""What the package asks of torch's internals, with every private name, for torch 2.11 and later.

Each is here because no public name does its job. When a new torch breaks one, mend it here.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

_C: Any = torch._C

BELOW_AUTOGRAD = _C._after_autograd_keyset  # the dispatch keys that autograd hands a call on to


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


def constant_when_traced(function: Callable[..., bool]) -> Callable[..., bool]:
    """`torch.compiler.assume_constant_result`, which would take a second to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_traced
def exporting() -> bool:
    """`torch.compiler.is_exporting`, which Dynamo in torch 2.11 takes to be always true."""
    return torch.compiler.is_exporting()


def write_count(tensor: Tensor) -> int | None:
    """How often `tensor` was changed in place. Tensors made in inference mode keep no count."""
    return None if tensor.is_inference() else tensor._version


def assert_on_device(condition: Tensor, message: str) -> None:
    """An assertion that the host does not wait for."""
    torch._assert_async(condition, message)


def assume(condition: bool) -> None:
    """Tells a tracer something about its symbolic sizes."""
    torch._check(condition)


def register_named_tuple(kind: type, stored_name: str) -> None:
    """Lets an exported program that takes or returns `kind` be saved."""
    torch.utils._pytree._register_namedtuple(kind, serialized_type_name=stored_name)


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


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """A module's own buffers by name. Reading them as attributes takes ten times as long."""
    return module._buffers


def children_of(module: torch.nn.Module) -> Iterable[Any]:
    """What `module.children()` gives, several times quicker."""
    return module._modules.values()


def has_any_hooks(module: torch.nn.Module) -> bool:
    """Of the forward or the backward, its own or those of every module."""
    every = torch.nn.modules.module
    return has_forward_hooks(module) or bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Pruning, sharding and offloading use hooks, or give the module a `forward` of its own."""
    return bool(module._forward_pre_hooks or module._forward_hooks or "forward" in vars(module))


class Load(NamedTuple):
    """One module's part in `load_state_dict`."""

    state_dict: dict[str, Any]  # torch's copy, from which the children get their parts afterwards
    prefix: str
    metadata: dict[str, Any]  # what the module that was saved left there
    missing: list[str]
    errors: list[str]

    @property
    def assigns(self) -> bool:
        """Whether `load_state_dict` was given `assign=True`."""
        return self.metadata.get("assign_to_params_buffers", False)


class HookedModule(torch.nn.Module):
    """Gives subclasses the methods that torch calls on each module, without their private names.

    torch's public hooks cannot stand in, since a module that was pickled whole keeps its old ones.
    """

    def _converting(self) -> AbstractContextManager[None]:
        """Surrounds `to`, `to_empty` and their kin."""
        return nullcontext()

    def _loading(self, load: Load) -> AbstractContextManager[None]:
        """Surrounds the loading of the module's own tensors. Its children's come afterwards."""
        return nullcontext()

    def _metadata_to_save(self) -> dict[str, Any]:
        """For `Load.metadata`, which otherwise has a "version" of 1."""
        return {}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with self._converting():
            return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *arguments: Any) -> None:  # type: ignore[override]
        state_dict, prefix, metadata, _strict, missing, _unexpected, errors = arguments
        with self._loading(Load(state_dict, prefix, metadata, missing, errors)):
            super()._load_from_state_dict(*arguments)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        getattr(destination, "_metadata", {}).get(prefix[:-1], {}).update(self._metadata_to_save())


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
