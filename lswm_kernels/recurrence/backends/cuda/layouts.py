"""The two ways in which a team shares out one head: csrc/cuda/recurrence/{cluster,grid}.

A team is the threads that run one job, and a job is all steps of a few rows of one head. A tile is
the weights of one `mma`; each takes 4 registers of every thread in a warp, or 16 bytes of shared
memory for each.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch

Defines = tuple[tuple[str, int | str], ...]

# Registers that a sweep needs beside its tiles, found by compiling: with fewer, its loop spills.
# Each entry is for the forward, then the backward; without, then with control or clipping.
_CLUSTER_REGISTERS = {
    # fp32, octets, features
    (False, 1, 1): ((71, 71), (79, 95)),
    (False, 1, 2): ((91, 103), (103, 119)),
    (False, 2, 1): ((63, 67), (71, 91)),
    (False, 2, 2): ((83, 99), (83, 99)),
    (True, 1, 1): ((71, 79), (95, 111)),
    (True, 2, 1): ((71, 79), (95, 111)),
    (True, 2, 2): ((111, 127), (135, 151)),
}
# For fp32 and features: the forward, then the backward. The operands in flight come on top.
_GRID_REGISTERS = {(False, 1): (55, 63), (False, 2): (95, 111), (True, 1): (87, 103)}
_STREAMING_REGISTERS = 24  # for tiles that stay in L2 to arrive in


@dataclass(frozen=True)
class ClusterLayout:
    """One block or one cluster holds the weights, and operands never leave shared memory."""

    dtype: torch.dtype
    width: int  # padded
    octets: int  # groups of eight output features, per warp
    features: int  # per thread
    blocks: int

    folder: ClassVar = "cluster"
    cooperative: ClassVar = False
    takes_turns: ClassVar = False

    @property
    def bands(self) -> int:
        return 6 if self.dtype == torch.float32 else 3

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
        return mailboxes + (5 + backward) * (4 * self.seats * (whole + parts) + 16)

    def working_registers(self, backward: bool, options: bool) -> int:
        if self.tiles <= 24:
            return 0
        fp32 = self.dtype == torch.float32
        needed = _CLUSTER_REGISTERS[fp32, self.octets, self.features][backward][options]
        return needed + _STREAMING_REGISTERS * (self.tiles > 48)


@dataclass(frozen=True)
class GridLayout:
    """Many blocks of a cooperative launch hold the weights, and operands go through L2."""

    dtype: torch.dtype
    width: int  # padded
    block_features: int  # outputs that one block computes
    seats: int  # the most rows of a turn
    takes_turns: bool = False

    folder: ClassVar = "grid"
    cooperative: ClassVar = True
    threads: ClassVar = 256
    scales: ClassVar = 0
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
        return 6 * self.block_features * self.width * self.dtype.itemsize // (16 * self.threads)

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
        return self.seats * self.width * self.dtype.itemsize

    def team_bytes(self, backward: bool) -> int:
        """The size of `Team::Shared`: fp32 partial sums from each of eight warps."""
        return 8 * self.seats * self.block_features * 4

    def working_registers(self, backward: bool, options: bool) -> int:
        return _GRID_REGISTERS[self.dtype == torch.float32, self.features][backward]


Layout = ClusterLayout | GridLayout
