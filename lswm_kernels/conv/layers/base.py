"""What `LongConv` and `H3Conv` share: checks, padding and generation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lswm_kernels._core.checks import check_choice, check_count, check_layer_input, check_tensor
from lswm_kernels._core.constants import Entries, WithConstants
from lswm_kernels._core.decoder import Decoder
from lswm_kernels._core.decoder_weights import frozen, reading
from lswm_kernels._core.lengths import Lengths, checked_lengths
from lswm_kernels._core.tensors import is_split, without_autocast
from lswm_kernels.conv import backends, migrations
from lswm_kernels.conv.functional import check_resets
from lswm_kernels.conv.layers.butterfly import Butterfly
from lswm_kernels.conv.layers.cache import FOREIGN_CACHE, ConvCache, Origin, checked_origin
from lswm_kernels.conv.layers.convolution import Convolution, Run
from lswm_kernels.conv.layers.kernels import Kernel
from lswm_kernels.conv.layers.options import ConvOptions
from lswm_kernels.conv.stream import Stream, without_padding


class ConvLayer(WithConstants):
    """A layer whose positions meet only in its convolutions.

    A subclass writes its formula once, in `_formula`. `forward`, `prefill` and `step` differ only
    in the `Run` that they hand it.
    """

    conv: Convolution

    def __init__(self, d_model: int, backend: str | None, squash_given: bool) -> None:
        super().__init__()
        check_count("d_model", d_model)
        check_choice("backend", backend, backends.CHOICES)
        self.d_model = d_model
        self.backend = backend
        self.squash_given = squash_given

    @property
    def options(self) -> ConvOptions:
        """As the layer was built, but with the `squash` of the last checkpoint."""
        return self.conv.kernel.options

    def _formula(self, x: Tensor, run: Run) -> Tensor:
        raise NotImplementedError

    def reset_parameters(self) -> None:
        for module in self.modules():
            if module is not self and (reset := getattr(module, "reset_parameters", None)):
                reset()

    def forward(
        self, x: Tensor, lengths: Lengths = None, *, resets: Tensor | None = None, rate: float = 1.0
    ) -> Tensor:
        """Runs the layer over whole sequences.

        Args:
            x: [B, L, d_model], for any L.
            lengths: [B]. Past its length, a row's output is 0 and its input affects nothing.
            resets: [B, L] booleans, true where a document starts. Each document's result is what
                it would be alone.
            rate: x's sampling rate over the rate of training: 0.5 if x holds every other sample.

        Returns:
            [B, L, d_model]
        """
        lengths = self._checked(x, "B", lengths, rate)
        if resets is not None:
            check_resets(resets, x.shape[0], x.shape[1])
        if is_split(x, 1):
            return self._over_time(x, lengths, resets, rate)
        return self._padded_formula(x, Run(self.backend, rate, lengths, resets))

    def _over_time(self, x: Tensor, lengths: Any, resets: Any, rate: float) -> Tensor:
        """`forward` on this process's stretch of a DTensor."""
        from lswm_kernels._core.sharding import LayerShares

        if self.options.butterfly:
            raise ValueError("a learned butterfly cannot take an input that is split by time")
        shares = LayerShares(x, self)
        lengths, resets = shares.own_rows(lengths), shares.own_rows(resets)
        run = Run(self.backend, rate, lengths, resets)
        run.stretches = shares.over_time
        run.lengths = None if lengths is None else shares.over_time.own_lengths(lengths)
        with shares.local_weights():
            return shares.sequence(self._padded_formula(shares.x, run))

    def prefill(
        self,
        x: Tensor,
        lengths: Lengths = None,
        cache: ConvCache | None = None,
        *,
        rate: float = 1.0,
    ) -> tuple[Tensor, ConvCache]:
        """Runs `forward` on a prompt, and keeps what is needed to go on from each row's end.

        Args:
            x: [B, L, d_model], for any L, including 0.
            lengths: [B], as for `forward`.
            cache: Go on from here, rather than start new sequences.
            rate: As for `forward`. A cache keeps the rate that it was started with.

        Returns:
            The output [B, L, d_model], and the cache after it.
        """
        self._check_generation(cache, optional=True)
        if is_split(x, 1):
            raise ValueError("prefill cannot take an input that is split by time")
        lengths = self._checked(x, "B" if cache is None else cache.batch_size, lengths, rate)
        if cache is not None and rate not in (1, cache.rate):
            raise ValueError(f"cache was started at rate={cache.rate}, got rate={rate}")
        return self._generate(x, lengths, cache, rate if cache is None else cache.rate)

    def step(self, x_t: Tensor, cache: ConvCache) -> tuple[Tensor, ConvCache]:
        """Adds one position to each row.

        Args:
            x_t: [B, d_model]
            cache: From this layer's `prefill` or `step`.

        Returns:
            What `forward` gives at that position, [B, d_model], and the next cache.
        """
        self._check_generation(cache, optional=False)
        self._check_input("x_t", x_t, (cache.batch_size, self.d_model))
        y, cache = self._generate(x_t.unsqueeze(1), None, cache, cache.rate)
        return y.squeeze(1), cache

    def decoder(self, slots: int, *, rate: float = 1.0) -> Decoder:
        """A `Decoder` for this many requests at once, with the weights that the layer has now.

        Args:
            slots: How many requests it holds.
            rate: As for `forward`.
        """
        if hasattr(self._parameter(), "device_mesh"):
            return frozen(self).decoder(slots, rate=rate)
        with reading(self), without_autocast(like := self._parameter()):
            # A cache holds each convolution's taps and skip, as hooks and wrappers leave them.
            x = torch.empty(1, 0, self.d_model, dtype=like.dtype, device=like.device)
            return self._decoder(slots, self.prefill(x, rate=rate)[1].streams, x)

    def _decoder(self, slots: int, streams: Sequence[Stream], like: Tensor) -> Decoder:
        raise NotImplementedError

    def _generate(
        self, x: Tensor, lengths: Tensor | None, cache: ConvCache | None, rate: float
    ) -> tuple[Tensor, ConvCache]:
        if cache is None:
            run = Run(self.backend, rate, lengths, before=())
            y = self._padded_formula(x, run)
            origin, _ = self._origin(None)  # afterwards, since a first call may set things up
        else:
            origin, compared = self._origin(cache.origin)
            if not compared and len(cache.streams) != self._convolution_count():
                raise ValueError(FOREIGN_CACHE)
            run = Run(self.backend, rate, lengths, before=cache.streams, doubts_cache=not compared)
            y = self._padded_formula(x, run)
        return y, ConvCache(tuple(run.after), origin, rate)

    def _origin(self, earlier: Origin | None) -> tuple[Origin, bool]:
        # The output projection comes after all that a cache holds.
        feeders = [child for name, child in self.named_children() if name != "output"]
        options = self.options
        tap_options = (options.max_len, float(options.squash), options.smooth)
        return checked_origin(earlier, tap_options, feeders)

    def _convolution_count(self) -> int:
        return sum(isinstance(module, Convolution) for module in self.modules())

    def _padded_formula(self, x: Tensor, run: Run) -> Tensor:
        y = self._formula(without_padding(x, run.lengths, 1), run)
        return without_padding(y, run.lengths, 1)

    def _check_generation(self, cache: object, optional: bool) -> None:
        if self.options.bidirectional:
            raise RuntimeError(
                "a bidirectional layer cannot generate: it is not causal, "
                "so each output needs inputs that have not come yet"
            )
        if not isinstance(cache, ConvCache) and not (optional and cache is None):
            raise TypeError(f"cache must come from prefill or step, got {type(cache).__name__}")

    def _checked(self, x: Tensor, batch: int | str, lengths: Lengths, rate: float) -> Tensor | None:
        """Checks a call's arguments, and returns its lengths as a tensor."""
        self._check_input("x", x, (batch, "L", self.d_model))
        if not 0 < rate < math.inf:
            raise ValueError(f"rate must be positive and finite, got {rate}")
        if rate != 1 and self.options.butterfly:
            raise ValueError(f"a learned butterfly is tied to its sampling rate, got rate={rate}")
        if lengths is None:
            return None
        return checked_lengths(lengths, x.shape[0], x.shape[1], x.device)

    def _parameter(self) -> Tensor:
        """One that has the layer's dtype and device."""
        # A pruned skip is not a parameter, and is out of date until its module is called.
        skip = self.conv.skip
        return skip if isinstance(skip, nn.Parameter) else next(self.conv.parameters(), skip)

    def _check_input(self, name: str, x: Tensor, shape: tuple[int | str, ...]) -> None:
        parameter = self._parameter()
        if hasattr(parameter, "device_mesh"):  # FSDP2 settles its dtype and device at that call
            check_tensor(name, x, shape)
        else:
            check_layer_input(name, x, shape, parameter)

    def _metadata_to_save(self) -> dict[str, Any]:
        return {"version": migrations.VERSION}

    def _migrate(self, entries: Entries, metadata: dict[str, Any]) -> None:
        kernels = {name: each for name, each in self.named_modules() if isinstance(each, Kernel)}
        migrations.migrate_layer(kernels, self.squash_given, entries, metadata)

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrations.unpickled_layer(state)
        super().__setstate__(state)

    def extra_repr(self) -> str:
        return ", ".join(
            [f"{self.d_model}", *(f"{k}={v!r}" for k, v in vars(self.options).items())]
        )


def parameter_groups(model: nn.Module, kernel_lr: float = 1e-3) -> list[dict[str, Any]]:
    """All of `model`'s parameters, as two groups for any `torch.optim` optimiser.

    The first takes the optimiser's own settings. The second holds the convolution kernels and the
    butterflies' matrices, with `kernel_lr` and no weight decay.
    """
    if not kernel_lr >= 0:
        raise ValueError(f"kernel_lr must be at least 0, got {kernel_lr}")
    # Found through their modules: a tag on a parameter would not survive deepcopy or sharding.
    owners = [module for module in model.modules() if isinstance(module, (Kernel, Butterfly))]
    kernels = dict.fromkeys(parameter for owner in owners for parameter in owner.parameters())
    return [
        {"params": [parameter for parameter in model.parameters() if parameter not in kernels]},
        {"params": list(kernels), "lr": kernel_lr, "weight_decay": 0.0},
    ]
