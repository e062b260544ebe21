"""What NVRTC makes of the kernels for each target. `compile_for` asserts the device's limits."""

import pytest
from torch import bfloat16, float16, float32

from lswm_kernels.recurrence.backends.cuda import kernels
from lswm_kernels.recurrence.backends.cuda.layouts import TF32
from tests.harness.cuda_compile import compile_for, mix
from tests.harness.targets import A100, B200, H100, NVIDIA, RTX_4090, RTX_5090
from tests.recurrence.cuda_backend.time_loop import time_loop
from tests.recurrence.cuda_backend.variants import Variant, variants
from tests.recurrence.problems import GPU_DTYPES

pytestmark = pytest.mark.compile

# (backward, controlled, clipped, and reverses if it is given)
PLAIN = [(False, False, False), (True, False, False)]
WITH_OPTIONS = [(False, True, False), (True, True, False), (True, False, True), (True, True, True)]
WITH_OPTIONS += [(False, False, False, True), (False, True, False, True), (True, True, True, True)]

# Each layout once at least, and each target at the widths that fill it.
SAMPLE = [
    Variant(H100, float32, 32, 4),
    Variant(H100, float32, 256, 4),
    Variant(A100, float16, 64, 4),
    Variant(A100, bfloat16, 128, 2),
    Variant(A100, float32, 128, 2),
    Variant(RTX_4090, float32, 128, 4),
    Variant(B200, bfloat16, 128, 2),
    Variant(RTX_5090, float16, 256, 4),
]
WIDE = [
    Variant(H100, bfloat16, 256, 8),
    Variant(H100, bfloat16, 512, 4, 18),
    Variant(H100, float16, 768, 16, 24),
    Variant(H100, bfloat16, 1024, 32, 32),
    Variant(H100, bfloat16, 1024, 8, 32),
    Variant(H100, bfloat16, 2048, 16, 128),
    Variant(A100, float32, 640, 16, 40),
    Variant(RTX_4090, bfloat16, 256, 8, 4),
    Variant(RTX_5090, float16, 1280, 8, 80),
]
EVERY = [variant for target in NVIDIA for variant in variants(target, [*GPU_DTYPES, TF32])]


def assert_fits(variant, options):
    kernel = variant.sweep(*options)
    compiled = compile_for(kernel, variant.target)
    assert compiled.registers * kernel.threads * variant.layout.blocks_per_sm <= 2**16
    # An array that left the registers would be far larger than a few spilled addresses.
    assert compiled.stack <= 128, kernel


@pytest.mark.parametrize("variant", SAMPLE, ids=str)
def test_fits_the_device(variant):
    assert compile_for(kernels.pack(variant.layout, float32), variant.target).stack == 0
    assert_fits(variant, PLAIN[0])
    assert_fits(variant, WITH_OPTIONS[-1])


def assert_weights_stay_on_chip(variant, options, most_spills=0):
    layout, loop = variant.layout, time_loop(variant.sweep(*options), variant.target)
    counts = mix(loop)
    assert counts["LDL"] + counts["STL"] <= most_spills and counts["LD"] == 0, options
    # Tiles and operands are loaded 16 bytes at a time. A grid needs its share of six operands, and
    # the code in which each phase multiplies again has one chunk's operands and tiles.
    wide_loads = sum(at.opcode.startswith("LDG.E.128") for at in loop)
    operands = 6 * layout.seats * layout.width * layout.itemsize // (16 * layout.threads)
    again = 2 * (layout.seats // 8 + layout.block_features // 8) if layout.cooperative else 0
    defines = dict(variant.sweep(*options).defines)
    in_l2 = layout.tiles - defines["REGISTER_TILES"] - defines["SHARED_TILES"]
    assert in_l2 <= 3 * (layout.cooperative and any(options[1:])) or layout.precision == TF32
    assert wide_loads == operands * layout.cooperative + again + in_l2, options


@pytest.mark.parametrize("variant", WIDE, ids="cuda-{}".format)
def test_a_wide_loop_neither_spills_nor_loads_weights(variant):
    for options in (PLAIN[0], WITH_OPTIONS[-1]):
        assert_fits(variant, options)
        assert_weights_stay_on_chip(variant, options)


@pytest.mark.parametrize("target", [A100, H100, RTX_5090], ids=lambda target: f"sm{target.arch}")
def test_the_kernels_around_a_sweep_do_not_spill(target):
    assert compile_for(kernels.inputs(float32, bfloat16), target).stack == 0
    assert compile_for(kernels.gradients(2), target).stack == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", EVERY, ids=str)
def test_every_specialisation_fits_the_device(variant):
    assert compile_for(kernels.pack(variant.layout, float32), variant.target).stack == 0
    for options in PLAIN + WITH_OPTIONS:
        assert_fits(variant, options)
        if variant.layout.cooperative or variant.layout.blocks > 4 or variant.layout.seats == 8:
            # In a few of a grid's backwards, ptxas reloads an address or two.
            most_spills = 2 if variant.layout.cooperative and options[0] else 0
            if variant.precision == TF32 and variant.layout.takes_turns:
                most_spills = 4
            assert_weights_stay_on_chip(variant, options, most_spills)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *((bfloat16, options) for options in PLAIN),
        (float16, PLAIN[0]),
        *((bfloat16, options) for options in WITH_OPTIONS[:2]),
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [2, 4])
def test_the_headline_loop(dtype, options, rows):
    variant = Variant(H100, dtype, 128, rows)
    counts = mix(time_loop(variant.sweep(*options), variant.target))
    assert counts["LDL"] == counts["STL"] == 0
    assert counts["BAR"] == 2
    roots = dtype == float16 and not options[0]  # of c, for its record
    assert counts["MUFU"] == (8 + roots) * variant.layout.features
    assert counts["BRA"] == 1
    # Nothing is loaded from global memory but the prefetches of x, or of dy and saved, and control.
    backward, controlled, _ = options
    assert counts["LDG"] == counts["LD"] == 0
    assert counts["LDGSTS"] == 1 + backward * variant.layout.features + controlled


@pytest.mark.parametrize("options", PLAIN, ids=str)
@pytest.mark.parametrize(("dtype", "width"), [(bfloat16, 256), (float32, 128)], ids=str)
def test_clusters_meet_without_a_cluster_barrier(dtype, width, options):
    variant = Variant(H100, dtype, width, 4)
    counts = mix(time_loop(variant.sweep(*options), variant.target))
    assert counts["STAS"] > 0
    assert not [opcode for opcode in counts if opcode.startswith(("UCGABAR", "MEMBAR"))]
    assert counts["LDG"] == counts["LD"] == 0
