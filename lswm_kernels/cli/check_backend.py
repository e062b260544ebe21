"""Measures families of kernels against the float64 reference, by their indices in `FAMILIES`.

`check` and the GPU report run this in processes of their own.
"""

import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from lswm_kernels._core.tensors import relative_error
from lswm_kernels.cli.families import FAMILIES, WRONG, Family

_TF32_EPSILON = 2**-10
_PRINTED_PLAN = re.compile(r"^lswm_kernels: .*:(\S+) \(\w+\)\n", re.MULTILINE)


def verdicts(family: Family, device: torch.device) -> Iterator[str]:
    """A line for each precision. Where this process allows TF32, that gets a line of its own."""
    # In fewer bits the limit is a few roundings. A fault gives errors near 1.
    precision = torch.backends.cuda.matmul.fp32_precision
    if precision == "tf32" and torch.float32 in family.dtypes:
        limits = (8 * _TF32_EPSILON,) * 2  # twice fp16's, since tensor cores truncate to TF32
        yield f"{'tf32':<9}{_verdict(family, device, torch.float32, limits)}"
    torch.set_float32_matmul_precision("highest")
    for dtype in family.dtypes:
        narrow = (4 * torch.finfo(dtype).eps,) * 2
        limits = family.fp32_limits if dtype == torch.float32 else narrow
        name = str(dtype).removeprefix("torch.")
        yield f"{name:<9}{_verdict(family, device, dtype, limits)}"
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")


def _verdict(
    family: Family, device: torch.device, dtype: torch.dtype, limits: tuple[float, float]
) -> str:
    inputs = [tensor.to(dtype) for tensor in family.inputs()]
    exact = _results(family, "reference", [tensor.double() for tensor in inputs])
    try:
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            results = _results(family, family.backend, [tensor.to(device) for tensor in inputs])
        output, *gradients = map(relative_error, results, exact)
    except Exception as error:  # the other precisions may still work
        return f"FAILED: {type(error).__name__}: {error}"
    finally:
        sys.stderr.write(_PRINTED_PLAN.sub("", printed.getvalue()))
    plans = " ".join(dict.fromkeys(_PRINTED_PLAN.findall(printed.getvalue())))
    passed = output <= limits[0] and max(gradients, default=0) <= limits[1]
    worst = f"{max(gradients):.1e}" if gradients else "none"
    return f"{output:.1e} / {worst:<7}  {plans:<14} {'ok' if passed else 'WRONG'}"


def _results(family: Family, backend: str, inputs: list[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = family.case.run(backend, *leaves)
    if not output.requires_grad:  # a decoder's
        return [output]
    return [output, *torch.autograd.grad(output, leaves, inputs[0].flip(0))]


def main(indices: list[str]) -> int:
    os.environ["LSWM_KERNELS_PRINT_PLANS"] = "1"  # so that each line can name what really ran
    right = True
    for family in (FAMILIES[int(index)] for index in indices):
        device = torch.device(family.kind)
        reason = family.unsupported(device)
        for line in [f"not usable: {reason}"] if reason else verdicts(family, device):
            print(f"{family.label}{line}", flush=True)
            right &= line.endswith(" ok")
    return 0 if right else WRONG


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
