"""The disk cache of compiled kernels and graphs. Entries are named by their inputs' hash and carry a checksum.

A write is one rename, so ranks can share the folder. A bad entry is a miss, and a failed write only warns.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
import warnings
from functools import cache
from pathlib import Path

import platformdirs

MAX_BYTES = 1 << 30
_FORMAT = "1"
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = 32
# A writer's folder. One that is this old was left by a writer that was killed.
_SCRATCH, _ABANDONED_SECONDS = ".scratch", 600


def folder() -> Path:
    return Path(os.environ.get("FUSECUT_CACHE_DIR") or platformdirs.user_cache_dir("fusecut")).expanduser()


def key(*inputs: str) -> str:
    return hashlib.sha256("\0".join((_FORMAT, *inputs)).encode()).hexdigest()


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def read(name: str) -> bytes | None:
    path = folder() / (name + _SUFFIX)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # the oldest entries are evicted first
    content = entry[_CHECKSUM_BYTES:]
    return content if entry[:_CHECKSUM_BYTES] == _checksum(name, content) else None


def write(name: str, content: bytes) -> bool:
    """Whether it was written."""
    where = folder()
    try:
        where.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(_SCRATCH, dir=where) as scratch:
            draft = Path(scratch, name)
            draft.write_bytes(_checksum(name, content) + content)
            draft.replace(where / (name + _SUFFIX))
        _written[where] = _written.get(where, MAX_BYTES) + len(content)
        if _written[where] > MAX_BYTES // 16:
            _written[where] = 0
            _evict(where)
    except OSError as error:
        _warn(where, error.strerror)
        return False
    return True


# Bytes that this process has added to each folder since it last measured it.
_written: dict[Path, int] = {}


@cache
def _warn(where: Path, reason: str) -> None:
    warnings.warn(f"fusecut cannot write its cache in {where}: {reason}. Each run compiles afresh.", stacklevel=1)


def _evict(where: Path) -> None:
    for path in where.glob("tmp*" + _SCRATCH):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(path, ignore_errors=True)
    entries = []
    for path in where.glob("*" + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):  # another rank may be evicting too
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES - MAX_BYTES // 16:
            path.unlink(missing_ok=True)
