#include "cli/step.h"

namespace flambeau {
namespace {

int64_t take_size(Shapes& shapes, const std::string& name, int64_t usual, int64_t least = 1) {
  const auto given = shapes.extract(name);
  if (!given) return usual;
  if (given.mapped().size() != 1 || given.mapped()[0] < least) {
    throw InputError(cat("expected one size of at least ", least, " for '", name, "'"));
  }
  return given.mapped()[0];
}

/// Each token differs from the one before, so that a mixture of experts uses many of its experts.
Ints made_up_tokens(int64_t first, int64_t count, int64_t vocabulary) {
  return mapped(sequence(first, first + count), [&](int64_t i) { return i * 7919 % vocabulary; });
}

}  // namespace

RepeatedStep::RepeatedStep(std::shared_ptr<const Model> model, bool encodes, Shapes shapes)
    : decoder_(std::move(model)), encodes_(encodes) {
  constexpr int64_t kUsualLength = 128;
  const stored::GenerationT& settings = decoder_.settings();
  const auto usual_within = [&](int64_t limit) {
    return limit == 0 ? kUsualLength : std::min(kUsualLength, limit / 2);
  };
  const int64_t sequences = take_size(shapes, "sequences", 1);
  tokens_ = take_size(shapes, "ids", sequences, sequences);
  context_ = take_size(shapes, "cache", usual_within(settings.positions), 0);
  if (settings.speech) {
    source_.spectrogram.resize(decoder_.mel_bins() * settings.speech->frames);
  } else if (decoder_.has_encoder()) {
    const int64_t length = take_size(shapes, "source", usual_within(settings.source_positions));
    source_.tokens = made_up_tokens(0, length, settings.vocabulary);
  }
  if (!shapes.empty()) {
    throw InputError(cat("a language model has no size '", shapes.begin()->first,
                         "'; it has ids, sequences and cache, and an encoder of text has source"));
  }
  cache_ = decoder_.new_cache((sequences + 1) * (pages_for(context_ + tokens_) +
                                                 pages_for(decoder_.length_of(source_)) + 1),
                              2 * sequences);
  const auto add = [&] { return PagedCache::Lock(cache_).add(); };
  for (int64_t i = 0; i < sequences; ++i) {
    Decoder::Row row{.sequence = add(),
                     .tokens = made_up_tokens(i, context_, settings.vocabulary),
                     .source = add()};
    if (decoder_.has_encoder()) decoder_.encode(cache_, row.source, source_);
    if (context_ > 0) decoder_.step(cache_, {row});
    row.tokens = made_up_tokens(i, (tokens_ + i) / sequences, settings.vocabulary);
    rows_.push_back(row);
  }
}

void RepeatedStep::run() {
  if (encodes_) {
    const int64_t sequence = PagedCache::Lock(cache_).add();
    decoder_.encode(cache_, sequence, source_);
    return PagedCache::Lock(cache_).remove(sequence);
  }
  // Forks take the step, since a recurrent state cannot be rolled back.
  std::vector<Decoder::Row> forks = rows_;
  for (Decoder::Row& row : forks) row.sequence = PagedCache::Lock(cache_).fork(row.sequence);
  decoder_.step(cache_, forks);
  for (const Decoder::Row& row : forks) PagedCache::Lock(cache_).remove(row.sequence);
}

std::string RepeatedStep::describe() const {
  const std::string source = cat("source [", decoder_.length_of(source_), "]");
  if (encodes_) return source;
  return cat("ids [", tokens_, "], sequences [", rows_.size(), "], cache [", context_, "]",
             decoder_.has_encoder() ? ", " + source : "");
}

}  // namespace flambeau
