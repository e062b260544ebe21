"""CPU tensors that claim to be on cuda:0, to find device mix-ups and host waits without a GPU.

A mark on a storage says that it is "on the GPU". One mode sees Python's calls, and answers what
they ask or say about devices. Another sees torch's operators, spreads the mark, and applies CUDA's
rules. Kernels run in the PTX executor, through their real launch code.
"""

import contextlib
import inspect
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # first imported in the pretence, it would take our stand-ins for torch's
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lswm_kernels
from lswm_kernels.runtime import devices
from tests.harness.gpu import Gpu, emulate
from tests.harness.targets import H100

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
_PACKAGE = Path(lswm_kernels.__file__).parent
_ANSWERS = {Tensor.device: GPU, Tensor.is_cuda: True, Tensor.is_cpu: False}
_FROM_PYTHON = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
_PACKING = (torch._pack_padded_sequence, torch._pad_packed_sequence)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_NO_HOST_SCALARS = ("cat", "stack")
_VALUES_NEEDED = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class MixedDevices(AssertionError):
    """A GPU would refuse this. It is no RuntimeError, so that the package cannot catch it."""


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _marked(tensor, mark):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), mark, False)


def _mark(tree, mark):
    for tensor in _tensors(tree):
        with torch._C.DisableTorchFunction():
            setattr(tensor.untyped_storage(), mark, True)
    return tree


def on_gpu(tensor):
    return _marked(tensor, "on_gpu")


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _is_function_of_package(code):
    """A comprehension has a frame of its own only up to Python 3.11."""
    return Path(code.co_filename).is_relative_to(_PACKAGE) and not code.co_name.startswith("<")


class Pretence:
    def __init__(self):
        self.waits = Counter()  # by the package's innermost function, as "file.py: name"
        self.calls, self.operators = _Calls(self), _Operators(self)
        self.making_on_gpu = False  # where the tensors lie that torch makes from nothing
        self.watching = True
        self.gpu = None  # the emulation, which lists the launches

    def wait(self):
        frame = inspect.currentframe()
        while frame and not _is_function_of_package(frame.f_code):
            frame = frame.f_back
        if frame is None:
            self.waits["outside the package"] += 1
        else:
            file = Path(frame.f_code.co_filename).relative_to(_PACKAGE)
            self.waits[f"{file}: {frame.f_code.co_name}"] += 1

    @contextlib.contextmanager
    def set(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def note_copy(self, source, to_gpu, non_blocking):
        """From pageable memory, CUDA may make the host wait even for a non-blocking copy."""
        blocks = not non_blocking or (to_gpu and not _marked(source, "pinned"))
        if blocks and on_gpu(source) != to_gpu and source.numel():
            self.wait()

    def placed(self, function, to_gpu):
        with self.set("watching", False):
            result = function()
        return _mark(result, "on_gpu") if to_gpu else result


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, pretence, non_blocking):
        ctx.pretence = pretence
        pretence.note_copy(tensor, not on_gpu(tensor), non_blocking)
        return pretence.placed(tensor.clone, not on_gpu(tensor))

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, ctx.pretence, False), None, None


