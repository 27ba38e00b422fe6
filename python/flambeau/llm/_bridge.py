"""From an ordinary transformers decoder to a program over the paged cache.

The model is not rewritten: transformers lets attention be replaced by name. Ours is a custom
operator while the model is exported, and plain PyTorch while the replacement is checked.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.export import Dim

from flambeau import _export, nn
from flambeau._build import Settings, build
from flambeau._errors import FormatError, UnsupportedError
from flambeau._model import Model
from flambeau._objects import traced
from flambeau.llm._decoder import DecoderSpec

_NAME = "flambeau_paged"
_HARMLESS = {"position_ids", "use_cache", "cache_position", "output_attentions"}
_LONGEST_CHECK = 160


@torch.library.custom_op("flambeau::positions", mutates_args=())
def _positions(ids: Tensor, sequences: Tensor, counts: Tensor, cache: Tensor) -> Tensor:
    raise NotImplementedError("only Flambeau runs this operator")


@torch.library.custom_op("flambeau::attention", mutates_args=())
def _attention(
    query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int, softcap: float
) -> Tensor:
    raise NotImplementedError("only Flambeau runs this operator")


_positions.register_fake(lambda ids, *_: torch.empty_like(ids))
_attention.register_fake(lambda query, *_: query.new_empty(query.shape))


@dataclass(frozen=True)
class _Mask:
    """Some models state their window here alone."""

    window: int
    allows: Callable[..., Tensor]


@dataclass
class _Pass:
    """One run through the model's layers."""

    attend: Callable[..., Tensor]
    masks: list[_Mask] = field(default_factory=list)


_running: ContextVar[_Pass] = ContextVar("pass")


