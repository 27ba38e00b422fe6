"""What an operator may set. Each field is a flag of the command."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from flambeau._errors import InputError


def _setting(default: Any, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"meaning": meaning})


@dataclasses.dataclass(frozen=True)
class Settings:
    """These are also the arguments of create_app."""

    max_batch: int = _setting(32, "the replies that run together")
    max_queue: int = _setting(128, "the replies that may wait beyond those; more get 429")
    max_body_bytes: int | None = _setting(
        None, "a larger request gets 413; by default 2 MiB, or 25 MiB for audio"
    )
    max_texts: int = _setting(2048, "a request to embed, rerank or classify more gets 400")
    max_audio_seconds: int = _setting(3600, "a longer recording gets 400")
    max_image_pixels: int = _setting(25_000_000, "a larger image gets 400")
    allow_origin: Sequence[str] = _setting(
        (), "a web page that may call, such as https://a.example"
    )
    allow_host: Sequence[str] = _setting((), "a public name of this server, if it has no key")
    allow_control_tokens: bool = _setting(False, "let a message's text become control tokens")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 0 if name == "max_queue" else 1
            if name.startswith("max_") and value is not None and value < least:
                raise InputError(f"{name} must be {'positive' if least else 'zero or more'}")
        if isinstance(self.allow_origin, str) or isinstance(self.allow_host, str):
            raise InputError("expected allow_origin and allow_host to be lists of strings")

    @property
    def max_replies(self) -> int:
        return self.max_batch + self.max_queue

    @property
    def share(self) -> int:
        """How many replies of one request may run or wait at a time. The others follow in turn."""
        return max(min(self.max_batch, self.max_replies // 2), 1)


@dataclasses.dataclass(frozen=True)
class Timeouts:
    """In seconds. Only the command uses them, since another ASGI server has its own timeouts."""

    silence_seconds: float = _setting(10.0, "a connection that sends nothing for so long is closed")
    stall_seconds: float = _setting(30.0, "and so is one that reads nothing of its answer")
    drain_seconds: float = _setting(25.0, "how long replies may go on after SIGTERM")

    def __post_init__(self) -> None:
        if not all(seconds > 0 for seconds in dataclasses.astuple(self)):
            raise InputError("a timeout must be positive")
