"""The order in which a warp runs a time loop's instructions, in a step in mid-sweep."""

from tests.harness.cuda_compile import Instruction, mix

# Stands for the time in which a grid's barrier goes round L2. Its control bits name no scoreboard.
GRID_WAIT = Instruction(None, "GRID_WAIT", "", 0x7E1)
# The code that polls the barrier, arrives at it, or sets the first state.
_SKIPPED = {"CCTL", "MEMBAR", "STS"}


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
    """Each phase is a loop over turns. The last of them loads nothing for a next one."""
    index_of = {instruction.address: i for i, instruction in enumerate(loop)}
    jumps = {i: index_of.get(target(at)) for i, at in enumerate(loop) if at.opcode == "BRA"}
    latches = [i for i, to in jumps.items() if to and to < i and mix(loop[to:i])["HMMA"]]
    trace, i, turn = [], 0, 1
    while i < len(loop):
        instruction, to = loop[i], jumps.get(i)
        if turn < turns or not is_next_turns_operand(instruction):
            trace.append(instruction)
        skipped = mix(loop[i + 1 : to]) if to else {}
        if i in latches:
            i, turn = (to, turn + 1) if turn < turns else (i + 1, 1)
        elif to and to > i and skipped.keys() & _SKIPPED:
            trace += [GRID_WAIT] * ("CCTL" in skipped)
            i = to
        else:
            i += 1
    return trace


def is_next_turns_operand(instruction):
    return instruction.opcode.startswith("LDG.E.128") and instruction.text.startswith("@")
