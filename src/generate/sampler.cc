#include "generate/sampler.h"

#include <cmath>

#include "base/error.h"
#include "runtime/random_stream.h"

namespace flambeau {

void forbid(std::span<float> logits) { std::ranges::fill(logits, -INFINITY); }

void allow_only(std::span<float> logits, std::span<const int> tokens) {
  const std::vector<float> kept = mapped(tokens, [&](int token) { return logits[token]; });
  forbid(logits);
  for (size_t i = 0; i < tokens.size(); ++i) logits[tokens[i]] = kept[i];
}

void Sampling::check(int64_t vocabulary) const {
  const auto expect = [](bool holds, std::string_view what, auto value) {
    if (!holds) throw InputError(cat("expected ", what, ", got ", value));
  };
  expect(temperature >= 0, "a temperature of at least 0", temperature);
  expect(top_k.value_or(1) > 0, "a top_k of at least 1", top_k.value_or(1));
  expect(top_p > 0 && top_p <= 1, "0 < top_p <= 1", top_p);
  expect(min_p >= 0 && min_p <= 1, "0 <= min_p <= 1", min_p);
  // Beyond this, a logit could overflow.
  constexpr double kLargest = 1e20;
  const double repetition_penalty = decoding.repetition_penalty;
  expect(repetition_penalty > 1 / kLargest && repetition_penalty < kLargest,
         "a finite repetition_penalty above 0", repetition_penalty);
  expect(std::abs(presence_penalty) < kLargest, "a finite presence_penalty", presence_penalty);
  expect(std::abs(frequency_penalty) < kLargest, "a finite frequency_penalty", frequency_penalty);
  expect(logprobs.value_or(0) >= 0, "logprobs of at least 0", logprobs.value_or(0));
  const std::string tokens = cat("the tokens of logit_bias to be from 0 to ", vocabulary - 1);
  for (const auto& [token, bias] : *logit_bias) {
    expect(token >= 0 && token < vocabulary, tokens, token);
    expect(bias < kLargest, "a logit_bias that is finite, or minus infinity", bias);
  }
}

Sampler::Sampler(Sampling options, const Ints& prompt) : options_(std::move(options)) {
  const uint64_t seed = RandomStream{options_.seed}.next()[0];
  std::seed_seq words{static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32),
                      options_.choice};
  random_.seed(words);
  if (options_.decoding.repetition_penalty == 1) return;
  for (const int64_t token : prompt) seen_[token] = 0;
}

Token token_with(int64_t id, std::span<const float> logits, std::optional<int64_t> likeliest) {
  Token token{id};
  if (!likeliest) return token;
  const double total = log_sum_exp(logits);
  token.logprob = static_cast<float>(logits[id] - total);
  for (const auto& [logit, other] : highest_few(logits, *likeliest)) {
    token.top_logprobs.emplace_back(other, logit - total);
  }
  return token;
}

Token Sampler::pick(std::span<float> logits, const Adjustment& rules) {
  float highest = highest_of(logits);
  if (!std::isfinite(highest)) throw NotFiniteError();
  const std::vector<float> own(logits.begin(), options_.logprobs ? logits.end() : logits.begin());
  if (adjust(logits, rules)) highest = highest_of(logits);
  if (!std::isfinite(highest)) throw InputError("the options leave no token to pick");
  note(options_.temperature == 0 ? position_of(logits, highest) : draw(logits, highest));
  return token_with(reply_.back(), own, options_.logprobs);
}

bool Sampler::adjust(std::span<float> logits, const Adjustment& rules) const {
  const Sampling& o = options_;
  for (const auto& [token, bias] : *o.logit_bias) logits[token] += static_cast<float>(bias);
  const bool has_penalty =
      o.decoding.repetition_penalty != 1 || o.presence_penalty != 0 || o.frequency_penalty != 0;
  if (has_penalty) {
    const auto factor = static_cast<float>(o.decoding.repetition_penalty);
    for (const auto& [token, count] : seen_) {
      float& logit = logits[token];
      logit = logit < 0 ? logit * factor : logit / factor;
      if (count == 0) continue;
      logit -=
          static_cast<float>(o.presence_penalty + o.frequency_penalty * static_cast<double>(count));
    }
  }
  const bool is_ruled = rules && rules(logits);
  if (o.constraint) o.constraint(reply_, logits);
  return !o.logit_bias->empty() || is_ruled || has_penalty || o.constraint;
}

// Top-p needs no sorting. A token is in the nucleus if the more likely ones weigh less than top_p
// of the total. If the token that is drawn is not, then the draw is repeated among those.
int64_t Sampler::draw(std::span<float> logits, float highest) {
  const Sampling& o = options_;
  Distribution tokens(logits, highest,
                      o.top_k ? highest_few(logits, *o.top_k).back().logit : -INFINITY,
                      o.temperature);
  const double nucleus = o.top_p * tokens.total();
  if (o.min_p > 0) tokens.keep_at_least(static_cast<float>(o.min_p));
  while (true) {
    const int64_t token = tokens.token_at(std::ldexp(random_() >> 11, -53));
    if (o.top_p == 1) return token;
    tokens.keep_ahead_of(token);
    if (tokens.total() < nucleus) return token;
  }
}

}  // namespace flambeau
