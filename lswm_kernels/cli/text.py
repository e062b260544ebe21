"""Text as bytes: nine tenths of each file to train on, and its last tenth to validate."""

import hashlib
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

_MOST_VALIDATION_WINDOWS = 1024


class Text:
    """Windows are int64 [count, context + 1]: the inputs, and one more byte for the targets."""

    def __init__(self, source: Path | list[Path] | None, context: int) -> None:
        """With no path, the text is Python's own reference manual."""
        self.paths = [source] if isinstance(source, Path) else source or []
        self.name = " + ".join(map(str, self.paths)) or "pydoc_data.topics"
        contents = [path.read_bytes() for path in self.paths]
        data = _tenths_last(contents or ["".join(topics.values()).encode()])
        self.sha256, self.size, self.window = (
            hashlib.sha256(data).hexdigest(),
            len(data),
            context + 1,
        )
        if self.size < 10 * self.window:
            raise ValueError(
                f"{self.name} is too short: it has {self.size} bytes, "
                f"and a context of {context} needs {10 * self.window}"
            )
        parts = torch.frombuffer(data, dtype=torch.uint8).tensor_split([-(self.size // 10)])
        self.training, self.validation = parts

    def training_windows(self, count: int, generator: torch.Generator) -> Tensor:
        windows = self.training.unfold(0, self.window, 1)
        return windows[torch.randint(len(windows), (count,), generator=generator)].long()

    def validation_windows(self) -> Tensor:
        """End to end, or evenly spread where the text is large."""
        step = max(self.window - 1, len(self.validation) // _MOST_VALIDATION_WINDOWS)
        return self.validation.unfold(0, self.window, step).long()


def _tenths_last(contents: list[bytes]) -> bytearray:
    """Moves each file's last tenth to the end, so that each is both trained on and validated."""
    training, validation = bytearray(), bytearray()
    for content in contents:
        # Rounding the running total, and not each file, keeps a tenth of many small files.
        held_out = (len(training) + len(validation) + len(content)) // 10 - len(validation)
        training += content[: len(content) - held_out]
        validation += content[len(content) - held_out :]
    training += validation
    return training
