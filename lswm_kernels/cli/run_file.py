"""The file that `train --save` writes. `torch.load(FILE, weights_only=True)` gives a dictionary:

format, version: "lswm-kernels train", 3
recipe, step: the options, and the number of steps taken. Before version 3 the model was always a
    `ByteModel`, which `blocks=False` now stands for.
text: the texts' paths, and none for Python's manual. Version 1 had one path, or None.
text_sha256: the hash of the training bytes followed by the validation bytes
model, average: the state_dicts of the latest weights and of their running average
moments: AdamW's state, by parameter name
"""

import dataclasses
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lswm_kernels.cli import files, interrupts
from lswm_kernels.cli.models import ByteModel
from lswm_kernels.cli.text import Text
from lswm_kernels.cli.training import Recipe, Run
from lswm_kernels.models import LanguageModel

_FORMAT, _VERSION = "lswm-kernels train", 3


class Destination:
    """Where a run is saved. It replaces a file that it did not write only if `may_replace`."""

    def __init__(self, path: Path, may_replace: bool) -> None:
        self.path, self._may_replace = path, may_replace
        self._check()

    def save(self, run: Run) -> None:
        run.check_finite()
        content = {
            "format": _FORMAT,
            "version": _VERSION,
            "recipe": dataclasses.asdict(run.recipe),
            "text": [str(path.absolute()) for path in run.text.paths],
            "text_sha256": run.text.sha256,
            **run.state_dict(),
        }
        self._check()  # another run may have taken the name since this one began
        with interrupts.postponed():
            with files.replacing(self.path) as file:
                torch.save(content, file)
            self._may_replace = True

    def _check(self) -> None:
        files.check_replaceable(self.path)
        if not self._may_replace and self.path.exists() and self.path.stat().st_size:
            raise FileExistsError(
                f"{self.path} exists; add --resume {self.path} to go on with a run that it holds, "
                "or --force to replace it"
            )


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
            recipe = self._content["recipe"] | ({"blocks": False} if version < 3 else {})
            self.recipe, self.step = Recipe(**recipe), int(self._content["step"])
            names = self._content["text"]
            if version == 1:
                names = [] if names is None else [names]
            self.text_paths = [Path(name) for name in names]
            self._text_sha256 = self._content["text_sha256"]

    def trained_model(self) -> LanguageModel | ByteModel:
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
