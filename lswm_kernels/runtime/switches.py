"""The environment variables that steer the GPU backends. Each is read at every call."""

import os
from collections.abc import Sequence


def self_test() -> str:
    """When GPU kernels are tested: "1" at first use, "0" never, or "always"."""
    return _choice("LSWM_KERNELS_SELF_TEST", ("1", "0", "always"))


def print_plans() -> bool:
    return _choice("LSWM_KERNELS_PRINT_PLANS", ("0", "1")) == "1"


def forced_plans() -> tuple[str, ...]:
    return tuple(os.environ.get("LSWM_KERNELS_PLAN", "").replace(",", " ").split())


def cooperative_launches() -> bool:
    return _choice("LSWM_KERNELS_COOPERATIVE", ("1", "0")) == "1"


def spare_multiprocessors() -> int | None:
    value = os.environ.get("LSWM_KERNELS_SPARE_SMS", "").strip()
    if value and not value.isdecimal():
        raise ValueError(f"LSWM_KERNELS_SPARE_SMS must be a number of SMs, got {value!r}")
    return int(value) if value else None


def _choice(name: str, values: Sequence[str]) -> str:
    """The first of `values` is the default."""
    value = os.environ.get(name, "").strip() or values[0]
    if value not in values:
        raise ValueError(f"{name} must be one of {', '.join(values)}; got {value!r}")
    return value
