"""Compiled artifacts that are kept between runs."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from flambeau import _runtime
from flambeau._errors import Error

_MANIFEST = "checksums.txt"


def cached_folder(key: object, fill: Callable[[Path], None]) -> Path:
    """The folder for this key and this build of Flambeau. It is filled unless it is whole."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flambeau")
    root = Path(os.environ.get("FLAMBEAU_CACHE") or default)
    folder = root / hashlib.sha256(repr((key, _build())).encode()).hexdigest()[:32]
    if _is_whole(folder):
        return folder
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root, suffix=".partial") as work:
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
    return folder


def stamp(file: Path) -> tuple[str, int, int]:
    """Changes when the file does."""
    status = file.stat()
    return str(file), status.st_size, status.st_mtime_ns


@functools.cache
def _build() -> list[tuple[str, int, int]]:
    """All that decides what the compiler makes: libraries, modules and Python source."""
    package, libraries = Path(_runtime.__file__).parent, _runtime.library_path().parent
    files = [*libraries.glob("libflambeau*.so*"), *package.glob("*.so"), *package.glob("*.py")]
    return [stamp(file) for file in sorted([*files, *package.glob("*/*.py")])]


def _checksums(folder: Path) -> bytes:
    files = (file for file in sorted(folder.iterdir()) if file.name != _MANIFEST)
    return b"".join(b"%016x %s\n" % (_runtime.checksum(x), os.fsencode(x.name)) for x in files)


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _MANIFEST).read_bytes() == _checksums(folder)
    except (OSError, Error):
        return False
