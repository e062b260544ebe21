"""The stamp of the CPU kernels: a hash of their sources, which setup.py builds into each library.

A library from other sources would misread the structs that Python fills in. setup.py runs this file
without torch, so it imports only the standard library.
"""

import hashlib
from pathlib import Path

SYMBOL = "lswm_stamp"
RECORD = "cpu.stamp"  # beside the libraries in a wheel, which has no sources to hash


def of_sources(csrc: Path) -> str:
    sources = [
        path.relative_to(csrc).as_posix()
        for folder in ("common", "cpu")
        for suffix in ("h", "cpp")
        for path in (csrc / folder).rglob(f"[!.]*.{suffix}")  # editors hide their drafts
    ]
    digest = hashlib.sha256()
    for name in sorted(sources):
        digest.update(name.encode() + b"\0" + (csrc / name).read_bytes())
    return digest.hexdigest()
