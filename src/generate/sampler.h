// Picks a reply's next token from the logits. In order: the bias, the penalties, the rules, the
// constraint, the temperature, top-k, top-p and min-p.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <span>

#include "abi/container.h"
#include "base/containers.h"
#include "base/error.h"
#include "generate/distribution.h"

namespace flambeau {

/// Sets to minus infinity the logit of each token that may not come next. It is called once for
/// each token, in order, on whichever thread runs the step.
using Constraint = std::function<void(const Ints& reply, std::span<float> logits)>;

/// Helpers for writing constraints.
void forbid(std::span<float> logits);
void allow_only(std::span<float> logits, std::span<const int> tokens);

using LogitBias = std::map<int64_t, double>;

/// docs/llm.md describes each option.
struct Sampling {
  double temperature = 0;
  std::optional<int64_t> top_k = std::nullopt;
  double top_p = 1, min_p = 0;
  double presence_penalty = 0, frequency_penalty = 0;
  stored::DecodingT decoding = {};  ///< The options that a checkpoint may set.
  /// It may list every token, so the replies to one request share one copy.
  std::shared_ptr<const LogitBias> logit_bias = std::make_shared<const LogitBias>();
  std::optional<uint64_t> seed = std::nullopt;
  /// The reply's index, which is mixed into the seed so that replies to one prompt differ.
  uint32_t choice = 0;
  /// If set, a token comes with its log-probability, and with this many of the most likely tokens.
  std::optional<int64_t> logprobs = std::nullopt;
  Constraint constraint = {};

  /// Throws an InputError that names what is out of range.
  void check(int64_t vocabulary) const;
};

struct NotFiniteError : Error {
  NotFiniteError() : Error("the model gave logits that are not finite") {}
};

struct Token {
  int64_t id = 0;
  /// These come from the model's raw logits, before any sampling option is applied.
  float logprob = 0;
  std::vector<std::pair<int64_t, float>> top_logprobs = {};
};

/// A token, with its log-probability and the `likeliest` most likely tokens if that is set.
Token token_with(int64_t id, std::span<const float> logits, std::optional<int64_t> likeliest);

/// Changes some logits, and returns whether it did.
using Adjustment = std::function<bool(std::span<float> logits)>;

/// Each reply has its own sampler, with its own random numbers. So a reply depends only on its
/// logits and its seed.
class Sampler {
 public:
  Sampler(Sampling options, const Ints& prompt);

  /// Modifies the logits. Throws a NotFiniteError if the model has overflowed.
  Token pick(std::span<float> logits, const Adjustment& rules = {});

  // These are the first and the last part of `pick`, for a caller that chooses the token itself.
  /// Returns whether any option changes the logits.
  bool adjust(std::span<float> logits, const Adjustment& rules) const;
  void note(int64_t token) { ++seen_[reply_.emplace_back(token)]; }

 private:
  int64_t draw(std::span<float> logits, float highest);

  Sampling options_;
  Ints reply_;
  /// How often each token occurs in the reply. Tokens that occur only in the prompt map to zero.
  std::map<int64_t, int64_t> seen_;
  std::mt19937_64 random_;
};

}  // namespace flambeau
