"""Writing a file without losing what was there."""

import hashlib
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def check_writable(path: Path) -> None:
    """So that a mistake shows before the work, and not after. It leaves no file behind."""
    with _failing_to_save(path):
        try:
            mode = path.stat().st_mode
        except FileNotFoundError:
            return _check_folder_of(path)
        if stat.S_ISDIR(mode):
            raise OSError("it is a directory, not a regular file")
        # Root may write anything, but a file without write bits was protected on purpose.
        if not (mode & 0o222 and os.access(path, os.W_OK)):
            raise OSError("it is read-only")


def check_replaceable(path: Path) -> None:
    """As `check_writable`, for `replacing`, which also writes a draft beside the file."""
    check_writable(path)
    with _failing_to_save(path):
        if path.exists() and not path.is_file():
            raise OSError("it is not a regular file")
        _check_folder_of(path)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A draft that then replaces `path` in one step, so a crash or a full disk leaves the old file.

    A symbolic link stays, and its target is replaced. The file keeps its permissions and owner.
    """
    target = path.resolve()
    # A hash, because the name itself may be as long as a name can be.
    prefix = f".lswm-kernels-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}"
    draft = target.with_name(f"{prefix}-{secrets.token_hex(4)}.partial")
    try:
        with _failing_to_save(path):
            for abandoned in target.parent.glob(f"{prefix}-*.partial"):  # by a killed process
                abandoned.unlink(missing_ok=True)
            with draft.open("xb") as file:
                if target.exists():
                    _copy_permissions(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _check_folder_of(path: Path) -> None:
    tempfile.TemporaryFile(dir=path.resolve().parent).close()


def _copy_permissions(source: Path, copy: Path) -> None:
    if hasattr(os, "chown"):
        status = source.stat()
        # A member may set the group, and only root the owner. Some file systems have neither.
        with suppress(OSError):
            os.chown(copy, -1, status.st_gid)
            os.chown(copy, status.st_uid, -1)
    shutil.copymode(source, copy)


@contextmanager
def _failing_to_save(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError, raised while handling the OSError.
        cause = error if isinstance(error, OSError) else error.__context__ or error
        reason = getattr(cause, "strerror", None) or cause
        raise OSError(f"cannot save to {path}: {reason}") from error
