"""What the bodies of all routes are made of."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from flambeau.llm.serve._errors import ApiError

_Item = TypeVar("_Item")
# Stop at the first invalid item, since an error for each could take gigabytes.
Items = Annotated[list[_Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1)]

# Fields of OpenAI's API and of other servers that cannot change an answer.
_HARMLESS = {
    *("metadata", "store", "service_tier", "prompt_cache_retention", "prediction", "request_id"),
    *("cache_control", "priority", "cache_prompt", "id_slot", "keep_alive"),
}
# Fields that are not implemented, each with the value at which it does nothing.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("best_of", "length_penalty", "typical_p", "tfs_z", "repeat_penalty"), 1),
    **dict.fromkeys(("min_tokens", "mirostat", "top_a", "dry_multiplier", "xtc_probability"), 0),
    **dict.fromkeys(("echo", "use_beam_search", "include_stop_str_in_output"), False),
    **dict.fromkeys(("background", "stream", "top_logprobs"), False),
    "truncation": "disabled",
    "function_call": "none",
    "modalities": ["text"],
    "verbosity": "medium",
}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Closed(Strict):
    """A field that is not known might change the answer, so it is refused."""

    model_config = ConfigDict(extra="allow")

    def refuse_unknown_fields(self, prefix: str = "") -> None:
        for name, value in (self.model_extra or {}).items():
            if name not in _HARMLESS and value not in (None, "", [], {}, _NEUTRAL.get(name)):
                field = f"{prefix}{name:.80}"
                raise ApiError(400, f"{field} is not supported", "unsupported_parameter", field)
        for name in type(self).model_fields:
            if isinstance(part := getattr(self, name), Closed):
                part.refuse_unknown_fields(f"{prefix}{name}.")


class Addressed(Closed):
    """A body that may name one of the server's models."""

    model: str | None = None


Inputs = str | Items[str] | Items[int] | Items[Items[int]]
"""One text or several. Each is a string or token ids."""


def each_of(inputs: Inputs) -> list[Any]:
    is_single = isinstance(inputs, str) or (inputs and isinstance(inputs[0], int))
    return [inputs] if is_single else list(inputs)
