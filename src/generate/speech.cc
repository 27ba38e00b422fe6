#include "generate/speech.h"

#include <cmath>

namespace flambeau {
namespace {

/// The log-mel spectrogram of a whole recording. Short audio is padded with silence.
class Spectrogram {
 public:
  Spectrogram(const Engine& engine, std::span<const float> samples)
      : speech_(*engine.decoder().settings().speech),
        bins_(engine.decoder().mel_bins()),
        samples_(samples),
        length_(std::max(std::ssize(samples), int64_t{speech_.frames} * speech_.hop)) {
    Session session(engine.model());
    const int method = engine.model()->find_function("spectrogram");
    std::vector<float> piece((speech_.frames - 1) * speech_.hop + speech_.frame_samples);
    for (int64_t first = 0; first < frames(); first += speech_.frames) {
      const int64_t start = first * speech_.hop - speech_.frame_samples / 2;
      for (int64_t i = 0; i < std::ssize(piece); ++i) piece[i] = sample(start + i);
      const TensorView input{piece.data(), DType::F32, {std::ssize(piece)}};
      pieces_.push_back(std::move(session.run({&input, 1}, method).at(0)));
    }
    for (int64_t bin = 0; bin < bins_; ++bin) {
      for (int64_t frame = 0; frame < frames(); ++frame) peak_ = std::max(peak_, at(bin, frame));
    }
  }

  int64_t frames() const { return length_ / speech_.hop; }

  /// The encoder's input: clamped to 80 decibels below the peak, and scaled to about [-1, 1].
  std::vector<float> window(int64_t first) const {
    std::vector<float> window(bins_ * speech_.frames);
    const int64_t count = std::min<int64_t>(speech_.frames, frames() - first);
    for (int64_t bin = 0; bin < bins_; ++bin) {
      for (int64_t i = 0; i < count; ++i) {
        window[bin * speech_.frames + i] = (std::max(at(bin, first + i), peak_ - 8) + 4) / 4;
      }
    }
    return window;
  }

 private:
  /// The audio is reflected at both ends.
  float sample(int64_t position) const {
    position = position < length_ ? std::abs(position) : 2 * (length_ - 1) - position;
    return position >= 0 && position < std::ssize(samples_) ? samples_[position] : 0;
  }

  float at(int64_t bin, int64_t frame) const {
    const int width = speech_.frames, place = static_cast<int>(frame);
    return static_cast<const float*>(
        pieces_[place / width].memory.data())[bin * width + place % width];
  }

  const stored::SpeechT& speech_;
  int64_t bins_;
  std::span<const float> samples_;
  int64_t length_;
  std::vector<OutputTensor> pieces_;
  float peak_ = -INFINITY;
};

/// Whisper's decoding rules for one window, as a Constraint.
struct SpeechRules {
  const stored::SpeechT& speech;
  int64_t end_of_text;
  bool has_timestamps;
  /// When the language is being detected: the prompt tokens to force after the language token.
  std::optional<std::vector<int>> after_language;

  int64_t lead() const { return after_language ? 1 + std::ssize(*after_language) : 0; }
  bool is_timestamp(int64_t token) const {
    return speech.no_timestamps != 0 && token > speech.no_timestamps;
  }

  void operator()(const Ints& reply, std::span<float> logits) const {
    if (after_language && std::ssize(reply) < lead()) {
      if (reply.empty()) return allow_only(logits, speech.languages);
      return allow_only(logits, {&(*after_language)[reply.size() - 1], 1});
    }
    const Ints text = part(reply, lead());
    for (const int token : speech.suppressed) logits[token] = -INFINITY;
    if (text.empty()) {
      for (const int token : speech.suppressed_at_start) logits[token] = -INFINITY;
    }
    if (has_timestamps) keep_timestamps_in_order(text, logits);
  }

