"""Loads and launches kernels through the CUDA driver."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lswm_kernels.runtime import devices
from lswm_kernels.runtime.cuda import compiler
from lswm_kernels.runtime.cuda.errors import CudaError
from lswm_kernels.runtime.cuda.kernel import Argument, Kernel, Parameters


@functools.cache
def missing_software() -> str | None:
    """What keeps this process from compiling and launching, or None."""
    major = (torch.version.cuda or "13").split(".")[0]
    remedy = f'pip install "cuda-bindings=={major}.*" "cuda-toolkit[nvrtc]=={major}.*"'
    try:
        nvrtc_major, _ = compiler.version()
        driver_major = _call("cuDriverGetVersion")[0] // 1000
    except (ImportError, OSError, RuntimeError) as error:
        return f"cuda.bindings, NVRTC or the driver does not load ({error}); try `{remedy}`"
    if driver_major < nvrtc_major:
        return f"a CUDA {driver_major} driver cannot run NVRTC {nvrtc_major}'s code; try `{remedy}`"
    return None


def launch(
    kernel: Kernel, device: torch.device, blocks: int, arguments: Sequence[Argument]
) -> None:
    bindings = _bindings()
    config = bindings.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes = kernel.shared_memory
    # To torch, 0 is the legacy stream. The bindings can be set to take it for a per-thread one.
    stream = torch.cuda.current_stream(device).cuda_stream or bindings.CU_STREAM_LEGACY
    config.hStream = bindings.CUstream(stream)
    if kernel.cluster > 1:
        attribute = bindings.CUlaunchAttribute()
        attribute.id = bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = attribute.value.clusterDim
        shape.x, shape.y, shape.z = kernel.cluster, 1, 1
        config.attrs, config.numAttrs = [attribute], 1
    parameters = Parameters(arguments)
    # This thread may have another device's context, or none: autograd's threads start without.
    _call("cuCtxPushCurrent", _primary_context(device.index))
    try:
        function = _function(kernel, device)
        _call("cuLaunchKernelEx", config, function, ctypes.addressof(parameters.pointers), 0)
    except CudaError as error:
        raise CudaError(f"cannot run {kernel} on {device}: {error}") from None
    finally:
        _call("cuCtxPopCurrent")


@functools.cache
def _primary_context(index: int) -> Any:
    """The context that torch itself uses on this device."""
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", *_call("cuDeviceGet", index))[0]


@functools.cache
def _function(kernel: Kernel, device: torch.device) -> Any:
    """Loads into the current context, for good. Threads that race here load a copy each."""
    limits = devices.gpu_limits(device)
    assert limits is not None and isinstance(limits.arch, int)
    image = compiler.image(kernel, limits.arch)
    allowance = _bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    with _allowed_during_capture():
        (module,) = _call("cuModuleLoadData", image)
        (function,) = _call("cuModuleGetFunction", module, kernel.name.encode())
        _call("cuFuncSetAttribute", function, allowance, kernel.shared_memory)
    return function


@contextlib.contextmanager
def _allowed_during_capture() -> Iterator[None]:
    """Loading allocates device memory, which a graph capture in strict mode may forbid."""
    relaxed = _bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    (previous,) = _call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", previous)


@functools.cache
def _bindings() -> Any:
    from cuda.bindings import driver

    return driver


def _call(function: str, *arguments: Any) -> list[Any]:
    bindings = _bindings()
    status, *results = getattr(bindings, function)(*arguments)
    if status != bindings.CUresult.CUDA_SUCCESS:
        text = bindings.cuGetErrorString(status)[1] or b"no description"
        raise CudaError(f"{function} failed with {status.name}: {text.decode()}")
    return results
