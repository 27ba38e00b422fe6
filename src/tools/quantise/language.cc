#include "tools/quantise/language.h"

#include <cmath>

#include "generate/decoder.h"
#include "generate/sampler.h"

namespace flambeau {
namespace {

/// The model writes this many texts of this length, in batches that bound the KV cache.
constexpr int64_t kOwnTexts = 32, kOwnTokens = 128, kBatch = 16;
constexpr int64_t kRandomSourceTokens = 48;
constexpr uint64_t kSeed = 0;
/// A user's text is cut into pieces of this length, and the last few of each reach the output
/// layer.
constexpr int64_t kLongestPiece = 512, kScoredTokens = 48;
/// Each layer's error is measured on this many tokens, of which one text gives at most half.
constexpr int64_t kProbedTokens = 192;

struct Passage {
  Ints tokens;
  Ints source = {};  ///< For an encoder-decoder.
};

/// Passages in a KV cache of their own, with room for `more` tokens after each.
class Batch {
 public:
  Batch(Decoder& decoder, std::span<const Passage> passages, int64_t more) : decoder_(decoder) {
    int64_t pages = 0;
    for (const Passage& each : passages) {
      pages += pages_for(std::ssize(each.tokens) + more) + pages_for(std::ssize(each.source));
    }
    cache_ = decoder.new_cache(pages, 2 * std::ssize(passages));
    for (const Passage& each : passages) {
      Decoder::Row& row = rows_.emplace_back(PagedCache::Lock(cache_).add(), each.tokens);
      if (each.source.empty()) continue;
      row.source = PagedCache::Lock(cache_).add();
      decoder.encode(cache_, row.source, {each.source});
    }
  }

  /// The next step's tokens, which start as the passages'.
  std::vector<Decoder::Row>& rows() { return rows_; }
  std::span<float> step() { return decoder_.step(cache_, rows_); }

  /// The logits of each passage's last tokens.
  std::span<float> score() {
    for (Decoder::Row& row : rows_) row.wanted = std::min(std::ssize(row.tokens), kScoredTokens);
    return step();
  }

 private:
  Decoder& decoder_;
  ObjectRef cache_;
  std::vector<Decoder::Row> rows_;
};

class Corpus {
 public:
  Corpus(std::vector<Ints> texts, Ints start, Progress progress)
      : texts_(std::move(texts)), start_(std::move(start)), progress_(std::move(progress)) {}

  void read_or_write(Decoder& decoder) {
    const stored::GenerationT& model = decoder.settings();
    passages_ = texts_.empty() ? random_beginnings(model) : pieces(model);
    const bool writes = texts_.empty() || decoder.has_encoder();
    const size_t together = writes ? kBatch : 1;
    for (size_t first = 0; first < passages_.size(); first += together) {
      const auto some =
          std::span(passages_).subspan(first, std::min(together, passages_.size() - first));
      if (writes) {
        write(decoder, some, first);
      } else {
        progress_("calibrating", first, passages_.size());
        Batch(decoder, some, 0).score();
      }
    }
  }

  /// The square roots of the next tokens' probabilities. For small changes, the square of their
  /// relative error is half of the mean KL divergence.
  OutputTensor probe(Decoder& decoder) const {
    std::vector<Passage> some;
    for (int64_t left = kProbedTokens; left > 0 && some.size() < passages_.size();) {
      Ints& tokens = some.emplace_back(passages_[some.size()]).tokens;
      tokens.resize(std::min({std::ssize(tokens), kProbedTokens / 2, left}));
      left -= std::ssize(tokens);
    }
    const std::span<float> logits = Batch(decoder, some, 0).score();
    const size_t vocabulary = decoder.settings().vocabulary;
    for (size_t first = 0; first < logits.size(); first += vocabulary) {
      const std::span<float> row = logits.subspan(first, vocabulary);
      const Distribution next(row, highest_of(row), -INFINITY, 1);
      const auto factor = static_cast<float>(1 / next.total());
      for (float& weight : row) weight = std::sqrt(weight * factor);
    }
    return copy_of({logits.data(), DType::F32, {std::ssize(logits)}});
  }

 private:
  static int64_t limited(int64_t tokens, int64_t positions) {
    return positions == 0 ? tokens : std::min(tokens, positions);
  }
  static Passage passage_of(const stored::GenerationT& model, Ints text) {
    if (model.start_tokens.empty()) return {std::move(text)};
    return {{model.start_tokens.begin(), model.start_tokens.end()}, std::move(text)};
  }

  std::vector<Passage> random_beginnings(const stored::GenerationT& model) const {
    std::mt19937_64 random(kSeed);  // NOLINT(bugprone-random-generator-seed)
    const int64_t count =
        model.start_tokens.empty() ? 1 : limited(kRandomSourceTokens, model.source_positions);
    return mapped(sequence(0, kOwnTexts), [&](int64_t /*text*/) {
      Ints drawn(count);
      std::ranges::generate(drawn,
                            [&] { return static_cast<int64_t>(random() % model.vocabulary); });
      return passage_of(model, model.start_tokens.empty() ? joined(start_, drawn) : drawn);
    });
  }

  std::vector<Passage> pieces(const stored::GenerationT& model) const {
    const int64_t longest = limited(
        kLongestPiece, model.start_tokens.empty() ? model.positions : model.source_positions);
    std::vector<Passage> all;
    for (const Ints& text : texts_) {
      for (int64_t first = 0; first < std::ssize(text); first += longest) {
        all.push_back(
            passage_of(model, part(text, first, std::min(first + longest, std::ssize(text)))));
      }
    }
    return all;
  }

  /// `first` is the position of these passages among all.
  void write(Decoder& decoder, std::span<Passage> passages, size_t first) const {
    const stored::GenerationT& model = decoder.settings();
    const int64_t count = limited(kOwnTokens, model.positions) - std::ssize(passages[0].tokens);
    Batch batch(decoder, passages, std::max<int64_t>(count, 0));
    Sampler sampler({.temperature = 1, .seed = kSeed + first}, {});
    for (int64_t done = 0; done < count; ++done) {
      progress_("calibrating", first * count + done * passages.size(), passages_.size() * count);
      const std::span<float> logits = batch.step();
      for (size_t i = 0; i < passages.size(); ++i) {
        const int64_t token =
            sampler.pick(logits.subspan(i * model.vocabulary, model.vocabulary)).id;
        passages[i].tokens.push_back(token);
        batch.rows()[i].tokens = {token};
      }
    }
  }

  std::vector<Ints> texts_;
  Ints start_;
  Progress progress_;
  std::vector<Passage> passages_;
};

}  // namespace

Samples language_samples(std::vector<Ints> texts, Ints start, Progress progress) {
  const auto corpus =
      std::make_shared<Corpus>(std::move(texts), std::move(start), std::move(progress));
  return {[corpus](Session& session) {
            Decoder decoder(session);
            corpus->read_or_write(decoder);
            return std::vector<OutputTensor>();
          },
          [corpus](Session& session) {
            Decoder decoder(session);
            std::vector<OutputTensor> outputs;
            outputs.push_back(corpus->probe(decoder));
            return outputs;
          }};
}

}  // namespace flambeau
