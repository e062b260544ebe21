"""Text as bytes: nine tenths to train on, and the last tenth to validate."""

import hashlib
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

_MOST_VALIDATION_WINDOWS = 1024


class Text:
    """Windows are int64 [count, context + 1]: the inputs, and one more byte for the targets."""

    def __init__(self, path: Path | None, context: int) -> None:
        """With no path, the text is Python's own reference manual."""
        self.name = "pydoc_data.topics" if path is None else str(path)
        content = "".join(topics.values()).encode() if path is None else path.read_bytes()
        self.path, self.sha256 = path, hashlib.sha256(content).hexdigest()
        self.size, self.window = len(content), context + 1
        if self.size < 10 * self.window:
            raise ValueError(
                f"{self.name} is too short: it has {self.size} bytes, "
                f"and a context of {context} needs {10 * self.window}"
            )
        data = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        self.training, self.validation = data.tensor_split([self.size - self.size // 10])

    def training_windows(self, count: int, generator: torch.Generator) -> Tensor:
        windows = self.training.unfold(0, self.window, 1)
        return windows[torch.randint(len(windows), (count,), generator=generator)].long()

    def validation_windows(self) -> Tensor:
        """End to end, or evenly spread where the text is large."""
        step = max(self.window - 1, len(self.validation) // _MOST_VALIDATION_WINDOWS)
        return self.validation.unfold(0, self.window, step).long()