class _Calls(TorchFunctionMode):
    def __init__(self, pretence):
        super().__init__()
        self.pretence = pretence

    def __torch_function__(self, function, types, args=(), kwargs=None):
        pretence, kwargs = self.pretence, dict(kwargs or {})
        if not pretence.watching:
            return function(*args, **kwargs)
        if function.__name__ == "__get__":
            asked = function.__self__ in _ANSWERS and on_gpu(args[0])
            return _ANSWERS[function.__self__] if asked else function(*args)
        if function in (Tensor.cuda, Tensor.cpu):
            return self._to(args[0], GPU if function is Tensor.cuda else HOST, **kwargs)
        if function is Tensor.to:
            return self._to(*args, **kwargs)
        if function is torch.as_tensor and isinstance(args[0], Tensor):
            return self._to(*args, **kwargs)
        if function is torch.bmm and kwargs.pop("out_dtype", None):  # a CPU has no such product
            args = [x.float() for x in args]

        gpu = any(map(on_gpu, _tensors((args, kwargs))))
        if gpu and function in (Tensor.numpy, Tensor.__array__):
            raise MixedDevices("numpy cannot read a tensor on a GPU")
        if gpu and function is Tensor.tolist:
            pretence.wait()
        if function in _PACKING and not on_gpu(args[1]):  # the sizes stay on the host
            data, sizes = pretence.placed(lambda: function(*args, **kwargs), False)
            return pretence.placed(lambda: data, gpu), sizes
        if kwargs.pop("pin_memory", False):
            return _mark(function(*args, **kwargs), "pinned")
        device = kwargs.get("device")
        if device is not None and function is not torch.ops.lswm_kernels.upload.default:
            gpu = _is_gpu(device)
            kwargs["device"] = HOST if gpu else device
        elif function not in (*_FROM_PYTHON, Tensor.__deepcopy__):
            with pretence.set("making_on_gpu", gpu):
                return function(*args, **kwargs)
        if gpu and kwargs.get("generator") is not None:
            raise MixedDevices("a CPU's generator cannot fill a tensor on a GPU")
        if gpu and function in _FROM_PYTHON:
            pretence.wait()
        return pretence.placed(lambda: function(*args, **kwargs), gpu)

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = _parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return self.pretence.placed(lambda: tensor.to(device, dtype), False)
        if device is not None and _is_gpu(device) != on_gpu(tensor):
            tensor = _Move.apply(tensor, self.pretence, non_blocking)
        return tensor.to(dtype=dtype, copy=copy, memory_format=layout or torch.preserve_format)


class _Operators(TorchDispatchMode):
    def __init__(self, pretence):
        super().__init__()
        self.pretence = pretence

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        pretence, kwargs = self.pretence, kwargs or {}
        if operator.namespace == "lswm_kernels":  # torch has left both modes on its way here
            with self, pretence.calls:
                return operator.redispatch(
                    torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs
                )
        if not pretence.watching:
            return operator(*args, **kwargs)
        with self:  # within a custom op, even such as `is_nonzero` arrive whole
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        tensors, name = _tensors((args, kwargs)), operator.overloadpacket.__name__
        gpu = any(map(on_gpu, tensors)) if tensors else pretence.making_on_gpu
        if name == "copy_":
            pretence.note_copy(args[1], on_gpu(args[0]), args[2:] == (True,))
            return operator(*args, **kwargs)
        if gpu and name in _INDEXING:
            self._check_indexing(operator, *args[:3])
        elif gpu:
            self._check(operator, name, tensors, kwargs)
        result = operator(*args, **kwargs)
        return _mark(result, "on_gpu") if gpu else result

    def _check(self, operator, name, tensors, kwargs):
        """A scalar on the host may take part, unless it is written or joined to others."""
        written = tensors[0] if name.endswith("_") else kwargs.get("out")
        for tensor in tensors:
            scalar = not tensor.dim() and tensor is not written and name not in _NO_HOST_SCALARS
            if not (on_gpu(tensor) or scalar):
                raise MixedDevices(f"{operator} got tensors on the CPU and on the GPU")
        if kwargs.get("generator") is not None:
            raise MixedDevices(f"{operator} got a CPU's generator")
        if _VALUES_NEEDED & set(operator.tags) and kwargs.get("output_size") is None:
            self.pretence.wait()

    def _check_indexing(self, operator, tensor, indices, values=None):
        if not on_gpu(tensor) or (values is not None and values.dim() and not on_gpu(values)):
            raise MixedDevices(f"{operator} got tensors on the CPU and on the GPU")
        if any(index.dtype == torch.bool or not on_gpu(index) for index in _tensors(indices)):
            self.pretence.wait()


