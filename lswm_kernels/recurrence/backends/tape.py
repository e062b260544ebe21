"""Weight and bias gradients on GPUs: a backward sweep records, and large GEMMs sum afterwards."""

import torch
from torch import Tensor

from lswm_kernels.recurrence.backends.contract import Backward
from lswm_kernels.runtime import ceil_div

# A head's gradient is a small matrix with a very long sum. Cut into pieces, it fills a GPU.
_CORNER = 128  # the side of the square that one block of a GEMM computes
_CORNERS_IN_FLIGHT = 256
_SHORTEST_PIECE = 512


class Tape:
    """Eleven planes [H, N, d], in which step t of row b has index n = b·T + t.

    The first six are the deltas: the loss's gradients by the results of Wf, Wi, Wq, Wk, Wv and Wo.
    The other five are those matrices' operands: u, u·ss(q), u·ss(k), u·ss(v) and c. In float16
    the last is c's signed square root, as in `saved`.

    N is at least B·T. The sweep fills every n < B·T, with zeros where a step is held.
    """

    def __init__(self, saved: Tensor, heads: int, width: int) -> None:
        used = saved.shape[0] * saved.shape[1]
        corners = heads * ceil_div(width, _CORNER) ** 2
        self._pieces = max(1, min(_CORNERS_IN_FLIGHT // corners, used // _SHORTEST_PIECE))
        self.planes = saved.new_empty(11, heads, used + -used % self._pieces, width)
        if used % self._pieces:
            self.planes[:, :, used:].zero_()

    def gradients(self, call: Backward) -> tuple[Tensor, Tensor]:
        """The weight's and the bias's, summed in fp32. The tape may be wider than the call."""
        (_, heads, _, padded), width = self.planes.shape, call.sizes.width
        deltas, operands = self.planes[:6], self.planes[6:]
        weight = deltas.new_empty(heads, 6, padded, padded, dtype=torch.float32)
        scale = _from_roots(operands[-1]) if operands.dtype == torch.float16 else None
        with torch.autocast(weight.device.type, enabled=False):
            self._sum_outer_products(deltas[:1], operands[:1], weight[:, :1])
            self._sum_outer_products(deltas[1:], operands, weight[:, 1:])
        if scale is not None:
            weight[:, 5] *= scale
        bias = deltas.sum(2, dtype=torch.float32).transpose(0, 1)
        if padded > width:
            weight, bias = weight[..., :width, :width], bias[..., :width]
        return weight.contiguous().view_as(call.weight), bias.contiguous().view_as(call.bias)

    def _sum_outer_products(self, deltas: Tensor, operands: Tensor, total: Tensor) -> None:
        matrices, heads, length, width = deltas.shape
        left = deltas.view(-1, length // self._pieces, width).mT
        right = operands.view(-1, length // self._pieces, width)
        if _sums_in_fp32(left):
            products = torch.bmm(left, right, out_dtype=torch.float32)
        else:
            products = torch.bmm(left.float(), right.float())
        pieces = products.view(matrices, heads, self._pieces, width, width)
        torch.sum(pieces, 2, out=total.transpose(0, 1))


def _from_roots(plane: Tensor) -> Tensor:
    """Turns c's roots into c / scale, and returns that scale [H, 1, d], which avoids overflow."""
    root_scale = (plane.abs().amax(1, keepdim=True).float() / 128).clamp_(min=1)
    roots = plane / root_scale
    plane.copy_(roots.mul_(roots.abs()))
    return root_scale.square_()


def _sums_in_fp32(operand: Tensor) -> bool:
    """Whether `bmm` can multiply 16-bit tensors like this one into fp32."""
    if operand.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        return False
    if str(torch.backends.cuda.preferred_blas_library()).endswith(".Ck"):  # AMD's Composable Kernel
        return False
    return operand.is_cuda and operand.dtype != torch.float32
