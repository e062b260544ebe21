"""The published model: embedding, recurrence, and a LayerNorm of the last h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lswm_kernels._core.checks import check_count, check_tensor
from lswm_kernels._core.constants import Entries, WithConstants
from lswm_kernels._core.lengths import lengths_tensor, padding_mask, upload
from lswm_kernels.recurrence import migrations
from lswm_kernels.recurrence.layers.lswm import LSWM

_PUBLISHED: dict[str, Any] = {
    "init": "published",
    "residual": False,
    "input_limit": None,
    "output_gain": 1,
}


class LSWMEncoder(WithConstants):
    """The published model: an embedding, an `LSWM`, and a `LayerNorm` of the last h.

    `load_state_dict` also takes checkpoints of the LSWM author's own class.

    Args:
        vocab_size: the number of distinct tokens.
        d_model: the width of the embedding, the recurrence and the result.
        **layer_options: passed to `LSWM`. Unlike there, the defaults are `init="published"`,
            `residual=False` and `input_limit=None`, and no `init` brings an output gain.
    """

    def __init__(self, vocab_size: int, d_model: int, **layer_options: Any) -> None:
        super().__init__()
        check_count("vocab_size", vocab_size)
        check_count("d_model", d_model)
        factory = {name: layer_options.get(name) for name in ("device", "dtype")}
        self.embedding = nn.Embedding(vocab_size, d_model, **factory)  # type: ignore[arg-type]
        self.lswm = LSWM(d_model, d_model, **(_PUBLISHED | layer_options))
        self.norm = nn.LayerNorm(d_model, **factory)  # type: ignore[arg-type]

    def forward(
        self,
        tokens: Tensor,
        lengths: Tensor | Sequence[int] | None = None,
        resets: Tensor | None = None,
    ) -> Tensor:
        """Maps tokens [B, T] to [B, d_model]. With two directions, their last h are added.

        `lengths` and `resets` are as in `lswm`. Past its length a row may hold any integers.
        """
        rows_axis = 0 if self.lswm.batch_first else 1
        check_tensor("tokens", tokens, "TB" if rows_axis else "BT", (torch.int64, torch.int32))
        if lengths is not None:
            lengths = lengths_tensor(lengths, tokens.shape[rows_axis])
            padding = padding_mask(upload(lengths, tokens.device), tokens.shape[1 - rows_axis])
            tokens = tokens.masked_fill(padding.movedim(0, rows_axis), 0)
        embedded = self.embedding(tokens)
        _, state = self.lswm(embedded, lengths=lengths, resets=resets)
        h = state.h[-2:].sum(0) if self.lswm.bidirectional else state.h[-1]
        return self.norm(h.to(embedded.dtype))

    def _migrate(self, entries: Entries, metadata: dict[str, Any]) -> None:
        migrations.migrate_encoder(entries)
