"""What a checkpoint's configs say about generating."""

from __future__ import annotations

import json
from typing import Any

from flambeau._errors import FormatError, InputError, UnsupportedError
from flambeau._runtime import Decoding, Generation
from flambeau.llm._convert import rotary
from flambeau.llm._convert.architecture import takes_speech
from flambeau.llm._options import DECODING, Options

# Settings that would change a greedy reply, each with the value at which it does nothing.
_NOT_IMPLEMENTED = {
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "force_words_ids")),
    **dict.fromkeys(("dola_layers", "watermarking_config")),
}


def generation_of(model: Any) -> Generation:
    config, given = model.config.get_text_config(decoder=True), model.generation_config
    generation = Generation()
    stops = given.eos_token_id
    generation.stop_tokens = [stops] if isinstance(stops, int) else list(stops or ())
    longest = getattr(config, "max_position_embeddings", None) or 0
    longest = min(max(getattr(config, "max_target_positions", longest), 0), 2**31 - 1)
    rope = getattr(config, "rope_parameters", None)
    generation.context = min(rotary.scaled_context(rope or {}, longest), 2**31 - 1)
    generation.positions = 0 if rope else longest
    if model.config.is_encoder_decoder:
        start = given.decoder_start_token_id
        start = given.bos_token_id if start is None else start
        tokens = [x for x in (start, given.forced_bos_token_id) if x is not None]
        if start is None or not all(0 <= token < config.vocab_size for token in tokens):
            raise FormatError("the model's decoder_start_token_id is missing, or is no token of it")
        generation.start_tokens = tokens
        generation.context = longest or getattr(config, "n_positions", 512)
        generation.source_positions = getattr(config, "max_source_positions", generation.positions)
    if not takes_speech(model.config):  # Its decoding has rules of its own.
        generation.set_decoding(_decoding_of(given, generation.stop_tokens, config.vocab_size))
    return generation


def _decoding_of(given: Any, stop_tokens: list[int], vocabulary: int) -> Decoding:
    for name, neutral in _NOT_IMPLEMENTED.items():
        if getattr(given, name, None) not in (None, neutral):
            raise UnsupportedError(
                f"generation_config.json sets {name}, which is not supported; remove it there"
            )
    chosen = {name: getattr(given, name, None) for name in DECODING}
    # As in transformers, a stop token is never a bad word, and an unknown token is passed over.
    ends = [[token] for token in stop_tokens]
    chosen["bad_words_ids"] = [x for x in chosen["bad_words_ids"] or () if list(x) not in ends]
    for name in "suppress_tokens", "begin_suppress_tokens":
        chosen[name] = [token for token in chosen[name] or () if 0 <= token < vocabulary]
    try:
        return Options(chosen).native.decoding
    except InputError as error:
        raise FormatError(f"generation_config.json: {error}") from None


def sampling_assets(model: Any) -> dict[str, str]:
    """JSON of the sampling options that the checkpoint recommends, if it samples."""
    given = model.generation_config
    if not given.do_sample:
        return {}
    chosen = {name: getattr(given, name) for name in ("top_k", "top_p", "min_p")}
    temperature = 1 if given.temperature is None else given.temperature
    options = {"temperature": temperature, **{name: x for name, x in chosen.items() if x}}
    return {"sampling.json": json.dumps(options)}
