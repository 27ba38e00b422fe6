"""Turns an image into the text that stands for it in a prompt, and the features of its tokens.

The checkpoint's own processor prepares the pixels, and the compiled method `image` encodes them.
That runs on the caller's thread, beside the engine's steps, so other replies go on meanwhile.
"""

from __future__ import annotations

import functools
import hashlib
import json
import math
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from flambeau import _runtime
from flambeau._errors import InputError, UnsupportedError
from flambeau._model import Model

_REMEMBERED_BYTES = 256 << 20


class Encoded(NamedTuple):
    text: str
    image: _runtime.Image
    tokens: int
    size: int
    """In bytes."""


def prepare(processor: Any, image: Any) -> tuple[str, dict[str, Any]]:
    """The text that replaces the image's placeholder, and the processor's arrays."""
    try:
        made = processor(
            images=[[image]],
            text=[processor.image_token],
            return_tensors="np",
            return_text_replacement_offsets=True,
        )
    except ValueError as error:
        raise InputError(f"the model cannot take an image of {image.size}: {error}") from None
    if "text_replacement_offsets" not in made:
        raise UnsupportedError("its processor does not say which text stands for an image")
    return made.pop("text_replacement_offsets")[0][0]["replacement"], dict(made)


def inputs_of(arrays: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The inputs of the method `image`. Sizes are passed as the shape of an array of zeros."""
    inputs = {name: np.ascontiguousarray(arrays[name]) for name in settings["arrays"]}
    return inputs | {x: np.zeros(np.ravel(arrays[x]), np.uint8) for x in settings["sizes"]}


def columns_of(arrays: dict[str, Any], settings: dict[str, Any], tokens: int) -> int:
    """The width of the grid of tokens, for RoPE with several axes. A token may merge a square of
    patches."""
    if not settings["has_axes"]:
        return 0
    _, height, width = arrays["image_grid_thw"][0]
    return int(width // math.isqrt(height * width // tokens))


class ImageEncoder:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._settings = json.loads(model._native.asset("images.json") or "{}")
        if "processor" not in self._settings:
            cause = self._settings.get("refusal", "it has no vision tower")
            raise InputError(f"a message has an image, but only text is read: {cause}")
        self._recent: dict[bytes, Encoded] = {}  # The least recently used first.
        self._lock = threading.Lock()

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""
        return str(self._settings["placeholder"])

    @functools.cached_property
    def _processor(self) -> Any:
        """It has no parts for video or sound, which would need torch."""
        import transformers

        kind = getattr(transformers, self._settings["processor"])
        unchecked = {
            "check_argument_for_proper_class": lambda *_: None,
            "__repr__": object.__repr__,
        }
        unused = set(kind.get_attributes()) - {"image_processor", "tokenizer"}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tokenizer.json").write_bytes(
                self._model._native.asset("tokenizer.json") or b""
            )
            for name, text in self._settings["files"].items():
                Path(folder, Path(name).name).write_text(text, encoding="utf-8")
            lenient: Any = type(kind.__name__, (kind,), unchecked)
            return lenient.from_pretrained(
                folder, trust_remote_code=False, **dict.fromkeys(unused, SimpleNamespace())
            )

    def encode(self, image: Any, salt: str) -> Encoded:
        """Each turn of a chat brings its images again, so recent ones are remembered for their
        salt."""
        key = hashlib.sha256(repr((salt, image.size)).encode() + image.tobytes()).digest()
        encoded = self._recent.get(key)
        if encoded is None:
            text, arrays = prepare(self._processor, image)
            features = self._model.image(inputs=inputs_of(arrays, self._settings))
            native = _runtime.Image(features, columns_of(arrays, self._settings, len(features)))
            encoded = Encoded(text, native, len(features), features.nbytes)
        with self._lock:
            self._recent.pop(key, None)
            self._recent[key] = encoded
            while sum(each.size for each in self._recent.values()) > _REMEMBERED_BYTES:
                del self._recent[next(iter(self._recent))]
        return encoded
