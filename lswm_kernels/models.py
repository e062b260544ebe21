"""Whole models: a residual block around any of the layers, and a language model of such blocks."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lswm_kernels import LSWM, H3Conv, LongConv
from lswm_kernels._core.checks import check_choice, check_count, check_tensor
from lswm_kernels._core.decoder import Decoder, Slots, refuse_dtensor, without_paused
from lswm_kernels._core.decoder_weights import copied, frozen
from lswm_kernels._core.lengths import Lengths, checked_lengths, padding_mask, upload
from lswm_kernels._core.tensors import is_split, widened

__all__ = ["Block", "LanguageDecoder", "LanguageModel"]

MIXERS = ("lswm", "longconv", "h3")
_TOKENS = (torch.int64, torch.int32)


class Block(nn.Module):
    """Adds `mixer(norm(x))` to x, and then an MLP of the normalised sum.

    Args:
        mixer: An `LSWM`, `LongConv` or `H3Conv` whose output is as wide as its input.
        mlp_ratio: The MLP's hidden width over the block's. 0 leaves the MLP out.
    """

    def __init__(self, mixer: LSWM | LongConv | H3Conv, mlp_ratio: float = 2) -> None:
        super().__init__()
        if not isinstance(mixer, (LSWM, LongConv, H3Conv)):
            raise TypeError(
                f"mixer must be an LSWM, LongConv or H3Conv, got {type(mixer).__name__}"
            )
        if not mlp_ratio >= 0:
            raise ValueError(f"mlp_ratio must be at least 0, got {mlp_ratio}")
        self.width = width = mixer.input_size if isinstance(mixer, LSWM) else mixer.d_model
        if isinstance(mixer, LSWM) and not (
            mixer.batch_first and mixer.hidden_size * (1 + mixer.bidirectional) == width
        ):
            raise ValueError(
                "a block needs an LSWM with batch_first=True, whose output is as wide as its "
                f"input, got LSWM({mixer.extra_repr()})"
            )
        like, hidden = next(mixer.parameters()), round(mlp_ratio * width)
        factory: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
        self.norm, self.mixer = nn.LayerNorm(width, **factory), mixer
        self.mlp = None
        if hidden:
            self.mlp = nn.Sequential(
                nn.LayerNorm(width, **factory),
                nn.Linear(width, hidden, **factory),
                nn.GELU(),
                nn.Linear(hidden, width, **factory),
            )

    def forward(self, x: Tensor, lengths: Lengths = None, resets: Tensor | None = None) -> Tensor:
        """Maps [B, T, width] to the same. `lengths` and `resets` go to the mixer.

        Padding must be finite. It affects no other position, and its own outputs mean nothing.
        """
        check_tensor("x", x, ("B", "T", self.width))
        mixed = self.mixer(_at_each_position(self.norm, x), lengths=lengths, resets=resets)
        x = x + (mixed[0] if isinstance(mixed, tuple) else mixed)
        return x if self.mlp is None else x + _at_each_position(self.mlp, x)

    def decoder(self, slots: int) -> Decoder:
        """As the mixer's `decoder`, for the whole block."""
        return BlocksDecoder([self], slots)


class LanguageModel(nn.Module):
    """A causal language model: an embedding, blocks, a `LayerNorm` and a linear head.

    Train it on `parameter_groups(model)`, which keeps weight decay off the convolutions' kernels.

    Args:
        vocab_size: The number of distinct tokens.
        width: The features at each position.
        mixers: "lswm", "longconv" or "h3" for each block.
        max_len: The length of the convolutions' kernels. The input may be shorter or longer.
        heads: Of each `LSWM`.
        mlp_ratio: As in `Block`.
        backend: Passed to each mixer.
    """

    def __init__(
        self,
        vocab_size: int,
        width: int,
        mixers: Sequence[str],
        max_len: int = 2048,
        *,
        heads: int = 1,
        mlp_ratio: float = 2,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        check_count("vocab_size", vocab_size)
        check_count("width", width)
        if isinstance(mixers, str) or not mixers:
            raise ValueError(f"mixers must be a list with a name for each block, got {mixers!r}")
        for name in mixers:
            check_choice("each of mixers", name, MIXERS)

        def mixer(name: str) -> LSWM | LongConv | H3Conv:
            if name == "lswm":
                return LSWM(width, heads=heads, backend=backend)
            return (LongConv if name == "longconv" else H3Conv)(width, max_len, backend=backend)

        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks: Any = nn.ModuleList(Block(mixer(name), mlp_ratio) for name in mixers)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab_size)

    def forward(
        self, tokens: Tensor, lengths: Lengths = None, resets: Tensor | None = None
    ) -> Tensor:
        """Returns the logits of each position's next token, [B, T, vocab_size].

        Args:
            tokens: [B, T]. A DTensor that is split by time gives logits that are split likewise.
            lengths: [B], for rows that are padded on the right with any valid token.
            resets: [B, T] booleans, true where a packed document starts.
        """
        check_tensor("tokens", tokens, ("B", "T"), _TOKENS)
        x = _at_each_position(self.embedding, tokens)
        for block in self.blocks:
            x = block(x, lengths, resets)
        return _at_each_position(self.head, _at_each_position(self.norm, x))

    def decoder(self, slots: int) -> "LanguageDecoder":
        """For generation, with a copy of the weights as they are now."""
        head = nn.Sequential(self.norm, self.head)
        return LanguageDecoder(self.embedding, BlocksDecoder(self.blocks, slots), head)


