"""Compiled artifacts that are kept between runs."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from flambeau import _runtime


def cached_folder(key: object, fill: Callable[[Path], None]) -> Path:
    """The folder for this key and this build of Flambeau. It appears whole or not at all."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flambeau")
    root = Path(os.environ.get("FLAMBEAU_CACHE") or default)
    build = stamp(Path(_runtime.__file__))
    folder = root / hashlib.sha256(repr((key, build)).encode()).hexdigest()[:32]
    if folder.is_dir():
        return folder
    root.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=root, suffix=".partial"))
    try:
        fill(draft)
        draft.rename(folder)
    except OSError:
        if not folder.is_dir():  # Otherwise another process was faster.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def stamp(file: Path) -> tuple[str, int, int]:
    """Changes when the file does."""
    status = file.stat()
    return str(file), status.st_size, status.st_mtime_ns