  /// A segment is text between two timestamps, and time never goes back.
  void keep_timestamps_in_order(const Ints& text, std::span<float> logits) const {
    const std::span words = logits.first(speech.no_timestamps + 1);
    const std::span times = logits.subspan(words.size());
    words.back() = -INFINITY;
    if (text.empty()) {
      forbid(words);
      return forbid(times.subspan(std::min<size_t>(speech.first_timestamps, times.size())));
    }
    const bool closes =
        is_timestamp(text.back()) && text.size() > 1 && !is_timestamp(text.end()[-2]);
    if (is_timestamp(text.back())) forbid(closes ? words.first(end_of_text) : times);
    const int64_t latest = std::ranges::max(text) - std::ssize(words);
    forbid(times.first(std::max<int64_t>(closes ? latest : latest + 1, 0)));
    if (log_sum_exp(times) > std::ranges::max(words)) forbid(words);
  }
};

/// The prompt tokens that follow the start token and the language token.
std::vector<int> task_tokens(const stored::SpeechT& speech, const TranscriptionOptions& options,
                             bool has_timestamps) {
  const bool translates = options.task == SpeechTask::Translate;
  if (speech.languages.empty() && translates) {
    throw InputError("this model knows one language, and cannot translate");
  }
  if (options.language && !contains(speech.languages, *options.language)) {
    throw InputError(cat("the token ", *options.language, " is none of the model's languages"));
  }
  std::vector<int> tokens;
  if (!speech.languages.empty() && options.task != SpeechTask::Unstated) {
    tokens.push_back(translates ? speech.translate : speech.transcribe);
  }
  if (!has_timestamps && speech.no_timestamps != 0) tokens.push_back(speech.no_timestamps);
  return tokens;
}

Ints whole_reply(Engine& engine, Request& request, const std::function<void()>& interrupt) {
  Ints reply;
  try {
    for (Request::OutputDelta delta; delta.finish == Finish::NotYet;) {
      if (interrupt) interrupt();
      delta = engine.next(request);
      for (const Token& token : delta.tokens) reply.push_back(token.id);
      if (delta.finish == Finish::Stop) reply.pop_back();
    }
  } catch (const std::exception&) {
    engine.cancel(request);
    throw;
  }
  return reply;
}

/// Drops a last segment that the window's end cut short, and returns the timestamp of its start.
std::optional<int64_t> cut_broken_segment(Ints& text, const SpeechRules& rules) {
  const auto is_time = [&](int64_t i) { return rules.is_timestamp(text[i]); };
  const int64_t size = std::ssize(text);
  if (size > 1 && is_time(size - 1) && !is_time(size - 2)) return std::nullopt;
  for (int64_t i = size - 2; i >= 0; --i) {
    if (!is_time(i) || !is_time(i + 1)) continue;
    const int64_t time = text[i] - rules.speech.no_timestamps - 1;
    if (time == 0) break;  // The next window would be this one again.
    text.resize(i + 2);
    return time;
  }
  return std::nullopt;
}

}  // namespace

Ints transcribe(Engine& engine, std::span<const float> samples,
                const TranscriptionOptions& options) {
  const stored::GenerationT& model = engine.decoder().settings();
  if (!model.speech) throw InputError("this model takes no speech");
  if (!std::ranges::all_of(samples, [](float x) { return std::isfinite(x); })) {
    throw InputError("the audio has samples that are not finite");
  }
  if (options.max_new_tokens.value_or(0) < 0) throw InputError("max_new_tokens cannot be negative");
  const stored::SpeechT& speech = *model.speech;
  const Spectrogram audio(engine, samples);
  const bool has_timestamps = audio.frames() > speech.frames && speech.no_timestamps != 0;
  const std::vector<int> task = task_tokens(speech, options, has_timestamps);
  std::optional<int64_t> language = options.language;
  Ints transcript;
  for (int64_t first = 0; first < audio.frames();) {
    SpeechRules rules{speech, model.stop_tokens.at(0), has_timestamps, std::nullopt};
    Prompt prompt{{model.start_tokens.at(0)}, {.spectrogram = audio.window(first)}};
    if (!language && !speech.languages.empty()) {
      rules.after_language = task;
    } else {
      if (language) prompt.tokens.push_back(*language);
      prompt.tokens.insert(prompt.tokens.end(), task.begin(), task.end());
    }
    RequestOptions decoding;
    const int64_t room = model.positions - std::ssize(prompt.tokens) - rules.lead();
    decoding.max_new_tokens = rules.lead() + std::min(options.max_new_tokens.value_or(room), room);
    decoding.constraint = rules;
    const Ints reply =
        whole_reply(engine, *engine.submit(std::move(prompt), decoding), options.interrupt);
    if (rules.after_language) language = reply.at(0);
    Ints text = part(reply, rules.lead());
    const std::optional<int64_t> time = cut_broken_segment(text, rules);
    first += time ? *time * (speech.frames / model.source_positions) : speech.frames;
    transcript = joined(std::move(transcript), text);
  }
  return transcript;
}

}  // namespace flambeau