def _at_each_position(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)`, which each process computes for its own stretch if x is split by time."""
    if not is_split(x, 1):
        return module(x)
    from lswm_kernels._core.sharding import LayerShares

    shares = LayerShares(x, module)
    with shares.local_weights():
        return shares.sequence(module(shares.x))


class BlocksDecoder(Decoder):
    """Some blocks, one after another."""

    def __init__(self, blocks: Iterable[Block], slots: int) -> None:
        blocks = list(blocks)
        super().__init__(slots, blocks[0].width, copied(blocks[0].norm.weight))
        self.mixers: Any = nn.ModuleList(block.mixer.decoder(slots) for block in blocks)
        self.norms = nn.ModuleList(frozen(block.norm) for block in blocks)
        self.mlps = nn.ModuleList(None if b.mlp is None else frozen(b.mlp) for b in blocks)  # type: ignore[misc]

    def _through(self, x: Tensor, mix: Callable[[Any, Tensor], Tensor]) -> Tensor:
        for norm, mixer, mlp in zip(self.norms, self.mixers, self.mlps, strict=True):
            x = x + mix(mixer, norm(x))
            x = x if mlp is None else x + mlp(x)
        return x

    def _step(self, x_t: Tensor, active: Tensor | None) -> Tensor:
        return without_paused(self._through(x_t, lambda mixer, x: mixer(x, active)), active)

    def _prefill(
        self, x: Tensor, slots: list[int], lengths: list[int], padding: Tensor | None
    ) -> Tensor:
        given = None if padding is None else lengths
        return self._through(x, lambda mixer, x: mixer.prefill(x, given, slots))

    def _reset(self, slots: list[int]) -> None:
        for mixer in self.mixers:
            mixer.reset(slots)

    def _copy(self, moves: dict[int, int]) -> None:
        for mixer in self.mixers:
            mixer.reorder([moves.get(slot, slot) for slot in range(self.slots)])


class LanguageDecoder(nn.Module):
    """A `Decoder` that takes tokens and gives logits. `LanguageModel.decoder` makes one.

    A paused slot's token, and any token past a row's length, may be any integer.
    """

    def __init__(self, embedding: nn.Module, body: Decoder, head: nn.Module) -> None:
        super().__init__()
        self.embedding, self.body, self.head = frozen(embedding), body, frozen(head)

    def forward(self, tokens: Tensor, active: Tensor | Sequence[bool] | None = None) -> Tensor:
        """Adds tokens [slots], and returns the next ones' logits, [slots, vocab_size]."""
        check_tensor("tokens", tokens, (self.body.slots,), _TOKENS)
        if active is None:
            return self.head(self.body(self.embedding(tokens)))
        active = upload(torch.as_tensor(active), tokens.device)
        check_tensor("active", active, tokens.shape, (torch.bool,))
        y = self.body(self.embedding(tokens.where(active, 0)), active)
        return without_paused(self.head(y), active)

    def prefill(self, tokens: Tensor, lengths: Lengths = None, slots: Slots = None) -> Tensor:
        """Adds tokens [n, L] to n slots, and returns the logits [n, L, vocab_size]."""
        check_tensor("tokens", tokens, ("n", "L"), _TOKENS)
        refuse_dtensor(tokens)
        if lengths is None:
            return self.head(self.body.prefill(self.embedding(tokens), None, slots))
        rows, steps = tokens.shape
        padding = padding_mask(checked_lengths(lengths, rows, steps, tokens.device), steps)
        y = self.body.prefill(self.embedding(tokens.masked_fill(padding, 0)), lengths, slots)
        return self.head(y).masked_fill_(padding[..., None], 0)

    def reset(self, slots: Slots = None) -> None:
        """As in `Decoder`."""
        self.body.reset(slots)

    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """As in `Decoder`."""
        self.body.reorder(rows)

    def sample(self, prompt: Tensor, count: int, temperature: float = 1.0) -> Tensor:
        """Adds prompt [slots, L] to what the slots hold, and draws the `count` tokens that follow.

        A temperature of 0 takes the likeliest token each time. The last one drawn is not yet added.
        """
        check_count("count", count)
        check_tensor("prompt", prompt, (self.body.slots, "L"), _TOKENS)
        check_count("the prompt's length", prompt.shape[1])
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, got {temperature}")
        drawn: list[Tensor] = []
        for _ in range(count):
            logits = self(drawn[-1]) if drawn else self.prefill(prompt)[:, -1]
            # With Gumbel noise added, the largest logit is a draw from the softmax.
            noise = -torch.empty_like(widened(logits)).exponential_().log()
            drawn.append((logits + temperature * noise).argmax(1))
        return torch.stack(drawn, 1)
