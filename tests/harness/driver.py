"""A stand-in for the CUDA driver, beneath the real cuda.bindings and Triton's real launcher.

It keeps the driver's rules on contexts, graph capture, shared memory and clusters, and runs
nothing. A process keeps the first libcuda that it loads, so the stand-in gets its own `process`.
"""

import ctypes
import multiprocessing
import os
import struct
import sys
from concurrent.futures import ProcessPoolExecutor
from ctypes import c_int, c_long, string_at
from pathlib import Path
from types import SimpleNamespace

from tests.harness.builds import shared_library

FIRST_CONTEXT = 100  # plus the device's index
# The numbers of cuda.h.
INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, UNSUPPORTED_IN_CAPTURE = 1, 2, 201, 900
MOST_THREADS, MOST_SHARED, LARGE_CLUSTERS, SHARED_OPT_IN = 0, 8, 14, 97
COOPERATIVE, CLUSTER_SHAPE, RELAXED_CAPTURE, HAS_COOPERATIVE_LAUNCH = 2, 4, 2, 95


class Driver:
    """Answers the process's calls from now on. `failing` names one that runs out of memory."""

    def __init__(self, shared=2**18, version=13000, failing="", capturing=False, context=0):
        self.shared, self.version, self.failing, self.capturing = (
            shared,
            version,
            failing,
            capturing,
        )
        self.contexts, self.capture_mode, self.cooperative = [context], 0, True
        self.calls, self.functions, self.launches, self.parameter_sizes = [], [], [], []
        Driver.latest = self

    def answer(self, name, arguments):
        """A call's method returns an error, or None. Its first argument often takes a result."""
        name = name.decode()
        self.calls += [] if name.startswith("cuGet") else [name]
        method = getattr(self, name)
        count = method.__code__.co_argcount - 1
        return OUT_OF_MEMORY if name == self.failing else method(*arguments[:count]) or 0

    def cuGetProcAddress_v2(self, name, address):
        function = getattr(ctypes.CDLL("libcuda.so.1"), string_at(name).decode(), None)
        _put(address, ctypes.cast(function, ctypes.c_void_p).value or 0)

    def cuModuleLoadData(self, module, image):
        if not self.contexts[-1]:
            return INVALID_CONTEXT
        if self.capturing and self.capture_mode != RELAXED_CAPTURE:
            return UNSUPPORTED_IN_CAPTURE
        loaded = {"context": self.contexts[-1], "magic": string_at(image, 4)}
        self.functions.append(loaded | {MOST_THREADS: 256, MOST_SHARED: 48 * 1024})
        _put(module, len(self.functions))

    def cuModuleGetFunction(self, function, module, name):
        self.functions[module - 1]["name"] = string_at(name).decode()
        _put(function, module)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode = c_int.from_address(mode)
        self.capture_mode, mode.value = mode.value, self.capture_mode

    def cuLaunchKernelEx(self, config, handle, parameters):
        *shape, shared, stream, first, count = struct.unpack("7I2PI", string_at(config, 52))
        listed = struct.iter_unpack("I4x3I52x", string_at(first, 72 * count))
        attributes, function = {name: value for name, *value in listed}, self.functions[handle - 1]
        cluster = attributes.get(CLUSTER_SHAPE, [1, 1, 1])
        if function["context"] != self.contexts[-1]:
            return INVALID_CONTEXT
        too_large = cluster[0] > (16 if function.get(LARGE_CLUSTERS) else 8)
        if too_large or shared > min(self.shared, function[MOST_SHARED]):
            return INVALID_VALUE
        pointers = (c_long * len(self.parameter_sizes)).from_address(parameters)
        launch = SimpleNamespace(grid=shape[:3], block=shape[3:], shared=shared, stream=stream)
        launch.context, launch.cluster = self.contexts[-1], cluster
        launch.cooperative = bool(attributes.get(COOPERATIVE, [0])[0])
        launch.parameters = [*map(string_at, pointers, self.parameter_sizes)]
        self.launches.append(launch)

    # fmt: off
    def cuInit(self): pass
    def cuModuleUnload(self): pass
    def cuGetExportTable(self): return INVALID_VALUE  # NVRTC asks, for its cache
    def cuGetErrorString(self, error, text): _put(text, ctypes.addressof(_ERROR_TEXT))
    def cuDriverGetVersion(self, version): _put(version, self.version, c_int)
    def cuDeviceGet(self, device, index): _put(device, index, c_int)
    def cuDevicePrimaryCtxRetain(self, context, device): _put(context, FIRST_CONTEXT + _int(device))
    def cuCtxPushCurrent(self, context): self.contexts.append(context)
    def cuCtxPopCurrent(self, context): _put(context, self.contexts.pop())
    def cuCtxSetCurrent(self, context): self.contexts[-1] = context
    def cuCtxGetCurrent(self, context): _put(context, self.contexts[-1])
    def cuPointerGetAttribute(self, on_device, _, address): _put(on_device, address)
    def cuFuncSetAttribute(self, f, name, value): self.functions[f - 1][_int(name)] = _int(value)
    def cuOccupancyMaxActiveClusters(self, count): _put(count, 7, c_int)
    # fmt: on

    def cuFuncGetAttribute(self, value, name, handle):
        _put(value, self.functions[handle - 1].get(_int(name), 0), c_int)

    def cuDeviceGetAttribute(self, value, name):
        known = {SHARED_OPT_IN: self.shared, HAS_COOPERATIVE_LAUNCH: self.cooperative}
        _put(value, known.get(_int(name), 0), c_int)


_ERROR_TEXT = ctypes.create_string_buffer(b"the driver's own words")
_ANSWER = ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, ctypes.POINTER(c_long))(
    lambda *call: Driver.latest.answer(*call)
)


def _put(address, value, kind=c_long):
    kind.from_address(address).value = value


def _int(argument):
    return c_int(argument).value  # the upper half of its register may hold anything


def process():
    """An executor for functions that make a `Driver`."""
    calls = " ".join(f"FORWARD({name})" for name in vars(Driver) if name[:2] == "cu")
    flags = f"-DCALLS={calls}", "-Wl,-soname,libcuda.so.1"
    library = shared_library("libcuda.so.1", Path(__file__).with_suffix(".cpp"), *flags)
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _load, (library,))


def _load(library):
    answer = ctypes.c_void_p.in_dll(ctypes.CDLL(library), "answer")
    answer.value = ctypes.cast(_ANSWER, ctypes.c_void_p).value
    os.environ["TRITON_LIBCUDA_PATH"] = str(library.parent)
    sys.setdlopenflags(os.RTLD_LAZY)  # the stand-in has only the functions that are called
