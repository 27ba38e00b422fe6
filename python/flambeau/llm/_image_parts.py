"""Finds the images in chat messages, and decodes them. Nothing is fetched, and no file is
opened."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

from flambeau._errors import InputError

MOST_PIXELS = 50_000_000
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP"


def without_images(messages: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Returns the messages with bare `image` parts, and what each of those parts held."""
    found = []

    def bare(part: Any) -> Any:
        if not isinstance(part, Mapping) or part.get("type") not in ("image", "image_url"):
            return part
        source = next((part[key] for key in ("image_url", "image", "url") if key in part), None)
        found.append(source.get("url") if isinstance(source, Mapping) else source)
        return {"type": "image"}

    def message_of(given: Any) -> Any:
        has_parts = isinstance(given, Mapping) and isinstance(given.get("content"), list | tuple)
        return {**given, "content": list(map(bare, given["content"]))} if has_parts else given

    return list(map(message_of, messages)), found


def decode(source: Any, most_pixels: int) -> Any:
    """A PIL image or a data URL, as an upright PIL image in RGB."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    is_url = isinstance(source, str) and source.startswith("data:") and ";base64," in source[:200]
    if not is_url and not isinstance(source, Image.Image):
        raise InputError(
            f"expected an image as a base64 data URL or a PIL image, got {source!r:.60}; "
            "Flambeau fetches nothing"
        )
    try:
        if is_url:
            source = Image.open(
                io.BytesIO(base64.b64decode(source.partition(",")[2])), formats=_FORMATS
            )
        if not 0 < source.width * source.height <= most_pixels:
            raise InputError(
                f"an image may have from 1 to {most_pixels:,} pixels, "
                f"not {source.width} x {source.height}"
            )
        return ImageOps.exif_transpose(source).convert("RGB")
    except UnidentifiedImageError:
        raise InputError(f"an image is none of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"an image cannot be decoded: {error}") from None
