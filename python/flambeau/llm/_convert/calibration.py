"""The tokens that a model's four-bit weights are calibrated on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flambeau._errors import InputError
from flambeau._runtime import Generation
from flambeau.llm._engine import is_ids
from flambeau.llm._text import Text


def calibration_tokens(
    texts: Sequence[Any], assets: dict[str, str], generation: Generation
) -> tuple[list[list[int]], list[int]] | None:
    """Returns the ids of each text, and the ids that any text starts with. None for a model of
    speech, which would need recordings."""
    if generation.speech:
        if texts:
            raise InputError("a model of speech cannot be calibrated on texts")
        return None
    has_tokenizer = "tokenizer.json" in assets
    text = (
        Text(assets["tokenizer.json"].encode(), assets["text.json"].encode())
        if has_tokenizer
        else None
    )

    def ids_of(each: Any) -> list[int]:
        if is_ids(each):
            return list(map(int, each))
        if text is None:
            raise InputError(
                "the model has no tokenizer, so calibration must be lists of token ids"
            )
        if isinstance(each, str):
            return text.encode(each) if each else []
        return text.encode_chat(each, {"add_generation_prompt": False})

    ids = list(filter(None, map(ids_of, texts)))
    if texts and not ids:
        raise InputError("the texts for calibration are empty")
    known = range(generation.vocabulary)
    if strays := [token for each in ids for token in each if token not in known]:
        raise InputError(f"calibration has the token {strays[0]}, which the model lacks")
    first = text.encode("")[:1] if text else []
    return ids, [x for x in first if text and x in known and x in text.named_tokens("bos_token")]