def _cuda_module(pretence):
    """What the package and the benchmarks ask of `torch.cuda`."""
    properties = SimpleNamespace(total_memory=80 * 2**30)
    constants = {"is_available": True, "is_current_stream_capturing": False, "current_device": 0}
    constants |= {"device_count": 1, "is_bf16_supported": True, "get_device_name": "a stand-in"}
    constants |= {"get_device_properties": properties}
    constants |= dict.fromkeys(["memory_allocated", "max_memory_allocated"], 0)
    constants |= dict.fromkeys(
        ["reset_peak_memory_stats", "set_device", "manual_seed_all", "_sleep"]
    )
    constants |= dict.fromkeys(["device", "device_of"], contextlib.nullcontext())
    functions = {name: lambda *_, value=value, **__: value for name, value in constants.items()}
    stream = SimpleNamespace(synchronize=lambda device=None: pretence.wait())
    functions |= dict.fromkeys(["current_stream", "default_stream"], lambda _=None: stream)
    return functions | {"synchronize": stream.synchronize}


def _parse_to(*args, parse=torch._C._nn._parse_to, **kwargs):
    """The arguments of `to`, of which the first may be a tensor to match."""
    if args and isinstance(args[0], Tensor) and on_gpu(args[0]):
        args = GPU, args[0].dtype, *args[1:]
    with torch._C.DisableTorchFunction():
        return parse(*args, **kwargs)


def _grouped(*arguments, group=torch._C._group_tensors_by_device_and_dtype):
    """For optimisers and clipping, whose C++ sees the tensors' real device."""
    return {
        (GPU if on_gpu(lists[0][0]) else device, dtype): (lists, indices)
        for (device, dtype), (lists, indices) in group(*arguments).items()
    }


def _on_cpu(function, position):
    """An autocast function that takes "cuda" for "cpu", where the tensors really are."""

    def redirected(*args, device_type=None, **kwargs):
        return function(*args[:position], "cpu", *args[position + 1 :], **kwargs)

    return redirected


@contextlib.contextmanager
def pretend_gpu(limits=H100, **options):
    """Within this, `device="cuda"` works. Yields the `Pretence`. Options go to `emulate`."""
    pretence, run, run_backward = Pretence(), Gpu._run, torch.autograd._engine_run_backward

    def launch(gpu, kernel, program, parameters, arguments, *shape):
        if not all(on_gpu(x) or not x.numel() for x in _tensors(arguments)):
            raise MixedDevices(f"{kernel.name} got a pointer to the host's memory")
        with pretence.set("watching", False):
            run(gpu, kernel, program, parameters, arguments, *shape)

    def backward(*args, **kwargs):
        with pretence.calls:  # torch leaves a mode while that mode handles `backward` or `grad`
            return run_backward(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        pretence.gpu = stack.enter_context(emulate(limits, **options))
        emulated_limits = devices.gpu_limits
        for owner, replacements in {
            devices: {"gpu_limits": lambda x: emulated_limits(x) if x.type == "cuda" else None},
            Gpu: {"_run": launch},
            torch.cuda: _cuda_module(pretence),
            torch.accelerator: {"current_accelerator": lambda check_available=False: None},
            torch.backends.cudnn: {"is_acceptable": lambda tensor: False},
            torch._C._nn: {"_parse_to": _parse_to},
            torch.autograd: {"_engine_run_backward": backward},
            torch.autocast: {"__init__": _on_cpu(torch.autocast.__init__, 1)},
            torch: {
                name: _on_cpu(getattr(torch, name), 0)
                for name in ("is_autocast_enabled", "get_autocast_dtype")
            },
            torch._C: {"_group_tensors_by_device_and_dtype": _grouped},
        }.items():
            stack.enter_context(mock.patch.multiple(owner, **replacements))
        with pretence.calls, pretence.operators:
            yield pretence
