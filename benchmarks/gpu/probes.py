"""What the things that a sweep waits for cost on this GPU. The kernels are in csrc/cuda/bench."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from lswm_kernels.recurrence.backends.triton.kernels import barrier
from lswm_kernels.runtime import cuda, devices

_SAMPLES = 5
_THREADS = 256  # as in a grid's block
_LINE_WORDS = 32  # of a cache line
_OPERAND_BYTES = 6 * 16 * 1024 * 2  # that a block reads in a step: 16 rows of width 1024 in bf16


class Probes:
    """Times are in cycles of an SM. With `smoke`, each probe makes only a few repetitions."""

    def __init__(self, device: torch.device, smoke: bool) -> None:
        self.device, self.limits, self.smoke = device, devices.limits_of(device), smoke
        self.hertz = 1 / self._seconds_each(
            torch.cuda._sleep, 10**8
        )  # it spins for that many cycles

    def cycles_each(self, run: Callable[[int], object], count: int) -> float:
        """Of one of the things that `run(count)` does `count` of."""
        return self.hertz * self._seconds_each(run, count)

    def l2_trip(self) -> float:
        lines = torch.randperm(2**13 - 1, generator=torch.Generator().manual_seed(0)) + 1
        route = torch.cat([lines.new_zeros(1), lines])  # through a mebibyte, and back to line 0
        links = torch.zeros(len(route), _LINE_WORDS, dtype=torch.int32)
        links[route, 0] = route.roll(-1).int() * (_LINE_WORDS // 4)
        links, last = links.to(self.device), self._words(1)

        def run(trips: int) -> None:
            cuda.launch(self._kernel("chase", 32), self.device, 1, links, last, trips)

        return self._checked(
            run, 20_000, last, lambda n: route[n % len(route)] * (_LINE_WORDS // 4)
        )

    def l2_bytes(self) -> float:
        """That reach each SM in a cycle, while all of them read."""
        blocks, words = self.limits.multiprocessors, _OPERAND_BYTES // 4
        data, sums = self._words(words) + 1, self._words(blocks * _THREADS)
        kernel = self._kernel("stream", _THREADS, self.limits.shared_memory, cooperative=True)
        run = partial(cuda.launch, kernel, self.device, blocks, data, sums, words // 4)
        return _OPERAND_BYTES / self._checked(run, 1000, sums, lambda n: n * words // _THREADS)

    def grid_exchange(self, blocks: int, loads: bool) -> float:
        """A store, a poll and a sixth of a fence; with `loads`, then a load of another's store."""
        ring, counts = self._words(16, blocks, 8), self._words(blocks * _THREADS)
        kernel = self._kernel("exchange", _THREADS, self.limits.shared_memory, cooperative=True)

        def run(rounds: int) -> None:
            cuda.launch(kernel, self.device, blocks, ring.fill_(-1), counts, int(loads), rounds)

        return self._checked(run, 5000, counts)

    def grid_fence(self) -> float:
        counts, kernel = self._words(_THREADS), self._kernel("fence", _THREADS)
        return self._checked(partial(cuda.launch, kernel, self.device, 1, counts), 5000, counts)

    def cluster_exchange(self, blocks: int) -> float:
        counts = self._words(blocks * 32)
        kernel = self._kernel("relay", 32, self.limits.shared_memory, cluster=blocks)
        return self._checked(
            partial(cuda.launch, kernel, self.device, blocks, counts), 20_000, counts
        )

    def triton_barrier(self, programs: int) -> float:
        counts = self._words(programs)

        def run(rounds: int) -> None:
            counter = torch.zeros(1, dtype=torch.int64, device=self.device)
            _meet[(programs,)](counter, counts, rounds, launch_cooperative_grid=True)

        return self._checked(run, 5000, counts)

    def dram_bytes(self) -> float:
        """Read and written in a cycle, for each SM."""
        mebibyte, count = 2**20, 1 if self.smoke else 512
        source, target = self._words(2, 2 * count, mebibyte // 4).random_()
        cycles = self.cycles_each(lambda n: target[:n].copy_(source[:n]), count)
        return 2 * mebibyte / cycles / self.limits.multiprocessors

    def _seconds_each(self, run: Callable[[int], object], count: int) -> float:
        """The difference between two counts leaves out the launch, and all else that is fixed."""
        count = min(count, 2) if self.smoke else count

        def seconds(count: int) -> float:
            run(count)
            samples = range(1 if self.smoke else _SAMPLES)
            call = partial(run, count)
            return statistics.median(devices.seconds(call, 1, self.device) for _ in samples)

        return (seconds(2 * count) - seconds(count)) / count

    def _checked(
        self,
        run: Callable[[int], object],
        count: int,
        result: Tensor,
        expected: Callable[[int], object] = lambda count: count,
    ) -> float:
        run(3)
        if not (result.cpu() == expected(3)).all():
            raise RuntimeError(f"a probe gave {result.tolist()[:8]}, not {expected(3)}")
        return self.cycles_each(run, count)

    def _words(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self.device)

    @staticmethod
    def _kernel(name: str, threads: int, shared_memory: int = 0, **launch: int) -> cuda.Kernel:
        """A block that asks for all of the shared memory gets an SM to itself."""
        return cuda.Kernel("cuda/bench/probes.cu", name, (), threads, shared_memory, **launch)


@triton.jit(do_not_specialize=["rounds"])
def _meet(counter, counts, rounds):  # noqa: ANN001, ANN202 - Triton reads annotations
    for index in range(rounds):
        tl.store(counts + tl.program_id(0), index + 1)
        barrier.meet(counter, 0, tl.num_programs(0), barrier.PATIENCE)
