"""`LanguageModel` for transformers. Importing this registers it with the `Auto` classes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lswm_kernels import parameter_groups
from lswm_kernels.models import BlocksDecoder, LanguageModel

try:
    import transformers
    from transformers.modeling_outputs import CausalLMOutputWithPast
    from transformers.modeling_utils import slice_logits_to_keep
except ImportError as error:
    raise ImportError(
        'lswm_kernels.hf needs transformers 5.27 or later: pip install "transformers>=5.27"'
    ) from error

__all__ = ["DecoderCache", "LSWMConfig", "LSWMForCausalLM"]


class LSWMConfig(transformers.PreTrainedConfig):
    """The arguments of `LanguageModel`, with `hidden_size` for its width.

    Args:
        vocab_size: The number of distinct tokens.
        hidden_size: The features at each position.
        mixers: "lswm", "longconv" or "h3" for each block.
        max_len: The length of the convolutions' kernels. The input may be shorter or longer.
        heads: Of each `LSWM`.
        mlp_ratio: The MLPs' hidden width over `hidden_size`. 0 leaves them out.
        **options: What any configuration takes, such as `eos_token_id`.
    """

    model_type = "lswm"

    def __init__(
        self,
        vocab_size: int = 256,
        hidden_size: int = 128,
        mixers: Any = ("lswm", "h3"),
        max_len: int = 2048,
        heads: int = 1,
        mlp_ratio: float = 2,
        **options: Any,
    ) -> None:
        self.vocab_size, self.hidden_size, self.max_len = vocab_size, hidden_size, max_len
        self.mixers = mixers if isinstance(mixers, str) else list(mixers)
        self.heads, self.mlp_ratio = heads, mlp_ratio
        defaults = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
        super().__init__(**defaults | {"tie_word_embeddings": False} | options)

    @property
    def num_hidden_layers(self) -> int:
        return len(self.mixers)


class DecoderCache:
    """What `use_cache=True` returns: a decoder with a slot for each row. It changes in place."""

    is_compileable = False  # `generate` would otherwise build masks for attention

    def __init__(self, decoder: BlocksDecoder) -> None:
        self.decoder, self.length = decoder, 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The positions that it has taken, with their padding."""
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.decoder.reorder(beam_idx)


class LSWMForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    """A causal language model of LSWM and convolution blocks. Its `model` is a `LanguageModel`."""

    config_class = LSWMConfig
    supports_gradient_checkpointing = True
    _no_split_modules = ("Block",)

    def __init__(self, config: LSWMConfig) -> None:
        super().__init__(config)
        sizes = config.vocab_size, config.hidden_size, config.mixers, config.max_len
        self.model = LanguageModel(*sizes, heads=config.heads, mlp_ratio=config.mlp_ratio)
        self.gradient_checkpointing = False
        if config.tie_word_embeddings:
            raise ValueError("LSWMForCausalLM cannot tie its embeddings; leave that option False")
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DecoderCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **options: Any,
    ) -> Any:
        """Takes and returns what transformers' own causal models do, with these differences.

        Args:
            attention_mask: [B, T], or [B, earlier + T] with a cache. A position at 0 is skipped,
                wherever it lies, and repeats the logits before it.
            position_ids: Only marks packed documents. One starts wherever these do not rise by 1.
                A cache always continues its row's document.
            use_cache: Runs on a decoder, which gives no gradients. So it is off unless it is asked
                for, as `generate` does. Training and a loss with gradients ignore it.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give either input_ids or inputs_embeds")
        if options.get("past_key_values") is not None:
            raise ValueError("pass the earlier output's `cache` as `cache`, not as past_key_values")
        if options.keys() & {"lengths", "resets"}:
            raise ValueError("give attention_mask for lengths, and position_ids for resets")
        x = self.model.embedding(input_ids) if inputs_embeds is None else inputs_embeds
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        live = None if attention_mask is None else attention_mask.bool()
        if live is not None and cache is not None:
            live = live[:, -x.shape[1] :]
        learns = torch.is_grad_enabled() and (self.training or labels is not None)
        if cache is None and use_cache and not learns:
            cache = DecoderCache(BlocksDecoder(self.model.blocks, len(x)))
        if cache is None:
            states = self._states(x, _Packing(x, live, position_ids), bool(output_hidden_states))
        elif output_hidden_states:
            raise ValueError("output_hidden_states needs use_cache=False")
        else:
            states = [self._decoded(x, live, position_ids, cache)]

        states[-1] = self.model.norm(states[-1])
        logits = self.model.head(slice_logits_to_keep(states[-1], logits_to_keep))
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **options)
        hidden_states = tuple(states) if output_hidden_states else None
        output = CausalLMOutputWithPast(loss, logits, cache, hidden_states)
        return (
            output
            if (self.config.return_dict if return_dict is None else return_dict)
            else output.to_tuple()
        )

    def _states(self, x: Tensor, packing: "_Packing", every_block: bool) -> list[Tensor]:
        """The last block's output, and with `every_block` each block's input before it."""
        states, x = [], packing.packed(x)
        for block in self.model.blocks:
            states += [x] * every_block
            if self.gradient_checkpointing and self.training:
                x = self._gradient_checkpointing_func(block, x, packing.lengths, packing.resets)
            else:
                x = block(x, packing.lengths, packing.resets)
        return [packing.unpacked(state) for state in (*states, x)]

    def _decoded(
        self, x: Tensor, live: Tensor | None, position_ids: Tensor | None, cache: DecoderCache
    ) -> Tensor:
        if not isinstance(cache, DecoderCache):
            raise TypeError(f"cache must come from this model, got {type(cache).__name__}")
        if x.shape[1] == 1:
            y = cache.decoder(x[:, 0], None if live is None else live[:, 0])[:, None]
        else:
            packing = _Packing(x, live, position_ids)
            if packing.resets is not None:
                raise ValueError("packed documents need use_cache=False")
            y = packing.unpacked(cache.decoder.prefill(packing.packed(x), packing.lengths))
        cache.length += x.shape[1]
        return y

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.model.embedding = value

    def get_output_embeddings(self) -> nn.Module:
        return self.model.head

    def set_output_embeddings(self, new_embeddings: nn.Linear) -> None:
        self.model.head = new_embeddings

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    @torch.no_grad()
    def _init_weights(self, module: Any) -> None:
        """Draws the parameters that no checkpoint gave, as the module itself does."""
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        loaded = [tensor for tensor in own if getattr(tensor, "_is_hf_initialized", False)]
        parameters = module.parameters(recurse=False)
        if not all(getattr(each, "_is_hf_initialized", False) for each in parameters):
            values = [tensor.clone() for tensor in loaded]
            module.reset_parameters()
            for tensor, value in zip(loaded, values, strict=True):
                tensor.copy_(value)


class _Packing:
    """Moves each row's live positions to its front, which is where the layers take them.

    It reads the mask and the positions on the host, because unpadded rows run faster without them.
    """

    def __init__(self, x: Tensor, live: Tensor | None, position_ids: Tensor | None) -> None:
        self._order = self.lengths = self.resets = None
        compiling = torch.compiler.is_compiling()
        if live is not None and live.shape != x.shape[:2]:
            raise ValueError(
                f"attention_mask must have shape [B, T] = {[*x.shape[:2]]}, got {[*live.shape]}"
            )
        if live is not None and (compiling or not live.all()):
            self._order, self._counts = (~live).argsort(dim=1, stable=True), live.cumsum(1)
            self.lengths = self._counts[:, -1]
        if position_ids is not None:
            positions = position_ids.expand(x.shape[:2])
            if live is None or self._order is None:
                starts = positions.diff(dim=1) != 1
            else:  # positions may count what the mask skips, or not
                rise = positions.gather(1, self._order).diff(dim=1)
                starts = (rise != 1) & (rise != self._order.diff(dim=1))
                starts &= live.gather(1, self._order)[:, 1:]
            self.resets = pad(starts, (1, 0)) if compiling or starts.any() else None

    def packed(self, x: Tensor) -> Tensor:
        return x if self._order is None else x.gather(1, self._order[..., None].expand_as(x))

    def unpacked(self, y: Tensor) -> Tensor:
        """Each position takes the latest live one's output, which predicts the next live token."""
        if self._order is None:
            return y
        return pad(y, (0, 0, 1, 0)).gather(1, self._counts[..., None].expand_as(y))


def _without_kernels(trainer: Any, model: nn.Module) -> list[str]:
    kernels = set(parameter_groups(model)[1]["params"])
    spared = {name for name, parameter in model.named_parameters() if parameter in kernels}
    return [name for name in _decayed_by_default(trainer, model) if name not in spared]


# Trainer chooses what to decay by fixed patterns of names, and a model has no way to add to them.
_decayed_by_default = transformers.Trainer.get_decay_parameter_names
transformers.Trainer.get_decay_parameter_names = _without_kernels

transformers.AutoConfig.register(LSWMConfig.model_type, LSWMConfig)
transformers.AutoModelForCausalLM.register(LSWMConfig, LSWMForCausalLM)
