"""The two ways in which a team shares out one head: csrc/cuda/recurrence/{cluster,grid}.

A team is the threads that run one job, and a job is all steps of a few rows of one head. A tile is
the weights of one `mma`; each takes 4 registers of every thread in a warp, or 16 bytes of shared
memory for each.
"""

from dataclasses import dataclass
from typing import ClassVar, Final, Literal

import torch

Defines = tuple[tuple[str, int | str], ...]

# How a sweep multiplies. With TF32, its tensors are fp32, and its weights and operands scaled f16.
Precision = torch.dtype | Literal["tf32"]
TF32: Final = "tf32"

# Registers that a sweep needs beside its tiles, found by compiling: with fewer, its loop spills.
# Each entry is for the forward, then the backward; without, then with any option.
_CLUSTER_REGISTERS = {
    # fp32 tensors, octets, features
    (False, 1, 1): ((71, 71), (79, 95)),
    (False, 1, 2): ((91, 103), (103, 119)),
    (False, 2, 1): ((63, 71), (71, 95)),
    (False, 2, 2): ((83, 99), (83, 107)),
    (True, 1, 1): ((71, 79), (95, 111)),
    (True, 2, 1): ((71, 79), (95, 111)),
    (True, 2, 2): ((111, 127), (135, 151)),
}
# For fp32 and features: the forward, then the backward. The operands in flight come on top.
_GRID_REGISTERS = {(False, 1): (55, 63), (False, 2): (95, 111), (True, 1): (87, 103)}
_TF32_GRID_REGISTERS = ((79, 83), (95, 103))  # as for a cluster
_STREAMING_REGISTERS = 24  # for tiles that stay in L2 to arrive in


@dataclass(frozen=True)
class _Layout:
    precision: Precision
    width: int  # padded

    @property
    def dtype(self) -> torch.dtype:
        """Of the sweep's tensors."""
        return torch.float32 if isinstance(self.precision, str) else self.precision

    @property
    def itemsize(self) -> int:
        """Of a weight on chip."""
        return 2 if self.precision == TF32 else self.dtype.itemsize


@dataclass(frozen=True)
class ClusterLayout(_Layout):
    """One block or one cluster holds the weights, and operands never leave shared memory."""

    octets: int  # groups of eight output features, per warp
    features: int  # per thread
    blocks: int

    folder: ClassVar = "cluster"
    cooperative: ClassVar = False
    takes_turns: ClassVar = False

    @property
    def bands(self) -> int:
        return 6 if self.precision == torch.float32 else 3

    @property
    def tiles(self) -> int:
        """Per warp."""
        return self.width // 16 * self.bands * self.octets

    @property
    def threads(self) -> int:
        """Per block."""
        return self.width // (8 * self.octets) * 32 // self.blocks

    @property
    def seats(self) -> int:
        """The most rows of a job."""
        return 4 * self.features // self.octets

    @property
    def blocks_per_sm(self) -> int:
        """Few tiles leave registers for more blocks."""
        if self.blocks > 1:
            return 1
        registers_per_thread = 128 if self.tiles <= 12 and self.dtype != torch.float32 else 256
        return 2**16 // (registers_per_thread * self.threads)

    @property
    def tile_defines(self) -> Defines:
        return ("OCTETS", self.octets), ("COUPLED", self.seats == 8)

    @property
    def pack_shape(self) -> tuple[int, int]:
        """Blocks for each head, and threads."""
        return self.width // 8, 32 * self.bands

    @property
    def scales(self) -> int:
        """Of each head's weights."""
        return 6 * self.width if self.dtype == torch.float32 else 0

    def team_bytes(self, backward: bool) -> int:
        """The size of `Team::Shared`."""
        if self.seats == 8:
            return 2 * 16 + (5 + backward) * 8 * (2 * self.width + 16) + 16 * self.threads
        mailboxes = 3 * 16  # with an unused `swapped`
        if self.dtype != torch.float32:
            return mailboxes + 3 * 16 * self.width
        whole, parts = self.width + 8 * self.octets, self.width + 8
        operands, bands = 5 + backward, 3 if self.precision == TF32 else 5 + backward
        return mailboxes + 4 * self.seats * (operands * whole + bands * parts) + 16 * operands

    def working_registers(self, backward: bool, options: bool) -> int:
        if self.tiles <= 24:
            return 0
        fp32 = self.dtype == torch.float32
        needed = _CLUSTER_REGISTERS[fp32, self.octets, self.features][backward][options]
        return needed + _STREAMING_REGISTERS * (self.tiles > 48)


@dataclass(frozen=True)
class GridLayout(_Layout):
    """Many blocks of a cooperative launch hold the weights, and operands go through L2."""

    block_features: int  # outputs that one block computes
    seats: int  # the most rows of a turn
    takes_turns: bool = False

    folder: ClassVar = "grid"
    cooperative: ClassVar = True
    threads: ClassVar = 256
    blocks_per_sm: ClassVar = 1

    @property
    def blocks(self) -> int:
        return self.width // self.block_features

    @property
    def features(self) -> int:
        """Per thread."""
        return max(1, self.block_features * self.seats // self.threads)

    @property
    def tiles(self) -> int:
        """Per warp."""
        return 6 * self.block_features * self.width * self.itemsize // (16 * self.threads)

    @property
    def tile_defines(self) -> Defines:
        return (("BLOCK_FEATURES", self.block_features),)

    @property
    def pack_shape(self) -> tuple[int, int]:
        """Blocks for each head, and threads."""
        return 2 * self.width // 16, self.threads

    @property
    def buffer_words(self) -> int:
        """`kBufferWords` in grid/ring.cuh: the operands of one turn of one phase."""
        scales = 4 * self.blocks * self.seats + 32 if self.precision == TF32 else 0
        return self.seats * self.width * self.itemsize + scales

    @property
    def scales(self) -> int:
        """Of each head's weights: for 16 outputs, in each of two phases and eight warps."""
        return self.width if self.precision == TF32 else 0

    def team_bytes(self, backward: bool) -> int:
        """The size of `Team::Shared`: fp32 partial sums from each of eight warps."""
        return 8 * self.seats * self.block_features * 4

    def working_registers(self, backward: bool, options: bool) -> int:
        if self.precision == TF32:
            return _TF32_GRID_REGISTERS[backward][options]
        needed = _GRID_REGISTERS[self.dtype == torch.float32, self.features][backward]
        more = 12 if self.takes_turns else 8 if self.dtype == torch.float32 and backward else 0
        return needed + more * options  # which may leave up to three tiles in L2


Layout = ClusterLayout | GridLayout
