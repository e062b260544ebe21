"""Estimates a step's cycles on one SM of an H100, by replaying a trace of its machine code.

It is a model, and no hardware has checked it. It follows the stall counts and scoreboards that
ptxas wrote, the four schedulers with their pipes, the bandwidth of shared memory and of L2, and
barriers. The latencies within an SM are FlashGPU-Sim's calibration for an H100. Those of L2 and
between SMs are assumptions. It knows nothing of DRAM.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from tests.recurrence.cuda_backend.traces import GRID_WAIT

BARRIER, BRANCH, SHARED_MEMORY, RECIPROCAL, SPECIAL, BETWEEN_SMS = 30, 12, 29, 18, 30, 200
L2_TRIP, L2_BYTES = 316, 39  # bytes a cycle, loads and stores together
GRID_EXCHANGE = 2 * L2_TRIP  # the store and the poll; the operands' loads come on top
GRID_FENCE = 3 * L2_TRIP  # the stores before it, and the fence both ways
# The cycles for which an instruction keeps its scheduler's pipe busy.
PIPES = {"HMMA": ("tensor", 6), "MUFU": ("special", 8)}
PIPES |= dict.fromkeys(["IMAD", "HADD2", "HFMA2"], ("multiplier", 2))
_LOGIC = "FSEL IADD3 LOP3 PRMT ISETP FSETP F2FP SEL LEA SHF MOV FMNMX PLOP3 VIADD VIMNMX"
PIPES |= dict.fromkeys(_LOGIC.split(), ("logic", 2))
_GLOBAL = ("LDG", "STG", "LDGSTS")
_LAPS = 4  # the first two settle the queues


def bytes_per_lane(instruction):
    modifiers = instruction.opcode.split(".")
    return 16 if "128" in modifiers else 8 if "64" in modifiers else 2 if "U16" in modifiers else 4


def memory_passes(instruction):
    """The cycles for which it occupies the SM's one path to shared memory and L1."""
    name = instruction.opcode.split(".")[0]
    if name in ("LDSM", "STAS"):
        return 4
    if name not in ("LDS", "STS", "LDL", "STL", *_GLOBAL) or "[RZ]" in instruction.text:
        return 0
    return max(1, bytes_per_lane(instruction) // 4)


def l2_bytes(instruction, occupancy):
    """`occupancy` is the share of the seats that have a row. Empty ones cause no traffic."""
    if instruction.opcode.split(".")[0] not in _GLOBAL:
        return 0
    return 32 * bytes_per_lane(instruction) * occupancy


@dataclass
class Warp:
    index: int
    executed: int = 0  # instructions
    ready: float = 0
    scoreboards: list = field(default_factory=lambda: [0] * 8)
    laps: list = field(default_factory=list)  # the cycle at which each ended


class Multiprocessor:
    def __init__(self, trace, warps, occupancy):
        self.trace, self.occupancy = trace, occupancy
        self.warps = [Warp(index) for index in range(warps)]
        self.now = self.memory_free = self.l2_free = self.stores_visible = self.last_sent = 0
        self.pipes_free, self.waiting = defaultdict(int), []
        self.polling = False

    def cycles_per_lap(self):
        # A scheduler stays with a warp for as long as it can.
        schedulers = [self.warps[first::4] for first in range(4)]
        while min(len(warp.laps) for warp in self.warps) < _LAPS:
            for queue in schedulers:
                if warp := next(filter(self._issue, queue), None):
                    queue.insert(0, queue.pop(queue.index(warp)))
            self.now += 1
        return (self.warps[0].laps[_LAPS - 1] - self.warps[0].laps[1]) / (_LAPS - 2)

    def _issue(self, warp):
        """Issues the warp's next instruction, if nothing holds it up."""
        instruction = self.trace[warp.executed % len(self.trace)]
        name, control = instruction.opcode.split(".")[0], instruction.control
        pipe, busy = ("memory", 4) if memory_passes(instruction) else PIPES.get(name, (None, 0))
        awaited = (warp.scoreboards[i] for i in range(6) if control >> 11 + i & 1)
        if max(warp.ready, self.pipes_free[warp.index % 4, pipe], *awaited) > self.now:
            return False
        self.pipes_free[warp.index % 4, pipe] = self.now + busy
        warp.ready, warp.executed = self.now + max(1, control & 15), warp.executed + 1

        written, read = self._complete(instruction, name)
        for scoreboard, done in ((control >> 5 & 7, written), (control >> 8 & 7, read)):
            warp.scoreboards[scoreboard] = max(warp.scoreboards[scoreboard], done)

        following = self.trace[warp.executed % len(self.trace)]
        if name == "BAR" or "TRYWAIT" in instruction.opcode:
            self._meet(warp)
        elif instruction is GRID_WAIT:
            warp.ready, self.polling = self.now + L2_TRIP, True
        elif name == "BRA" and following.address != instruction.address + 16:
            warp.ready += BRANCH
        if warp.executed % len(self.trace) == 0:
            warp.laps.append(self.now)
        return True

    def _complete(self, instruction, name):
        """When its result is written, and when its operands have been read."""
        passes = memory_passes(instruction)
        if not passes:
            return self.now + {"MUFU": RECIPROCAL, "LDGDEPBAR": 0}.get(name, SPECIAL), self.now + 10
        self.memory_free = max(self.memory_free, self.now) + passes
        written = self.memory_free - 1 + SHARED_MEMORY
        if size := l2_bytes(instruction, self.occupancy):
            self.l2_free = max(self.l2_free, self.now) + size / L2_BYTES
            written = max(written, self.l2_free + L2_TRIP)
        if name == "STG" and "STRONG" in instruction.opcode:
            self.last_sent = self.l2_free
        if name in ("STS", "STAS"):
            self.stores_visible = self.memory_free + (BETWEEN_SMS - 2 * BARRIER) * (name == "STAS")
        return written, self.memory_free + 8

    def _meet(self, warp):
        self.waiting.append(warp)
        warp.ready = float("inf")
        if len(self.waiting) == len(self.warps):
            arrived = self.last_sent + GRID_EXCHANGE if self.polling else 0
            for waiter in self.waiting:
                waiter.ready = max(self.now, self.stores_visible, arrived) + BARRIER
            self.waiting.clear()
            self.polling = False
