"""A barrier for the programs of one team, which cannot hang."""

import triton
import triton.language as tl

COUNTER_STRIDE = tl.constexpr(16)  # each team's counter has a cache line to itself
ROUND = tl.constexpr(2**16)  # what a whole team adds to its counter at one barrier
ABANDONED = tl.constexpr(2**62)
# A poll is a round trip to L2, so this is about half a minute. Polls are counted, not time,
# because they stop while the GPU runs another process.
PATIENCE = tl.constexpr(2**26)


@triton.constexpr_function
def _releases_only_own_stores():
    """On AMD's CDNA a barrier does not wait for stores, and a release covers only its wave's."""
    return str(tl.target_info.current_target().arch).startswith("gfx9")


@triton.jit
def meet(counters, team, parts, POLLS: tl.constexpr):
    """Returns once every thread of the team can read what any of them has stored.

    The team's counter is an int64 that starts at zero. A program that polls POLLS times in vain
    raises it to ABANDONED, which opens this barrier and all later ones for the whole team: the
    kernel ends, and the assertion that follows it on the stream fails. A team of one program
    needs no `counters`.
    """
    if counters is not None and _releases_only_own_stores():
        tl.inline_asm_elementwise(
            "s_waitcnt vmcnt(0)", "=v,~{memory}", [], tl.int32, is_pure=False, pack=1
        )
    # One thread performs the atomics. This puts the other threads' stores before its release.
    tl.debug_barrier()
    if counters is not None:
        counter = counters + team * COUNTER_STRIDE
        # The first program tops the sum up to a power of two, which saves a 64-bit division.
        share = tl.where(tl.program_id(0) == team * parts, ROUND + 1 - parts, 1)
        before = tl.atomic_add(counter, share, sem="acq_rel")
        arrived, everyone = before + share, tl.minimum((before | (ROUND - 1)) + 1, ABANDONED)
        polls = 0
        while arrived < everyone and polls < POLLS:
            arrived = tl.atomic_add(counter, 0, sem="acquire")  # compiles to a load
            polls += 1
        if arrived < everyone:
            tl.atomic_max(counter, ABANDONED, sem="relaxed")
        # And this puts the other threads' loads after its acquire.
        tl.debug_barrier()
