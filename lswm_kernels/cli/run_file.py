"""The file that `train --save` writes. `torch.load(FILE, weights_only=True)` gives a dictionary:

format, version: "lswm-kernels train", 1
recipe, step: the options, and the number of steps taken
text, text_sha256: the text's path (None for Python's manual), and the hash of its content
model, average: the state_dicts of the latest weights and of their running average
moments: AdamW's state, by parameter name
"""

import dataclasses
import os
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lswm_kernels.cli import interrupts
from lswm_kernels.cli.models import ByteModel
from lswm_kernels.cli.text import Text
from lswm_kernels.cli.training import Recipe, Run

_FORMAT, _VERSION = "lswm-kernels train", 1


def save(run: Run, path: Path) -> None:
    """Replaces `path` in one step, so a crash or a full disk leaves the last good file."""
    run.check_finite()
    content = {
        "format": _FORMAT,
        "version": _VERSION,
        "recipe": dataclasses.asdict(run.recipe),
        "text": run.text.path and str(run.text.path.absolute()),
        "text_sha256": run.text.sha256,
        **run.state_dict(),
    }
    with interrupts.postponed(), _draft_of(path) as draft:
        with draft.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path.resolve())


def check_writable(path: Path) -> None:
    """So that a mistake shows before the training, and not after."""
    if path.exists() and not path.is_file():
        raise OSError(f"cannot save to {path}: it is not a regular file")
    with _draft_of(path) as draft:
        draft.touch()


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    draft = path.resolve().with_name(f".lswm-kernels-{os.getpid()}.partial")
    try:
        yield draft
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError, raised while handling the OSError.
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise OSError(f"cannot save to {path}: {getattr(cause, 'strerror', cause)}") from error
    finally:
        if draft.exists():
            draft.unlink()


class RunFile:
    """A stored run. Whatever is wrong with it is a ValueError that names the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file, self._reading(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's advice about foreign files
            # torch.load ignores the archive's checksums.
            if zipfile.ZipFile(file).testzip() is not None:
                raise ValueError("a checksum is wrong")
            file.seek(0)
            self._content: dict[str, Any] = torch.load(file, "cpu", weights_only=True)
            if self._content["format"] != _FORMAT:
                raise ValueError("it has another format")
            version = int(self._content["version"])
        if version > _VERSION:
            raise ValueError(f"{path} is from a later release; upgrade lswm-kernels")
        with self._reading():
            self.recipe, self.step = Recipe(**self._content["recipe"]), int(self._content["step"])
            self.text_path = self._content["text"] and Path(self._content["text"])
            self._text_sha256 = self._content["text_sha256"]

    def trained_model(self) -> ByteModel:
        with self._reading():
            model = self.recipe.new_model()
            model.load_state_dict(self._content["average"])
        return model.eval()

    def check_text(self, text: Text) -> None:
        if text.sha256 != self._text_sha256:
            raise ValueError(f"{text.name} is not the text that {self.path} was trained on")

    def restore(self, run: Run) -> None:
        with self._reading():
            run.load_state_dict(self._content)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # unpickling arbitrary bytes can raise anything
            problem = "is damaged, or was not written by `lswm-kernels train --save`"
            raise ValueError(f"{self.path} {problem}") from error
