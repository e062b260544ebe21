"""The rules of docs/development.md about where things live."""

import ast
from pathlib import Path

import torch

import lswm_kernels

PACKAGE = Path(lswm_kernels.__file__).parent
# Whatever starts with an underscore on torch's own objects.
PRIVATE = {
    name
    for owner in (torch, torch.Tensor, torch.nn.Module(), torch.utils, torch.autograd.forward_ad)
    for name in (*dir(owner), "_dynamo", "_inductor", "_higher_order_ops", "_metadata")
    if name.startswith("_") and not name.startswith("__")
}


def nodes(folder, kinds):
    for path in sorted((PACKAGE / folder).rglob("*.py")):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kinds))


def private_names(node):
    if isinstance(node, ast.ImportFrom):
        names = [*node.module.split("."), *(alias.name for alias in node.names)]
        return PRIVATE.intersection(names) if names[0] == "torch" else set()
    own = isinstance(node.value, ast.Name) and node.value.id == "self" and node.attr == "_check"
    return set() if own else PRIVATE & {node.attr}


def test_private_torch_names_stay_in_one_file():
    users = {
        p.name for p, node in nodes("", (ast.Attribute, ast.ImportFrom)) if private_names(node)
    }
    assert users == {"compat.py"}


def test_imports_run_one_way():
    above = {
        "runtime": ("conv", "recurrence", "cli", "bench"),
        "_core": ("conv", "recurrence", "cli", "bench"),
        "conv": ("recurrence", "cli", "bench"),
        "recurrence": ("conv", "cli", "bench"),
    }
    for folder, others in above.items():
        imported = {node.module for _, node in nodes(folder, ast.ImportFrom)}
        assert not [m for m in imported if m.startswith(tuple(f"lswm_kernels.{o}" for o in others))]


def test_both_operators_have_the_same_skeleton():
    parts = ["functional.py", "ops.py", "reference.py", "migrations.py", "layers"]
    parts += ["backends/contract.py", "backends/cpu.py", "backends/gpu.py", "backends/cuda"]
    parts += [f"integrations/{name}.py" for name in ("flops", "onnx", "sharding")]
    for operator in ("conv", "recurrence"):
        assert [part for part in parts if not (PACKAGE / operator / part).exists()] == []
