"""Builds the CPU kernels, once for each instruction set. Imports neither torch nor CUDA."""

import os
import platform
import runpy
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

import ninja
from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

stamp = SimpleNamespace(**runpy.run_path("lswm_kernels/runtime/stamp.py"))

STAMP = stamp.of_sources(Path("csrc"))
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden"]
if os.name == "nt":
    # MinGW misaligns AVX vectors on the stack (GCC bug 54412), and Python would not find its DLLs.
    FLAGS += ["-Wa,-muse-unaligned-vector-move", "-static"]
INSTRUCTION_SETS = {"baseline": []}
if platform.machine() in ("x86_64", "AMD64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    # torch asks for the same four. Without BW, GCC 9 emits moves that do not exist.
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]


class BuildWithNinja(build_ext):
    """The libraries are plain C to the outside, so their names carry no Python version."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        self.force = True  # a stale library may have been copied here since the last build
        super().run()
        # Python run from the checkout imports the checkout, even after a plain `pip install .`
        self.copy_extensions_to_source()

    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp, ext.name).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        library = Path(self.get_ext_fullpath(ext.name)).resolve()
        compiler = f"{os.environ.get('CXX', 'c++')} {shlex.join(ext.extra_compile_args)}"
        objects = [f"{source}.o" for source in ext.sources]
        # A file of its own, so that an edit recompiles only this and what includes the edited file.
        (folder / "stamp.cpp").write_text(
            f'#include "{os.path.abspath("csrc/cpu/host.h")}"\n'
            f'extern "C" LSWM_EXPORT const char {stamp.SYMBOL}[] = "{STAMP}";\n',
            "utf-8",
        )
        with open(folder / "build.ninja", "w") as file:
            build = ninja.Writer(file)
            command = f"{compiler} -MMD -MF $out.d -c $in -o $out"
            build.rule("compile", command, depfile="$out.d", deps="gcc")
            build.rule("link", f"{compiler} -shared $in -o $out")
            for source, output in zip(ext.sources, objects, strict=True):
                build.build(output, "compile", os.path.abspath(source))
            build.build("stamp.o", "compile", "stamp.cpp")
            build.build(str(library), "link", [*objects, "stamp.o"])
        if subprocess.run([os.path.join(ninja.BIN_DIR, "ninja"), "-C", folder]).returncode:
            raise CompileError(f"{ext.name} did not build; `lswm-kernels check` will say so")


class BuildWithData(build_py):
    """Adds the CUDA sources, which are compiled at first use, and the CPU sources' stamp."""

    def run(self) -> None:
        super().run()
        for folder in ("csrc/common", "csrc/cuda"):
            self.copy_tree(folder, os.path.join(self.build_lib, "lswm_kernels", folder))
        runtime = Path(self.build_lib, "lswm_kernels/runtime")
        runtime.mkdir(exist_ok=True)  # an editable install copies no modules
        (runtime / stamp.RECORD).write_text(STAMP)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            f"lswm_kernels.runtime.liblswm_{name}",
            sources=sorted(path.as_posix() for path in Path("csrc/cpu").glob("*/*.cpp")),
            extra_compile_args=FLAGS + flags,
            # With no compiler, everything else still installs. A published wheel must be whole.
            optional=os.environ.get("CIBUILDWHEEL") != "1",
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    cmdclass={
        "bdist_wheel": WheelForAnyPython,
        "build_ext": BuildWithNinja,
        "build_py": BuildWithData,
    },
)
