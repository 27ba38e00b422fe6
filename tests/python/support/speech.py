"""A tiny Whisper with random weights."""

import torch
import transformers

END, START, ENGLISH, FRENCH, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = range(256, 263)


def save_tiny_whisper(folder):
    torch.manual_seed(0)
    tokens = {
        "decoder_start_token_id": START,
        "eos_token_id": END,
        "pad_token_id": END,
        "bos_token_id": END,
    }
    config = transformers.WhisperConfig(
        **{"vocab_size": NO_TIMESTAMPS + 52, "d_model": 48, "num_mel_bins": 20, "init_std": 0.3},
        **{"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64},
        **{"max_source_positions": 50, "max_target_positions": 24, **tokens},
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        lang_to_id={"<|en|>": ENGLISH, "<|fr|>": FRENCH},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        no_timestamps_token_id=NO_TIMESTAMPS,
        suppress_tokens=[*range(0, 256, 2), *range(START, NO_TIMESTAMPS)],
        begin_suppress_tokens=[END, *range(100)],
        **{"max_initial_timestamp_index": 5, "max_length": 24, "is_multilingual": True, **tokens},
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=1)
    model.save_pretrained(folder)
    extractor.save_pretrained(folder)
    return model, extractor
