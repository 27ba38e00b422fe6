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
  bool timestamps = false;  ///< Audio that is longer than one window always has them.
  /// What the first words are to go on from: the token that marks such a text, and then the text.
  Ints prompt = {};
  /// Is called between steps. It may throw to stop the work.
  std::function<void()> interrupt = {};
};

/// Some words, and when they were said, in seconds. The last two fields are of its window.
struct Segment {
  double start, end;
  Ints tokens;
  double mean_logprob, no_speech_probability;
};

struct Transcript {
  Ints tokens;  ///< With any timestamps.
  std::vector<Segment> segments;
  std::optional<int64_t> language;
};

/// Audio that is longer than the encoder's window is decoded with timestamps, and each window
/// starts where the last whole segment ended. A window that the model finds silent is left out.
Transcript transcribe(Engine& engine, std::span<const float> samples,
                      const TranscriptionOptions& options);

}  // namespace flambeau
