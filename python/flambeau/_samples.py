"""The calls on which `max_error` is measured, and four-bit weights are calibrated."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from flambeau import _runtime
from flambeau._errors import InputError
from flambeau._model import Model


@dataclass(frozen=True)
class Sample:
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def samples_of(method: str, given: Any, example_kwargs: Mapping[str, Any] | None) -> list[Sample]:
    """Each sample is a tuple of arguments, one tensor, or a dict of arguments by name.

    It takes the example's keyword arguments that are plain settings, such as `use_cache=False`.
    """
    given_too = (example_kwargs or {}).items()
    fixed = {key: x for key, x in given_too if isinstance(x, bool | int | float | str | None)}
    if (
        not isinstance(given, Iterable)
        or isinstance(given, str | Mapping)
        or hasattr(given, "shape")
    ):
        raise InputError(f"expected samples to be a list of calls, got {type(given).__name__}")
    samples = []
    for each in given:
        if isinstance(each, Mapping):
            samples.append(Sample(method, (), {**fixed, **each}))
        else:
            args = tuple(each) if isinstance(each, tuple | list) else (each,)
            samples.append(Sample(method, args, fixed))
    if not samples:
        raise InputError("expected at least one sample")
    return samples


def flatten(samples: list[Sample], native: _runtime.Model) -> list[tuple[int, list[Any]]]:
    """Each sample's method, by its position, and its arrays."""
    signatures, calls = Model(native, None)._signatures, []
    for position, sample in enumerate(samples):
        signature = signatures[sample.method]
        try:
            calls.append((signature.position, signature.flatten(sample.args, sample.kwargs)[0]))
        except InputError as error:
            raise InputError(f"sample {position}: {error}") from None
    return calls
