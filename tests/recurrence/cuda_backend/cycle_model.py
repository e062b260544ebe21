"""Estimates a step's cycles on one SM of an H100, by replaying a time loop's machine code.

It is a model, and no hardware has checked it. It follows the stall counts and scoreboards that
ptxas wrote, the four schedulers with their pipes, shared memory's bandwidth, and barriers. It knows
nothing of L2, and so does not apply to a cooperative grid. The latencies are FlashGPU-Sim's
calibration for an H100.
"""

from collections import defaultdict
from dataclasses import dataclass, field

BARRIER, BRANCH, SHARED_MEMORY, RECIPROCAL, SPECIAL, BETWEEN_SMS = 30, 12, 29, 18, 30, 200
# The cycles for which an instruction keeps its scheduler's pipe busy.
PIPES = {"HMMA": ("tensor", 6), "MUFU": ("special", 8)}
PIPES |= dict.fromkeys(["IMAD", "HADD2", "HFMA2"], ("multiplier", 2))
_LOGIC = "FSEL IADD3 LOP3 PRMT ISETP FSETP F2FP SEL LEA SHF MOV FMNMX PLOP3 VIADD VIMNMX"
PIPES |= dict.fromkeys(_LOGIC.split(), ("logic", 2))
_ITERATIONS = 6


def memory_passes(instruction):
    """The cycles for which it occupies the SM's one path to shared memory and L1."""
    name, *modifiers = instruction.opcode.split(".")
    if name in ("LDSM", "STAS"):
        return 4
    if (
        name not in ("LDS", "STS", "LDG", "STG", "LDGSTS", "LDL", "STL")
        or "[RZ]" in instruction.text
    ):
        return 0
    return 4 if "128" in modifiers else 2 if "64" in modifiers else 1


@dataclass
class Warp:
    index: int
    executed: int = 0  # instructions
    ready: float = 0
    scoreboards: list = field(default_factory=lambda: [0] * 8)
    guarded_barriers: int = 0
    laps: list = field(default_factory=list)  # the cycle at which each ended


class Multiprocessor:
    def __init__(self, loop, warps):
        self.loop, self.warps = loop, [Warp(index) for index in range(warps)]
        self.now = self.memory_free = self.stores_visible = 0
        self.pipes_free, self.waiting = defaultdict(int), []

    def cycles_per_lap(self):
        # A scheduler stays with a warp for as long as it can.
        schedulers = [self.warps[first::4] for first in range(4)]
        while min(len(warp.laps) for warp in self.warps) < _ITERATIONS:
            for queue in schedulers:
                if warp := next(filter(self._issue, queue), None):
                    queue.insert(0, queue.pop(queue.index(warp)))
            self.now += 1
        return (self.warps[0].laps[_ITERATIONS - 1] - self.warps[0].laps[1]) / (_ITERATIONS - 2)

    def _issue(self, warp):
        """Issues the warp's next instruction, if nothing holds it up."""
        instruction = self.loop[warp.executed % len(self.loop)]
        name, control, passes = (
            instruction.opcode.split(".")[0],
            instruction.control,
            memory_passes(instruction),
        )
        pipe, busy = ("memory", 4) if passes else PIPES.get(name, (None, 0))
        awaited = (warp.scoreboards[i] for i in range(6) if control >> 11 + i & 1)
        if max(warp.ready, self.pipes_free[warp.index % 4, pipe], *awaited) > self.now:
            return False
        self.pipes_free[warp.index % 4, pipe] = self.now + busy
        warp.ready, warp.executed = self.now + max(1, control & 15), warp.executed + 1

        written = self.now + {"MUFU": RECIPROCAL, "LDGDEPBAR": 0}.get(name, SPECIAL)
        read = self.now + 10
        if passes:
            self.memory_free = max(self.memory_free, self.now) + passes
            written, read = self.memory_free - 1 + SHARED_MEMORY, self.memory_free + 8
        if name in ("STS", "STAS"):
            self.stores_visible = self.memory_free + (BETWEEN_SMS - 2 * BARRIER) * (name == "STAS")
        for scoreboard, done in ((control >> 5 & 7, written), (control >> 8 & 7, read)):
            warp.scoreboards[scoreboard] = max(warp.scoreboards[scoreboard], done)

        if name == "BAR" or "TRYWAIT" in instruction.opcode:
            self._meet(warp, guarded=name == "BAR" and instruction.text.startswith("@"))
        if warp.executed % len(self.loop) == 0:
            warp.ready += BRANCH
            warp.laps.append(self.now)
        return True

    def _meet(self, warp, guarded):
        # Guarded barriers come in pairs. A scheduler's second warp takes the first of a pair.
        warp.guarded_barriers += guarded
        if guarded and warp.guarded_barriers % 2 != warp.index // 4:
            return
        self.waiting.append(warp)
        warp.ready = float("inf")
        if len(self.waiting) == len(self.warps):
            for waiter in self.waiting:
                waiter.ready = max(self.now, self.stores_visible) + BARRIER
            self.waiting.clear()
