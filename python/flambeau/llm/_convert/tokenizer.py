"""Turns a tokenizer of transformers into assets, which need only the `tokenizers` library."""

from __future__ import annotations

import json
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from flambeau.llm._extras import needing

_SAMPLE = "The 12 quick  foxes, \ufb01ve of them, jump.\n\u00c9t\u00e9 \u65e5\u672c "


def text_assets(tokenizer: Any, processor: Any = None) -> dict[str, str]:
    """The JSON of the `tokenizers` library, and what a chat template needs; or nothing."""
    tokenizer = getattr(processor, "tokenizer", tokenizer)
    backend = getattr(tokenizer, "backend_tokenizer", None) or _from_sentencepiece(tokenizer)
    if backend is None:
        return {}
    templates = getattr(processor, "chat_template", None) or tokenizer.chat_template or {}
    is_bpe = type(backend.model).__name__ == "BPE"
    settings = {
        "templates": {"default": templates} if isinstance(templates, str) else templates,
        "variables": dict(tokenizer.special_tokens_map),
        "control_tokens": getattr(tokenizer, "chat_control_tokens", None),
        "response_template": getattr(tokenizer, "response_template", None),
        "has_types": "token_type_ids" in tokenizer.model_input_names,
        "most_tokens": tokenizer.model_max_length,
        "truncates_start": tokenizer.truncation_side == "left",
        "is_a_processors": processor is not None,
        "cleans_up_spaces": bool(tokenizer.clean_up_tokenization_spaces) and not is_bpe,
    }
    return {
        "tokenizer.json": backend.to_str(),
        "text.json": json.dumps(settings),
    }


def lowering_case(tokenizer_json: str) -> str:
    tokenizer: Any = Tokenizer.from_str(tokenizer_json)
    steps = [normalizers.Lowercase(), tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([x for x in steps if x is not None])
    return str(tokenizer.to_str())


def _from_sentencepiece(tokenizer: Any) -> Any:
    """For one that runs SentencePiece's BPE itself, as M2M100's does. None if that fails."""
    if not hasattr(tokenizer, "sp_model"):
        return None
    with needing("llm"):
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    from transformers.tokenization_utils_base import generate_merges

    proto = ModelProto.FromString(tokenizer.sp_model.serialized_model_proto())
    scores = {x.piece: x.score for x in proto.pieces if x.type == x.NORMAL}
    languages = getattr(tokenizer, "lang_token_to_id", {})
    ids = tokenizer.get_vocab() | languages
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE or scores.keys() - ids.keys():
        return None
    merges = generate_merges({piece: ids[piece] for piece in scores}, scores)
    made: Any = Tokenizer(models.BPE(ids, merges, unk_token=tokenizer.unk_token, fuse_unk=True))
    table = proto.normalizer_spec.precompiled_charsmap
    spaces = [normalizers.Replace(Regex("^ +| +$"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    made.normalizer = normalizers.Sequence(
        [normalizers.Precompiled(table), *spaces] if table else spaces
    )
    made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    made.add_special_tokens([*tokenizer.all_special_tokens, *languages])
    framed = tokenizer.build_inputs_with_special_tokens([-1])
    own = [(made.id_to_token(token), token) for token in framed if token >= 0]
    layout = ["$A" if token < 0 else made.id_to_token(token) for token in framed]
    made.post_processor = processors.TemplateProcessing(layout, special_tokens=own)
    return made if made.encode(_SAMPLE).ids == tokenizer.encode(_SAMPLE) else None
