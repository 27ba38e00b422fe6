"""Builds a loaded model from traced or imported methods."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from flambeau._errors import FormatError, InputError, UnsupportedError
from flambeau._model import Model
from flambeau._progress import progress
from flambeau._samples import Sample, flatten

if TYPE_CHECKING:
    from flambeau import _compiler


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `flambeau.compile`."""

    target: str = "host"
    precision: str = "highest"
    threads: int | None = None
    tuning: str | os.PathLike[str] | None = None
    quantize: str | None = None
    keep: str | Sequence[str] | None = None
    prefer: str = "speed"
    assets: Mapping[str, bytes] | None = None

    def __post_init__(self) -> None:
        thread_count(self.threads)
        if not isinstance(self.quantize, str | None):
            raise InputError(
                f"expected quantize to be a name such as 'int8', got {self.quantize!r}"
            )
        if not isinstance(self.keep, Collection | None) or not all(
            isinstance(pattern, str) for pattern in self.keep or ()
        ):
            raise InputError(f"expected keep to be patterns of module names, got {self.keep!r}")
        assets = {} if self.assets is None else self.assets
        if not isinstance(assets, Mapping) or not all(
            isinstance(name, str) and "\0" not in name and isinstance(data, bytes)
            for name, data in assets.items()
        ):
            raise InputError('expected assets to be bytes by name, such as {"labels.txt": b"cat"}')

    @property
    def patterns(self) -> list[str]:
        return [self.keep] if isinstance(self.keep, str) else list(self.keep or ())


def thread_count(threads: int | None) -> int:
    if threads is not None and not (isinstance(threads, int) and 0 < threads < 2**31):
        raise InputError(f"expected a positive number of threads, got {threads!r}")
    return threads or 0


@progress("compiling")
def build(
    methods: list[_compiler.Module],
    settings: Settings,
    files: Iterable[Path],
    samples: list[Sample] | None = None,
    max_error: float | None = None,
) -> Model:
    """`files` hold the C functions that the methods call. `max_error` needs `samples`."""
    from flambeau import _compiler

    how, threads = options(settings, files), thread_count(settings.threads)
    if samples is None:
        return Model(_compiler.compile(methods, how, threads), settings.threads)
    read, warn = partial(flatten, samples), partial(warnings.warn, stacklevel=5)
    native = _compiler.compile_measured(methods, how, threads, max_error, read, warn)
    return Model(native, settings.threads)


def options(settings: Settings, files: Iterable[Path] = ()) -> _compiler.Options:
    from flambeau import _compiler

    with tempfile.TemporaryDirectory() as folder:
        objects = [_object_file(file, Path(folder, f"{i}.o")) for i, file in enumerate(files)]
        return _compiler.Options(
            target=settings.target,
            precision=str(settings.precision),
            tuning=settings.tuning,
            quantize=settings.quantize or "",
            keep=settings.patterns,
            prefer=str(settings.prefer),
            objects=objects,
            assets=dict(settings.assets or {}),
        )


def _object_file(file: Path, destination: Path) -> Path:
    if file.suffix == ".o":
        return file
    include = Path(__file__).with_name("include")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    command = [*compiler, "-O2", "-fPIC", f"-I{include}", "-c", str(file), "-o", str(destination)]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except OSError as error:
        raise UnsupportedError(
            f"cannot compile {file}: {error}; set CC to a C compiler, or give an object file"
        ) from None
    except subprocess.CalledProcessError as error:
        raise FormatError(f"cannot compile {file}:\n{error.stderr}") from None
    return destination
