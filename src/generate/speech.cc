#include "generate/speech.h"

#include <cmath>
#include <ranges>

namespace flambeau {
namespace {

constexpr double kSampleRate = 16'000;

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

  /// Whether the window's samples are all 40 decibels or more below full scale.
  bool is_quiet(int64_t first) const {
    const auto own = samples_ | std::views::drop(first * speech_.hop) |
                     std::views::take(int64_t{speech_.frames} * speech_.hop);
    return std::ranges::all_of(own, [](float x) { return std::abs(x) < 0.01F; });
  }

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

/// What decoding has found out about a window.
struct Evidence {
  double no_speech_probability = 0, total_logprob = 0;
  int64_t tokens = 0;

  double mean_logprob() const {
    return total_logprob / static_cast<double>(std::max<int64_t>(tokens, 1));
  }
  /// The two thresholds are those of Whisper's authors. But Whisper is often sure of a word that it
  /// has invented for a quiet window, so there its confidence does not count.
  bool is_silent(bool is_quiet) const {
    return no_speech_probability > 0.6 && (is_quiet || mean_logprob() < -1);
  }
};

/// Whisper's greedy decoding rules for one window, as a Constraint.
struct SpeechRules {
  const stored::SpeechT& speech;
  int64_t end_of_text;
  bool has_timestamps;
  /// The tokens that each of the reply's first places allows: the language, and then the task. They
  /// are not in the prompt, because the logits of the first place tell whether there is speech.
  std::vector<std::vector<int>> lead;
  std::shared_ptr<Evidence> evidence = std::make_shared<Evidence>();

  bool is_timestamp(int64_t token) const {
    return speech.no_timestamps != 0 && token > speech.no_timestamps;
  }

  void operator()(const Ints& reply, std::span<float> logits) const {
    if (reply.empty() && speech.no_timestamps != 0) {  // The token before it stands for no speech.
      evidence->no_speech_probability =
          std::exp(logits[speech.no_timestamps - 1] - log_sum_exp(logits));
    }
    if (reply.size() < lead.size()) return allow_only(logits, lead[reply.size()]);
    const Ints text = part(reply, std::ssize(lead));
    for (const int token : speech.suppressed) logits[token] = -INFINITY;
    if (text.empty()) {
      for (const int token : speech.suppressed_at_start) logits[token] = -INFINITY;
    }
    if (has_timestamps) keep_timestamps_in_order(text, logits);
    evidence->total_logprob += highest_of(logits) - log_sum_exp(logits);
    ++evidence->tokens;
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

/// See SpeechRules::lead.
std::vector<std::vector<int>> lead_for(const stored::SpeechT& speech,
                                       const TranscriptionOptions& options, bool has_timestamps) {
  const bool translates = options.task == SpeechTask::Translate;
  if (speech.languages.empty() && translates) {
    throw InputError("this model knows one language, and cannot translate");
  }
  if (options.language && !contains(speech.languages, *options.language)) {
    throw InputError(cat("the token ", *options.language, " is none of the model's languages"));
  }
  std::vector<std::vector<int>> lead;
  if (!speech.languages.empty()) {
    lead.push_back(options.language ? std::vector{static_cast<int>(*options.language)}
                                    : speech.languages);
    if (options.task != SpeechTask::Unstated) {
      lead.push_back({translates ? speech.translate : speech.transcribe});
    }
  }
  if (!has_timestamps && speech.no_timestamps != 0) lead.push_back({speech.no_timestamps});
  return lead;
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

/// Cuts a window's text at its timestamps, which are `tick` seconds apart.
std::vector<Segment> segments_of(const Ints& text, const SpeechRules& rules, double start,
                                 double end, double tick) {
  std::vector<Segment> segments;
  double now = start;
  bool is_open = false;
  for (const int64_t token : text) {
    if (rules.is_timestamp(token)) {
      now =
          std::min(start + static_cast<double>(token - rules.speech.no_timestamps - 1) * tick, end);
      if (std::exchange(is_open, false)) segments.back().end = now;
      continue;
    }
    if (!std::exchange(is_open, true)) {
      const Evidence& window = *rules.evidence;
      segments.push_back({now, end, {}, window.mean_logprob(), window.no_speech_probability});
    }
    segments.back().tokens.push_back(token);
  }
  return segments;
}

}  // namespace

Transcript transcribe(Engine& engine, std::span<const float> samples,
                      const TranscriptionOptions& options) {
  const stored::GenerationT& model = engine.decoder().settings();
  if (!model.speech) throw InputError("this model takes no speech");
  if (!std::ranges::all_of(samples, [](float x) { return std::isfinite(x); })) {
    throw InputError("the audio has samples that are not finite");
  }
  if (options.max_new_tokens.value_or(0) < 0) throw InputError("max_new_tokens cannot be negative");
  const stored::SpeechT& speech = *model.speech;
  const Spectrogram audio(engine, samples);
  const bool has_timestamps =
      (options.timestamps || audio.frames() > speech.frames) && speech.no_timestamps != 0;
  std::vector<std::vector<int>> lead = lead_for(speech, options, has_timestamps);
  const int64_t frames_in_tick = speech.frames / model.source_positions;
  const auto seconds = [&](int64_t frames) {
    return static_cast<double>(std::min(frames * speech.hop, std::ssize(samples))) / kSampleRate;
  };
  Transcript all{{}, {}, options.language};
  // No segment is to start in the silence that pads short audio.
  const int64_t end = options.timestamps ? std::ssize(samples) / speech.hop : audio.frames();
  for (int64_t first = 0; first == 0 || first < end;) {
    const SpeechRules rules{speech, model.stop_tokens.at(0), has_timestamps, lead};
    Prompt prompt{joined(all.tokens.empty() ? options.prompt : Ints(), {model.start_tokens.at(0)}),
                  {.spectrogram = audio.window(first)}};
    RequestOptions decoding;
    const int64_t room = model.positions - std::ssize(prompt.tokens) - std::ssize(lead);
    if (room < 1) throw InputError("the prompt leaves no room for the transcript");
    decoding.max_new_tokens =
        std::ssize(lead) + std::min(options.max_new_tokens.value_or(room), room);
    decoding.constraint = rules;
    const Ints reply =
        whole_reply(engine, *engine.submit(std::move(prompt), decoding), options.interrupt);
    if (rules.evidence->is_silent(audio.is_quiet(first))) {
      first += speech.frames;
      continue;
    }
    if (!speech.languages.empty()) {  // The first window with speech decides the language.
      all.language = reply.at(0);
      lead[0] = {static_cast<int>(reply[0])};
    }
    Ints text = part(reply, std::ssize(lead));
    const std::optional<int64_t> time = cut_broken_segment(text, rules);
    const double tick = static_cast<double>(frames_in_tick * speech.hop) / kSampleRate;
    all.segments =
        joined(std::move(all.segments),
               segments_of(text, rules, seconds(first), seconds(first + speech.frames), tick));
    all.tokens = joined(std::move(all.tokens), text);
    first += time ? *time * frames_in_tick : speech.frames;
  }
  return all;
}

}  // namespace flambeau
