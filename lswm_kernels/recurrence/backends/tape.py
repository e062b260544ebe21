"""Weight and bias gradients on GPUs: a backward sweep records, and large GEMMs sum afterwards."""

import torch
from torch import Tensor

from lswm_kernels._torch_compat import prefers_composable_kernel
from lswm_kernels.runtime.counts import ceil_div

# A head's gradient is one small tile with a very long sum. Cut into pieces, it fills a GPU.
_TILE = 128
_TILES_IN_FLIGHT = 256
_SHORTEST_PIECE = 512


class Tape:
    """Two contiguous buffers, in which step t of row b has index n = b·T + t.

    errors     [6, H, N, d]   ef, ei, eq, ek, ev, eo
    operands   [5, H, N, d]   u, u·ss(q'), u·ss(k'), u·ss(v'), c

    N is at least B·T. The sweep fills every n < B·T; a held step has zero errors and finite
    operands.
    """

    def __init__(self, saved: Tensor, heads: int, width: int) -> None:
        used = saved.shape[0] * saved.shape[1]
        tiles = heads * ceil_div(width, _TILE) ** 2
        self._pieces = max(1, min(_TILES_IN_FLIGHT // tiles, used // _SHORTEST_PIECE))
        buffer = saved.new_empty(11, heads, used + -used % self._pieces, width)
        buffer[:, :, used:].zero_()
        self.errors, self.operands = buffer[:6], buffer[6:]

    def gradients(self) -> tuple[Tensor, Tensor]:
        """The weight's [H, 6, d, d] and the bias's [H, 6, d], summed in fp32."""
        _, heads, _, width = self.errors.shape
        weight = self.errors.new_empty(heads, 6, width, width, dtype=torch.float32)
        with torch.autocast(weight.device.type, enabled=False):
            self._sum_outer_products(self.errors[:1], self.operands[:1], weight[:, :1])
            self._sum_outer_products(self.errors[1:], self.operands, weight[:, 1:])
        return weight, self.errors.sum(2, dtype=torch.float32).transpose(0, 1).contiguous()

    def _sum_outer_products(self, errors: Tensor, operands: Tensor, total: Tensor) -> None:
        matrices, heads, length, width = errors.shape
        left = errors.view(-1, length // self._pieces, width).mT
        right = operands.view(-1, length // self._pieces, width)
        if _sums_in_fp32(left):
            products = torch.bmm(left, right, out_dtype=torch.float32)
        else:
            products = torch.bmm(left.float(), right.float())
        pieces = products.view(matrices, heads, self._pieces, width, width)
        torch.sum(pieces, 2, out=total.transpose(0, 1))


def _sums_in_fp32(operand: Tensor) -> bool:
    """Whether `bmm` can multiply 16-bit tensors like this one into fp32."""
    if operand.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        return False
    if prefers_composable_kernel():
        return False
    return operand.is_cuda and operand.dtype != torch.float32
