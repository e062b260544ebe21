"""Builds the harness's C++, cached by content and safe under xdist."""

import hashlib
import subprocess
from pathlib import Path

from filelock import FileLock

BUILDS = Path(__file__).parents[2] / ".harness_cache"


def shared_library(name, source, *flags):
    """Compiles `source`, which may include the headers beside it. Returns the library's path."""
    texts = [path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h")))]
    library = BUILDS / hashlib.sha256(repr((texts, flags)).encode()).hexdigest()[:24] / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_name("lock")):
        if not library.exists():
            draft = library.with_name("draft")
            subprocess.run(["c++", "-fPIC", "-shared", *flags, source, "-o", draft], check=True)
            draft.rename(library)
    return library
