"""Reads a kernel's PTX into the listing that executor.cpp decodes."""

import heapq
import re
from collections import ChainMap, defaultdict
from pathlib import PurePath
from typing import NamedTuple

import torch

SPECIAL = ("%tid.x", "%laneid", "%ctaid.x", "%nctaid.x", "%ctaid.y")
_SHARED_BASE = 1024
_STATEMENT = re.compile(r"\s*(?:([{}])|([$\w]+):(?!:)|\.loc\s+(.*)|([^;]*);)")
_ADDRESS = re.compile(r"\[\s*([^\s\]+]+)\s*(?:\+\s*([^\s\]]+))?\s*\]")


class ExecutionError(AssertionError):
    """A kernel or its launch did something that a GPU forbids, or that is not implemented."""


class Statement(NamedTuple):
    opcode: str
    guard: str  # a predicate, or ""
    negated: bool
    operands: list  # names and literals, with vectors and addresses flattened
    text: str


class Kernel:
    def __init__(self, ptx, name):
        ptx = re.sub(r"//.*", "", ptx)
        entry = re.search(rf"\.entry {name}\((.*?)\)([^{{]*)\{{", ptx, re.DOTALL)
        self._symbols = dict.fromkeys(
            re.findall(r"\.extern \.shared .* (\S+)\[\]", ptx), _SHARED_BASE
        )
        self._read_parameters(entry[1])
        self._read_tables(ptx)
        bound = re.search(r"\.(?:max|req)ntid (\d+)", entry[2])
        self.most_threads = int(bound[1]) if bound else 1024
        statements = list(self._statements(ptx, entry.end()))
        slots = self._allocate(statements)
        self.registers = max(slots.values()) + 1
        self.constants = {0: 0}  # value -> index; an operand that is missing reads the first

        def slot(name):
            return slots[name] if name in slots else ~self._constant(name)

        self.listing = "\n".join(
            f"{s.opcode} {slots[s.guard] if s.guard else -1} {int(not s.negated)} "
            f"{' '.join(str(slot(name)) for name in s.operands)} ;{s.text}"
            for s in statements
        )

    def _read_parameters(self, declarations):
        """Each starts at a multiple of 16 bytes."""
        self.parameter_sizes = []
        pattern = r"\.[bufs](\d+)[^,]* (\w+_param_\d+)(?:\[(\d+)\])?"
        for bits, name, count in re.findall(pattern, declarations):
            self._symbols[name] = sum(size + -size % 16 for size in self.parameter_sizes)
            self.parameter_sizes.append(int(bits) // 8 * int(count or 1))

    def _read_tables(self, ptx):
        self.tables = []
        for name, size, values in re.findall(r"\.global .*\.b8 (\S+)\[(\d+)\] = \{(.*)\}", ptx):
            data = [*map(int, values.split(","))]
            self.tables.append(
                torch.tensor(data + [0] * (int(size) - len(data)), dtype=torch.uint8)
            )
            self._symbols[name] = self.tables[-1].data_ptr()

    def _statements(self, ptx, at):
        """A name that is declared within inner braces gets a suffix that makes it unique."""
        files = {n: PurePath(path).name for n, path in re.findall(r'\.file\s+(\d+) "(.*?)"', ptx)}
        scope, place, count = ChainMap(), "", 0
        self._labels, self._prefixes = {}, set()
        while True:
            found = _STATEMENT.match(ptx, at)
            at, (brace, label, location, text) = found.end(), found.groups()
            if brace == "}" and len(scope.maps) == 1:
                return
            if brace:
                scope = scope.new_child() if brace == "{" else scope.parents
                inner = ptx[at : ptx.index("}", at)] if brace == "{" else ""
                scope.update({name: f"{name}@{at}" for name in re.findall(r"(\w+):(?!:)", inner)})
            elif label:
                self._labels[scope.get(label, label)] = count
            elif location:  # innermost first: the line itself, and the one that it is inlined at
                pairs = re.findall(r"(?:^|inlined_at )(\d+) (\d+)", location)
                place = " from ".join(f"{files[file]}:{line}" for file, line in pairs)
            elif text.startswith(".reg"):
                for name in re.findall(r"(?<![.\w<])[%a-z_]\w*<?", text):
                    self._prefixes.add(name.rstrip("<"))
                    scope[name] = f"{name}@{at}"
            elif text and not text.startswith(".pragma"):
                yield _statement(" ".join(text.split()), scope, place)
                count += 1

    def _allocate(self, statements):
        """Registers that live within one basic block share slots, which keeps a warp in cache."""
        starts, uses, block = set(self._labels.values()), defaultdict(list), 0
        for pc, s in enumerate(statements):
            block += pc in starts
            for name in (s.guard, *s.operands):
                uses[name].append((pc, block))
            block += s.opcode.startswith("bra")
        slots = {name: slot for slot, name in enumerate((*SPECIAL, "_"))}
        local, ending, free, count = [], [], [], len(slots)
        for name, places in uses.items():  # in order of first use
            if (
                name.partition("@")[0] in self._prefixes
                or name.rstrip("0123456789") in self._prefixes
            ):
                if places[0][1] == places[-1][1]:
                    local.append(name)
                else:
                    slots[name], count = count, count + 1
        for name in local:
            while ending and ending[0][0] < uses[name][0][0]:
                free.append(heapq.heappop(ending)[1])
            slots[name], count = (free.pop(), count) if free else (count, count + 1)
            heapq.heappush(ending, (uses[name][-1][0], slots[name]))
        return slots

    def _constant(self, name):
        value = self._labels.get(name, self._symbols.get(name))
        if value is None and not re.fullmatch(r"-?\d+U?|0[fx][\dA-F]+U?", name, re.IGNORECASE):
            raise ExecutionError(f"unknown operand: {name}")
        if value is None:
            value = int(re.sub("^0[fF]", "0x", name).rstrip("U"), 0)
        return self.constants.setdefault(value % 2**64, len(self.constants))


def _statement(text, scope, place):
    negated, guard, opcode, rest = re.match(r"(?:@(!?)(\S+) )?([^\s{]+) ?(.*)", text).groups("")
    if opcode.startswith("mov") and "{" in rest:
        opcode = opcode.replace("mov", "unpack" if rest.startswith("{") else "pack")
    flat = _ADDRESS.sub(lambda address: f"{address[1]}, {address[2] or 0}", rest)
    operands = [scope.get(name, name) for name in re.findall(r"[^\s,{}|]+", flat)]
    return Statement(
        opcode, scope.get(guard, guard), bool(negated), operands, f"`{text}` at {place}"
    )
