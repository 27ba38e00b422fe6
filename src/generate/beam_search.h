// Beam search, with the same choices and the same ending as transformers'. It knows nothing of the
// cache: the batcher keeps one fork of the prompt for each beam.
#pragma once

#include "generate/rules.h"

namespace flambeau {

struct Beam {
  Ints tokens;  ///< The prompt, and the reply so far.
  Sampler sampler;
  std::vector<Token> reply = {};
  /// The sum of the log-probabilities. Once it has finished, that over its length's penalty.
  float score = 0;
  int64_t parent = 0;  ///< Its position among the running beams of the step before.
  Finish finish = Finish::NotYet;
};

class BeamSearch {
 public:
  /// It refers to the options.
  BeamSearch(const RequestOptions& options, const Ints& prompt)
      : options_(options), running_{{prompt, Sampler(options, prompt)}} {}

  /// It starts with one, and has none once the search has ended.
  const std::vector<Beam>& running() const { return running_; }
  /// The best first.
  const std::vector<Beam>& finished() const { return finished_; }

  /// Takes the logits after each running beam. Throws a NotFiniteError if the model has overflowed.
  void advance(std::span<const float> logits, const Rules& rules);

 private:
  /// The score that a beam would have with each next token.
  std::vector<float> scores_after(const Beam& beam, std::span<const float> logits,
                                  const Rules& rules) const;
  float penalised(float score, int64_t length) const;
  bool has_ended() const;

  const RequestOptions& options_;
  std::vector<Beam> running_, finished_;
};

}  // namespace flambeau
