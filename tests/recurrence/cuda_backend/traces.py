"""The order in which a warp runs a time loop's instructions, in a step in mid-sweep."""

from tests.harness.cuda_compile import Instruction, mix

# Stands for the time in which a grid polls for operands. Its control bits name no scoreboard.
GRID_WAIT = Instruction(None, "GRID_WAIT", "", 0x7E1)
# The code that fences, sets the first state, or multiplies again because an operand came late.
_SKIPPED = {"MEMBAR", "STS"}


def target(branch):
    return int(branch.text.split()[-1], 16)


def of_cluster(loop):
    """A wait for other SMs sleeps in its first try, and then jumps over the further ones."""
    trace, resume, waited = [], 0, False
    for instruction in loop:
        if instruction.address < resume:
            continue
        trace.append(instruction)
        if waited and instruction.opcode == "BRA":
            resume, waited = target(instruction), False
        waited |= "TRYWAIT" in instruction.opcode
    return trace


def of_grid(loop, turns):
    """Each phase is a loop over turns. Those find the next turn's operands at the first glance.

    With two turns that is unlikely, so there each of them waits as a phase without turns does.
    """
    index_of = {instruction.address: i for i, instruction in enumerate(loop)}
    jumps = {i: index_of.get(target(at)) for i, at in enumerate(loop) if at.opcode == "BRA"}
    latches = [i for i, to in jumps.items() if to and to < i and mix(loop[to:i])["HMMA"]]
    trace, i, turn = [], 0, 1
    while i < len(loop):
        instruction, to = loop[i], jumps.get(i)
        trace.append(instruction)
        skipped = mix(loop[i + 1 : to]) if to else {}
        polls = to and any(i < (jumps.get(j) or 0) < j for j in range(i + 1, to))
        if i in latches:
            i, turn = (to, turn + 1) if turn < turns else (i + 1, 1)
        elif to and to > i and (polls or skipped.keys() & _SKIPPED):
            trace += [GRID_WAIT] * (polls and turns <= 2 and not skipped.keys() & _SKIPPED)
            i = to
        else:
            i += 1
    return trace
