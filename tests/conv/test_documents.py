"""Packed documents on every backend."""

import itertools
from dataclasses import replace

import pytest
import torch

from lswm_kernels.bench.measure import _peak_memory_and_time
from tests.conv.problems import ROWS, TAPS, Backend, assert_same_bits, random_problem

DOCUMENTS = [1, 64, 65, 2, 100, 24], [256], [128, 128]


@pytest.mark.parametrize(("taps", "reverse"), [(256, None), (256, 256), (3, None), (70, 5)])
def test_each_document_is_as_it_would_be_alone(fused, taps, reverse):
    random_problem(3, 3, 256, taps, reverse).packed(*DOCUMENTS).check(fused)


@pytest.mark.parametrize("own_skips", [False, True])
def test_with_shared_filters(fused, own_skips):
    random_problem(2, 6, 64, reverse=9).shared(2, own_skips).packed([9, 55], [64]).check(fused)


@pytest.mark.parametrize("wanted", ROWS + TAPS)
def test_one_gradient_alone(fused, wanted):
    random_problem(1, 3, 164, reverse=90).packed([100, 64]).check(fused, wanted=[wanted])


def test_the_first_position_needs_no_reset(backend):
    problem = random_problem(3, 3, 256, reverse=256).packed(*DOCUMENTS)
    expected = problem.solve(backend)
    problem.resets[:, 0] = False
    assert_same_bits(problem.solve(backend), expected)


@pytest.mark.parametrize("byte", [2, 128, 255])
def test_any_byte_but_0_is_a_reset(backend, byte):
    problem = random_problem(3, 3, 256, reverse=256).packed(*DOCUMENTS)
    viewed = replace(problem, resets=(problem.resets.byte() * byte).view(torch.bool))
    assert_same_bits(viewed.solve(backend), problem.solve(backend))


@pytest.mark.parametrize("taps", [3, 256])
@pytest.mark.parametrize("poison", [torch.nan, 1e30])
def test_nothing_crosses_a_boundary(backend, poison, taps):
    problem = random_problem(3, 3, 256, taps, reverse=taps).packed(*DOCUMENTS)
    clean, kept = problem.solve(backend), torch.ones(3, 3, 256, dtype=torch.bool)
    for begin, end in list(itertools.pairwise([0, *itertools.accumulate(DOCUMENTS[0])]))[::2]:
        kept[0, :, begin:end] = False
    for rows in (*(problem.inputs[name] for name in ROWS), problem.dy):
        rows[~kept] = poison
    spoiled = problem.solve(backend)
    assert_same_bits(*({name: x[name][kept] for name in ("y", *ROWS)} for x in (spoiled, clean)))


def test_the_other_documents_lengths_do_not_change_a_documents_bits(fused):
    problem = random_problem(1, 3, 256, reverse=256)
    first, second = (problem.packed(row).solve(fused) for row in ([70, 128, 58], [70, 66, 120]))
    assert_same_bits(*({name: x[name][..., :70] for name in ("y", *ROWS)} for x in (first, second)))


def test_taps_beyond_the_longest_document_get_no_gradient(fused):
    results = random_problem(1, 3, 164, reverse=164).packed([100, 64]).check(fused)
    assert results["kernel"][:, 99].all() and not results["kernel"][:, 100:].any()
    assert results["reverse_kernel"][:, 98].all() and not results["reverse_kernel"][:, 99:].any()


@pytest.mark.parametrize("threads", [1, 2])
def test_thousands_of_short_documents_beside_a_long_one(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    problem = random_problem(1, 6, 3300, reverse=3300).shared(1)
    problem.packed([3] * 500 + [300] + [3] * 500).check(Backend("cpu"))


@pytest.mark.parametrize(("name", "copies"), [("cpu", 12), ("torch", 64)])
@pytest.mark.parametrize("longest", [1, 2**16])
def test_many_documents_and_a_full_kernel_need_memory_in_proportion(name, copies, longest):
    problem = random_problem(1, 8, 2**17).without("pre_gate", "post_gate", "skip")
    problem = replace(problem, resets=torch.arange(2**17)[None] >= longest)
    peak, _ = _peak_memory_and_time(lambda: problem.solve(Backend(name)), torch.device("cpu"))
    if peak is None:
        pytest.skip("needs Linux")
    assert peak < copies * problem.dy.nbytes
