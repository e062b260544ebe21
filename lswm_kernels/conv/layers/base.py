"""What `LongConv` and `H3Conv` share: checks, padding and generation."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from lswm_kernels._torch_compat import tensors_of
from lswm_kernels.conv import backends
from lswm_kernels.conv.functional import checked_resets
from lswm_kernels.conv.layers.convolution import Convolution, Run
from lswm_kernels.conv.layers.generation import FOREIGN_CACHE, ConvCache, Origin
from lswm_kernels.conv.layers.options import ConvOptions
from lswm_kernels.conv.layers.stored_squash import StoresSquash
from lswm_kernels.conv.stream import without_padding
from lswm_kernels.validation import (
    check_choice,
    check_count,
    check_layer_input,
    check_tensor,
    checked_lengths,
)

Lengths = Tensor | Sequence[int] | None


class ConvLayer(StoresSquash):
    """A layer whose positions meet only in its convolutions.

    A subclass writes its formula once, in `_formula`. `forward`, `prefill` and `step` differ only
    in the `Run` that they hand it.
    """

    conv: Convolution

    def __init__(
        self, d_model: int, options: ConvOptions, backend: str | None, squash_given: bool
    ) -> None:
        super().__init__()
        check_count("d_model", d_model)
        check_choice("backend", backend, backends.CHOICES)
        self.d_model = d_model
        self.options = options
        self.backend = backend
        self.squash_given = squash_given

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
            resets = checked_resets(resets, x.shape[0], x.shape[1], x.device)
        return self._padded_formula(x, Run(self.backend, rate, lengths, resets))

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

    def _generate(
        self, x: Tensor, lengths: Tensor | None, cache: ConvCache | None, rate: float
    ) -> tuple[Tensor, ConvCache]:
        # The output projection comes after all that a cache holds.
        feeders = [child for name, child in self.named_children() if name != "output"]
        origin = Origin.checked(
            None if cache is None else cache.origin,
            (self.options.max_len, float(self.options.squash), self.options.smooth),
            [tensor for child in feeders for tensor in tensors_of(child)],
        )
        run = Run(self.backend, rate, lengths, before=() if cache is None else cache.streams)
        y = self._padded_formula(x, run)
        if cache is not None and len(run.after) != len(cache.streams):
            raise ValueError(FOREIGN_CACHE)
        return y, ConvCache(tuple(run.after), origin, rate)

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

    def _check_input(self, name: str, x: Tensor, shape: tuple[int | str, ...]) -> None:
        # A pruned skip is not a parameter, and is out of date until its module is called.
        skip = self.conv.skip
        parameter = skip if isinstance(skip, nn.Parameter) else next(self.conv.parameters(), skip)
        if hasattr(parameter, "device_mesh"):  # FSDP2 settles its dtype and device at that call
            check_tensor(name, x, shape)
        else:
            check_layer_input(name, x, shape, parameter)

    def extra_repr(self) -> str:
        return ", ".join(
            [f"{self.d_model}", *(f"{k}={v!r}" for k, v in vars(self.options).items())]
        )
