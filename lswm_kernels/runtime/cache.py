"""Compiled kernels, self-test verdicts and measured plans on disk.

The cache only saves time: whatever is wrong with it means a miss.
"""

import contextlib
import functools
import hashlib
import os
import uuid
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the kernels' sources inside the package; a checkout has them beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("LSWM_KERNELS_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lswm_kernels")


def key_of(prefix: str, *facts: object) -> str:
    """A file name for an entry that depends on `facts`, whose reprs must say all about them."""
    return f"{prefix}-{hashlib.sha256(repr(facts).encode()).hexdigest()}"


@functools.cache
def source_digest() -> str:
    """Changes with any edit to the package or to its kernels."""
    sources = sorted([*_PACKAGE.rglob("*.py"), *SOURCES.rglob("*.cu*"), *SOURCES.rglob("*.h")])
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def read(key: str) -> bytes | None:
    try:
        entry = (directory() / key).read_bytes()
    except OSError:
        return None
    checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return content if checksum == hashlib.sha256(content).digest() else None


def write(key: str, content: bytes) -> None:
    """Renames a finished file into place, so that other processes never see half an entry."""
    draft = directory() / f"{key}.{uuid.uuid4().hex}"
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(draft.with_name(key))
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
