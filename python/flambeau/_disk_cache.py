"""Compiled artifacts that are kept between runs."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from flambeau import _api, _runtime
from flambeau._errors import Error, InputError
from flambeau._model import Model

_MANIFEST, _MODEL = "checksums.txt", "model.flam"
_ABANDONED_SECONDS = 24 * 3600


def cached_model(key: object, write: Callable[[Path], None], threads: int | None) -> Model:
    """Loads the model for this key. `write` creates its file if the cache has no intact one."""
    path = cached_folder(key, lambda folder: write(folder / _MODEL)) / _MODEL
    # The checksums were just verified, and an entry is only ever replaced atomically.
    return _api.load(path, threads, verify=False, mmap=True)


def cached_or_built(key: object, build: Callable[[], Model], threads: int | None) -> Model:
    """The same, but it also serves a process that has nowhere to write."""
    with contextlib.suppress(OSError):
        return cached_model(key, lambda path: build().save(path), threads)
    return build()


def cached_folder(key: object, fill: Callable[[Path], None]) -> Path:
    """The folder for this key and this build of Flambeau. Calls `fill` unless it is intact."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flambeau")
    root = Path(os.environ.get("FLAMBEAU_CACHE") or default)
    folder = root / hashlib.sha256(repr((key, _build())).encode()).hexdigest()[:32]
    limit = _limit()
    if _is_whole(folder):
        with contextlib.suppress(OSError):  # The cache may be read-only.
            os.utime(folder)
        return folder
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root, prefix="flambeau-", suffix=".partial") as work:
        draft = Path(work, "new")
        draft.mkdir(mode=0o700)
        fill(draft)
        (draft / _MANIFEST).write_bytes(_checksums(draft))
        if not _is_whole(folder):  # Otherwise another process was faster.
            with contextlib.suppress(FileNotFoundError):
                folder.rename(Path(work, "damaged"))
            try:
                draft.rename(folder)
            except OSError:
                if not _is_whole(folder):
                    raise
    _evict(root, limit, keep=folder)
    return folder


def _limit() -> float:
    text = os.environ.get("FLAMBEAU_CACHE_GB") or "20"
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"expected FLAMBEAU_CACHE_GB to be a number of gigabytes, got {text!r}")


def _evict(root: Path, limit: float, keep: Path) -> None:
    """Removes the least recently used entries beyond the limit, and drafts that a killed process
    left. It touches nothing else, since the folder may be the user's own."""
    entries = []
    for folder in root.iterdir():
        with contextlib.suppress(OSError):  # Another process may be evicting too.
            used = folder.stat().st_mtime
            if re.fullmatch("[0-9a-f]{32}", folder.name) and (folder / _MANIFEST).exists():
                size = sum(file.stat().st_size for file in folder.iterdir())
                entries.append((folder == keep, used, size, folder))
            elif folder.match("flambeau-*.partial") and used < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(folder)
    for is_kept, _, size, folder in sorted(entries, reverse=True):
        limit -= size
        if limit < 0 and not is_kept:
            shutil.rmtree(folder, ignore_errors=True)


def stamp(file: Path) -> tuple[object, ...]:
    """Changes when the file does. A program can set a file's mtime, but not its ctime."""
    status = file.stat()
    return str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@functools.cache
def _build() -> list[tuple[str, int]]:
    """Checksums of all that affects the compiler's output: libraries, modules and Python source."""
    package, libraries = Path(_runtime.__file__).parent, _runtime.library_path().parent
    files = [*libraries.glob("libflambeau*.so*"), *package.glob("*.so"), *package.glob("*.py")]
    for folder in package.glob("*/"):  # In a build for development, these are links.
        files += folder.rglob("*.py")
    return [(str(file), _runtime.checksum(file)) for file in sorted(files)]


def _checksums(folder: Path) -> bytes:
    files = (file for file in sorted(folder.iterdir()) if file.name != _MANIFEST)
    return b"".join(b"%016x %s\n" % (_runtime.checksum(x), os.fsencode(x.name)) for x in files)


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _MANIFEST).read_bytes() == _checksums(folder)
    except (OSError, Error):
        return False
