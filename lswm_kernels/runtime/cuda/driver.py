"""Loads and launches kernels through the CUDA driver."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lswm_kernels.runtime import devices
from lswm_kernels.runtime.cuda import compiler
from lswm_kernels.runtime.cuda.kernel import Argument, CudaError, Kernel, Parameters

_PORTABLE_CLUSTER = 8  # blocks; a larger cluster must be asked for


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
    # To torch, 0 is the legacy stream. The bindings can be set to take it for a per-thread one.
    stream = torch.cuda.current_stream(device).cuda_stream or _bindings().CU_STREAM_LEGACY
    config, parameters = _configuration(kernel, blocks, stream), Parameters(arguments)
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
def resident_clusters(kernel: Kernel, device: torch.device) -> int:
    config = _configuration(kernel, kernel.cluster, 0)
    _call("cuCtxPushCurrent", _primary_context(device.index))
    try:
        function = _function(kernel, device)
        # A device may refuse the size itself, and the caller has another way.
        with _allowed_during_capture(), contextlib.suppress(CudaError):
            return _call("cuOccupancyMaxActiveClusters", function, config)[0]
        return 0
    finally:
        _call("cuCtxPopCurrent")


@functools.lru_cache(maxsize=1024)
def _configuration(kernel: Kernel, blocks: int, stream: int) -> Any:
    bindings = _bindings()
    config, attribute = bindings.CUlaunchConfig(), bindings.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes, config.hStream = kernel.shared_memory, bindings.CUstream(stream)
    if kernel.cooperative:
        attribute.id = bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = 1
    elif kernel.cluster > 1:
        attribute.id = bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = attribute.value.clusterDim
        shape.x, shape.y, shape.z = kernel.cluster, 1, 1
    else:
        return config
    config.attrs, config.numAttrs = [attribute], 1
    return config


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
    wanted = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": kernel.shared_memory}
    if kernel.cluster > _PORTABLE_CLUSTER:
        wanted["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] = 1
    with _allowed_during_capture():
        (module,) = _call("cuModuleLoadData", image)
        (function,) = _call("cuModuleGetFunction", module, kernel.name.encode())
        for name, value in wanted.items():
            attribute = getattr(_bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            _call("cuFuncSetAttribute", function, attribute, value)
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
