"""Checks a NamedTuple of kernel arguments against its C declaration."""

import os
import re
import subprocess
import typing
from dataclasses import dataclass

import pytest

from lswm_kernels.runtime.cuda import Kernel, compiler
from lswm_kernels.runtime.cuda.kernel import SOURCES

# The kind of each type that a field may have.
PRELUDE = """
enum Kinds { kOther, kPointer, kInteger, kReal };
template <class T> struct KindOf { enum { kind = kOther }; };
template <class T> struct KindOf<T&> : KindOf<T> {};
template <class T> struct KindOf<T*> { enum { kind = kPointer }; };
template <> struct KindOf<long> { enum { kind = kInteger }; };
template <> struct KindOf<long long> { enum { kind = kInteger }; };
template <> struct KindOf<double> { enum { kind = kReal }; };
"""


def leaves(annotation, path=""):
    """(C designator, kind) of each 8-byte field. A plain `tuple[A, B]` stands for a C array."""
    if hasattr(annotation, "_fields"):
        for name, field in typing.get_type_hints(annotation).items():
            yield from leaves(field, f"{path}.{name}")
    elif typing.get_origin(annotation) is tuple:
        for index, field in enumerate(typing.get_args(annotation)):
            yield from leaves(field, f"{path}[{index}]")
    else:
        yield path[1:], {int: "Integer", bool: "Integer", float: "Real"}.get(annotation, "Pointer")


def assertions(structs):
    lines = [PRELUDE]
    for number, (c_name, structure) in enumerate(structs.items()):
        alias, fields = f"Checked{number}", list(leaves(structure))
        lines.append(f"using {alias} = {c_name};")
        lines.append(f'static_assert(sizeof({alias}) == {8 * len(fields)}, "size of {c_name}");')
        for index, (path, kind) in enumerate(fields):
            placed = f"offsetof({alias}, {path}) == {8 * index}"
            typed = f"int(KindOf<decltype((({alias}*)0)->{path})>::kind) == k{kind}"
            lines.append(f'static_assert({placed} && {typed}, "{c_name}::{path}");')
    return "\n".join(lines)


def assert_cpu_structs(header, structs):
    """`structs` maps C names in csrc/`header` to NamedTuples with the same fields, in order."""
    source = f'#include <cstddef>\n#include "{header}"\n{assertions(structs)}'
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", f"-I{SOURCES}", "-xc++"]
    result = subprocess.run([*command, "-"], input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def assert_cuda_structs(kernel, structs):
    """The same, for structs that `kernel`'s source can see."""
    pytest.importorskip("cuda.bindings.nvrtc")

    @dataclass(frozen=True)
    class Checked(Kernel):
        def files(self):
            texts = super().files()
            offsets = "#ifndef offsetof\n#define offsetof(T, m) __INTADDR__(&((T*)0)->m)\n#endif\n"
            return texts | {self.source: texts[self.source] + offsets + assertions(structs)}

    compiler.image(Checked(**vars(kernel)), 90)


def assert_kernel_parameters(kernel, parameters):
    """`kernel` takes the fields of the NamedTuple `parameters`, by name and in order."""
    declared = re.search(rf"\b{kernel.name}\((.*?)\)\s*{{", kernel.files()[kernel.source], re.S)[1]
    assert tuple(re.findall(r"(\w+)\s*(?:,|$)", declared)) == parameters._fields
