"""The per-user cache of compiler output.

An entry is one file, named by a hash of everything that it depends on. It is written under
another name and renamed, and read against a checksum, so no reader or writer needs a lock.
Whatever goes wrong with the disk is a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

SIZE_VARIABLE = "TIRX_SYNC_CACHE_MB"
_FOLDER_VARIABLE = "TIRX_SYNC_CACHE_DIR"
_DEFAULT_MB = 256
_MAX_ENTRIES = 8192  # Each write lists them all.
_ABANDONED_SECONDS = 3600
_FORMAT = 1

# Nothing else in the folder is ever deleted.
_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
_UNFINISHED = re.compile(r"tirx-sync-\w+\.tmp")


def limit() -> int:
    """The most bytes that the entries may take. Zero turns the cache off."""
    text = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_MB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 2**20)
    raise ValueError(f"{SIZE_VARIABLE} must be a number of MiB, or 0 for no cache, got {text!r}")


def folder() -> Path | None:
    """Where the cache is, if it is on. The folder may not exist yet."""
    if not limit():
        return None
    if chosen := os.environ.get(_FOLDER_VARIABLE):
        return Path(os.path.expanduser(chosen))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "tirx-sync")
    return None


def fingerprint(paths: Iterable[Path]) -> str:
    """A hash that changes when one of these files does, or a file under one of these folders."""
    digest = hashlib.sha256()
    for path in map(str, paths):
        inside = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
        for file in sorted(inside) or [path]:
            with contextlib.suppress(OSError):
                status = os.stat(file)
                digest.update(ascii((file, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def get_or_make(key: tuple[str | bytes, ...], make: Callable[[], bytes]) -> bytes:
    """What ``make`` gave for ``key``, in this process or an earlier one."""
    if (root := folder()) is None:
        return make()
    path = root / f"{hashlib.sha256(ascii((_FORMAT, key)).encode()).hexdigest()}.entry"
    if (value := _read(path)) is None:
        value = make()
        with contextlib.suppress(OSError):
            _write(path, value)
            _trim(root)
    return value


def unfinished_file(root: Path | None) -> Path:
    """A new empty file in ``root``, or in the temporary folder. Its maker renames or deletes it."""
    if root is not None:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, name = tempfile.mkstemp(prefix="tirx-sync-", suffix=".tmp", dir=root)
    os.close(handle)
    return Path(name)


def _checksum(path: Path, packed: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + packed).digest()


def _read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum, packed = data[:32], data[32:]
    if checksum != _checksum(path, packed):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return zlib.decompress(packed)


def _write(path: Path, value: bytes) -> None:
    packed = zlib.compress(value, 1)
    if len(packed) > limit():  # It would evict every other entry, and then itself.
        return
    unfinished = unfinished_file(path.parent)
    try:
        unfinished.write_bytes(_checksum(path, packed) + packed)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _trim(root: Path) -> None:
    """Delete what killed processes left, and the least recently used entries beyond the limit."""
    entries = []
    for file in list(os.scandir(root)):
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            status = file.stat()
            if _ENTRY.fullmatch(file.name):
                entries.append((status.st_mtime_ns, status.st_size, file.path))
            elif _UNFINISHED.fullmatch(file.name):
                if status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    os.unlink(file.path)
    room = limit()
    for index, (_, size, path) in enumerate(sorted(entries, reverse=True)):
        room -= size
        if room < 0 or index >= _MAX_ENTRIES:
            with contextlib.suppress(OSError):
                os.unlink(path)
