// Whisper, from samples to tokens.
#pragma once

#include "generate/engine.h"

namespace flambeau {

/// With Unstated, the prompt has no task token.
enum class SpeechTask : uint8_t { Transcribe, Translate, Unstated };

struct TranscriptionOptions {
  std::optional<int64_t> language = std::nullopt;  ///< A token. By default it is detected.
  SpeechTask task = SpeechTask::Transcribe;
  std::optional<int64_t> max_new_tokens = std::nullopt;  ///< For each window.
  /// Is called between steps. It may throw to stop the work.
  std::function<void()> interrupt = {};
};

/// Audio that is longer than the encoder's window is decoded with timestamps, and each window
/// starts where the last whole segment ended. The timestamps are among the tokens.
Ints transcribe(Engine& engine, std::span<const float> samples,
                const TranscriptionOptions& options);

}  // namespace flambeau
