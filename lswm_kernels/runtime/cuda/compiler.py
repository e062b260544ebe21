"""From source to an image that the driver loads, through NVRTC. No GPU or toolkit is needed."""

from typing import Any

from lswm_kernels.runtime import cache
from lswm_kernels.runtime.cuda.kernel import CudaError, Kernel


def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def image(kernel: Kernel, arch: int) -> bytes:
    """Machine code for sm_`arch`; for a GPU newer than NVRTC, PTX that the driver finishes."""
    (known,) = _call("nvrtcGetSupportedArchs")
    if arch in known:
        return _build(kernel, f"sm_{arch}", "CUBIN")
    return ptx(kernel, max(older for older in known if older < arch))


def ptx(kernel: Kernel, arch: int) -> bytes:
    """With source lines, which profilers and the tests' executor quote."""
    return _build(kernel, f"compute_{arch}", "PTX", "--generate-line-info")


def _build(kernel: Kernel, target: str, form: str, *flags: str) -> bytes:
    options = [f"--gpu-architecture={target}", "--std=c++17", *flags, *kernel.macros()]
    files = kernel.files()
    key = cache.key_of(kernel.name, version(), options, files)
    compiled = cache.read(key)
    if compiled is None:
        compiled = _compile(kernel.source, files, options, form)
        cache.write(key, compiled)
    return compiled


def _compile(source: str, files: dict[str, str], options: list[str], form: str) -> bytes:
    headers = {name.encode(): text.encode() for name, text in files.items() if name != source}
    (program,) = _call(
        "nvrtcCreateProgram",
        files[source].encode(),
        source.encode(),
        len(headers),
        list(headers.values()),
        list(headers),
    )
    try:
        _call("nvrtcCompileProgram", program, len(options), [o.encode() for o in options])
        return _output(program, form)
    except CudaError as error:
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        raise CudaError(f"{error}, for {source} with {' '.join(options)}\n{log}") from None
    finally:
        _call("nvrtcDestroyProgram", program)


def _output(program: Any, what: str) -> bytes:
    (size,) = _call(f"nvrtcGet{what}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _call(function: str, *arguments: Any) -> list[Any]:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, function)(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CudaError(f"{function} failed: {nvrtc.nvrtcGetErrorString(status)[1].decode()}")
    return results