def _make_mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> _Mask:
    return _Mask(local_size or 0, mask_function)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name, x in others.items() if x is not None and name not in _HARMLESS]
    if unknown:
        raise UnsupportedError(f"its attention takes {', '.join(unknown)}")
    if not isinstance(attention_mask, _Mask) or not getattr(module, "is_causal", True):
        raise UnsupportedError("its attention is not causal, or makes a mask of its own")
    if key.shape != value.shape:
        raise UnsupportedError("its keys and values differ in width")
    running = _running.get()
    running.masks.append(attention_mask)
    by_token = (x[0].transpose(0, 1) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    settings = len(running.masks) - 1, scale, attention_mask.window, softcap or 0.0
    return running.attend(*by_token, *settings)[None], None


transformers.AttentionInterface.register(_NAME, _attend)
transformers.AttentionMaskInterface.register(_NAME, _make_mask)


def _logits(model: Any, running: _Pass, ids: Tensor, positions: Tensor, keep: Tensor) -> Tensor:
    _running.set(running)
    result = model(ids[None], position_ids=positions[None], use_cache=False, logits_to_keep=keep)
    logits: Tensor = result.logits[0]
    return logits


class _Paged(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, ids: Tensor, sequences: Tensor, counts: Tensor, keep: Tensor, cache: Tensor
    ) -> Tensor:
        positions = _positions(ids, sequences, counts, cache)
        return _logits(self.model, _Pass(_attention), ids, positions, keep)


class _DenseCache:
    """What the paged cache does for one sequence."""

    def __init__(self) -> None:
        self.layers: dict[int, Tensor] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layer: int,
        scale: float,
        window: int,
        softcap: float,
    ) -> Tensor:
        new = torch.stack([key, value], 1)
        held = self.layers[layer] = torch.cat([self.layers.get(layer, new[:0]), new])
        keys, values = held.repeat_interleave(query.shape[1] // key.shape[1], 2).unbind(1)
        scores = torch.einsum("qhd,khd->hqk", query, keys) * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        places = torch.arange(len(keys))
        seen = _sees(places[-len(query) :, None], places, window)
        return torch.einsum(
            "hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), values
        )


def _sees(query: Tensor, key: Tensor, window: int) -> Tensor:
    return (key <= query) & (key > query - window) if window else key <= query


def _refuse_by_config(config: Any) -> None:
    kinds = set(getattr(config, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
    }
    if kinds:
        raise UnsupportedError(f"it has layers of the type {', '.join(sorted(kinds))}")
    for name in ("attn_temperature_tuning", "is_encoder_decoder"):
        if getattr(config, name, False):
            raise UnsupportedError(f"it has {name}")
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(x for x in rope.values() if isinstance(x, dict))):
        if each.get("rope_type") in ("dynamic", "longrope"):
            raise UnsupportedError(
                f"its {each['rope_type']} rotary embedding changes with the length"
            )


def _check_mask(mask: _Mask) -> None:
    """On both sides of the window's edge, however long the window is."""
    places = torch.tensor([max(n * mask.window + k, 0) for n in range(3) for k in range(-2, 3)])
    zero = torch.tensor(0)
    allowed = mask.allows(zero, zero, places[:, None], places[None])
    if not torch.equal(allowed, _sees(places[:, None], places, mask.window)):
        raise UnsupportedError("its mask is neither causal nor a sliding window")


def _switch_attention(model: Any, config: Any, page_dtype: str) -> DecoderSpec:
    """Checks that chunks and then single tokens still give the model's own logits."""
    longest = (
        None
        if getattr(config, "rope_parameters", None)
        else getattr(config, "max_position_embeddings", None)
    )
    length = min(
        (getattr(config, "sliding_window", None) or 0) + 12,
        _LONGEST_CHECK,
        longest or _LONGEST_CHECK,
    )
    ids = torch.randint(config.vocab_size, (length,), generator=torch.Generator().manual_seed(0))
    expected = model(ids[None], use_cache=False).logits[0]
    model.set_attn_implementation(_NAME)
    cache, parts = _DenseCache(), []
    for positions in torch.arange(length).tensor_split([length // 2, length - 2, length - 1]):
        running = _Pass(cache)
        parts.append(
            _logits(model, running, ids[positions], positions, torch.arange(len(positions)))
        )
        if len(running.masks) != config.num_hidden_layers:
            raise UnsupportedError(
                "its layers do not each call transformers' attention interface once"
            )
    for mask in set(running.masks):
        _check_mask(mask)
    if not (torch.cat(parts) - expected).abs().max() <= 1e-3 * expected.abs().max():
        raise UnsupportedError("it gives other logits on a cache of keys and values than by itself")
    shapes = {held.shape[2:] for held in cache.layers.values()}
    if len(shapes) != 1:
        raise UnsupportedError("its layers differ in the shape of their keys")
    heads, width = shapes.pop()
    windows = [mask.window for mask in running.masks]
    window = max(windows) if all(windows) else None
    return DecoderSpec(len(windows), heads, width, window, page_dtype, longest, config.vocab_size)


def _compile(model: torch.nn.Module, page_dtype: str, settings: Settings) -> Model:
    sizes = {"ids": 7, "sequences": 2, "counts": 2, "keep": 3}
    example = {name: torch.zeros(size, dtype=torch.int64) for name, size in sizes.items()}
    dynamic = [*[{0: Dim.DYNAMIC}] * len(sizes), None]
    program = _export.exported(_Paged(model), (*example.values(), torch.tensor(0)), None, dynamic)
    steps: list[nn.CacheStep] = []

    def positions(
        ids: nn.Tensor, sequences: nn.Tensor, counts: nn.Tensor, handle: nn.Tensor
    ) -> nn.Tensor:
        cache = traced(nn.PagedCache, handle._native)
        steps.append(nn.CacheStep(cache, sequences, counts, ids.shape[0], page_dtype))
        return steps[0].positions

    def attention(
        query: nn.Tensor,
        key: nn.Tensor,
        value: nn.Tensor,
        layer: int,
        scale: float,
        window: int,
        softcap: float,
    ) -> nn.Tensor:
        return steps[0].attention(
            layer, query, key, value, scale=scale, window=window, softcap=softcap
        )

    operators: dict[str, Any] = {"flambeau::positions": positions, "flambeau::attention": attention}
    method = _export.import_program(program, operators, [])
    method.declare_object("cache", nn.PagedCache.type_name)
    return build([method], settings)


@torch.no_grad()
def convert(
    source: Path, page_dtype: str, settings: Settings
) -> tuple[Model, DecoderSpec, list[int]]:
    """Gives the decoder's stop tokens too."""
    library: Any = transformers  # Its annotations do not cover these calls.
    library.logging.disable_progress_bar()
    try:
        model, report = library.AutoModelForCausalLM.from_pretrained(
            source,
            dtype=torch.float32,
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError) as error:
        raise FormatError(f"transformers cannot load a decoder from {source}: {error}") from error
    if report["missing_keys"]:
        raise FormatError(f"{source} lacks the weights {', '.join(sorted(report['missing_keys']))}")
    config = model.config.get_text_config()
    try:
        _refuse_by_config(config)
        spec = _switch_attention(model, config, page_dtype)
    except (UnsupportedError, TypeError, AttributeError) as error:
        raise UnsupportedError(
            f"cannot put {type(model).__name__} on the paged cache: {error}"
        ) from error
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or ())
    return _compile(model, page_dtype, settings), spec, stops


def read_tokenizer(source: Path) -> tuple[str, dict[str, Any]] | None:
    """As the JSON of the `tokenizers` library, with what a chat template needs."""
    if not any(
        (source / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    ):
        return None
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    template = tokenizer.get_chat_template() if tokenizer.chat_template else None
    chat = {"template": template, "variables": tokenizer.special_tokens_map}
    return tokenizer.backend_tokenizer.to_str(), chat
