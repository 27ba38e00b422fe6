#include "generate/sampler.h"

#include <cmath>
#include <cstring>

#include "base/error.h"
#include "runtime/random_stream.h"

namespace flambeau {
namespace {

/// A term whose logarithm is this far below the largest adds nothing to a sum of doubles.
constexpr double kNegligible = -37;

struct Candidate {
  double weight;
  int64_t token;

  bool operator<(const Candidate& other) const {
    return weight != other.weight ? weight > other.weight : token < other.token;
  }
};

/// NaN if any logit is NaN. Vectorised by hand, since compilers do not vectorise a float maximum.
float highest_of(std::span<const float> logits) {
  using Lanes = float __attribute__((vector_size(16)));
  constexpr size_t kLanes = sizeof(Lanes) / sizeof(float);
  Lanes best = Lanes{} - INFINITY, strays{};
  const auto add = [&](const float* first, size_t count) {
    Lanes next = best;
    std::memcpy(&next, first, count * sizeof(float));
    best = next > best ? next : best;
    strays = next >= -INFINITY ? strays : next;
  };
  size_t done = 0;
  for (; done + kLanes <= logits.size(); done += kLanes) add(&logits[done], kLanes);
  if (done < logits.size()) add(&logits[done], logits.size() - done);
  return std::max({best[0], best[1], best[2], best[3]}) + strays[0] + strays[1] + strays[2] +
         strays[3];
}

double total_of(const std::vector<Candidate>& candidates) {
  double total = 0;
  for (const Candidate& each : candidates) total += each.weight;
  return total;
}

/// Top-p: keeps the smallest set of most likely candidates that has `share` of the total weight.
void keep_nucleus(std::vector<Candidate>& candidates, double share) {
  const double total = total_of(candidates);
  // Candidates below this floor cannot matter even together, and need no sorting.
  const double floor = std::min((1 - share) * total / static_cast<double>(candidates.size()), 1.0);
  std::erase_if(candidates, [&](const Candidate& each) { return each.weight < floor; });
  std::sort(candidates.begin(), candidates.end());
  size_t kept = 0;
  for (double sum = 0; kept < candidates.size() && sum < share * total; ++kept) {
    sum += candidates[kept].weight;
  }
  candidates.resize(kept);
}

/// The `count` highest logits, in descending order.
std::vector<Candidate> highest_few(std::span<const float> logits, size_t count) {
  std::vector<Candidate> heap;
  for (int64_t token = 0; count > 0 && token < std::ssize(logits); ++token) {
    if (heap.size() == count) {
      if (logits[token] <= heap.front().weight) continue;
      std::pop_heap(heap.begin(), heap.end());
      heap.pop_back();
    }
    heap.push_back({logits[token], token});
    std::push_heap(heap.begin(), heap.end());
  }
  std::sort_heap(heap.begin(), heap.end());
  return heap;
}

}  // namespace

void forbid(std::span<float> logits) { std::ranges::fill(logits, -INFINITY); }

void allow_only(std::span<float> logits, std::span<const int> tokens) {
  const std::vector<float> kept = mapped(tokens, [&](int token) { return logits[token]; });
  forbid(logits);
  for (size_t i = 0; i < tokens.size(); ++i) logits[tokens[i]] = kept[i];
}

double log_sum_exp(std::span<const float> logits) {
  const float highest = highest_of(logits);
  double total = 0;
  for (const float logit : logits) {
    if (logit - highest > kNegligible) total += std::exp(logit - highest);
  }
  return highest + std::log(total);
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
  if (options_.repetition_penalty == 1) return;
  for (const int64_t token : prompt) seen_[token] = 0;
}

Token Sampler::pick(std::span<float> logits, std::optional<int> forced) {
  if (!std::isfinite(highest_of(logits))) {
    throw NotFiniteError("the model gave logits that are not finite");
  }
  const std::vector<float> own(logits.begin(), options_.logprobs ? logits.end() : logits.begin());
  adjust(logits);
  if (forced) allow_only(logits, {&*forced, 1});
  const float highest = highest_of(logits);
  if (!std::isfinite(highest)) throw InputError("the options leave no token to pick");
  Token token{options_.temperature == 0 ? position_of(logits, highest) : draw(logits, highest)};
  ++seen_[reply_.emplace_back(token.id)];
  if (!options_.logprobs) return token;
  const double total = log_sum_exp(own);
  token.logprob = static_cast<float>(own[token.id] - total);
  for (const auto& [logit, id] : highest_few(own, *options_.logprobs)) {
    token.top_logprobs.emplace_back(id, logit - total);
  }
  return token;
}

void Sampler::adjust(std::span<float> logits) const {
  const Sampling& o = options_;
  for (const auto& [token, bias] : *o.logit_bias) logits[token] += static_cast<float>(bias);
  if (o.repetition_penalty != 1 || o.presence_penalty != 0 || o.frequency_penalty != 0) {
    const auto factor = static_cast<float>(o.repetition_penalty);
    for (const auto& [token, count] : seen_) {
      float& logit = logits[token];
      logit = logit < 0 ? logit * factor : logit / factor;
      if (count == 0) continue;
      logit -=
          static_cast<float>(o.presence_penalty + o.frequency_penalty * static_cast<double>(count));
    }
  }
  if (o.constraint) o.constraint(reply_, logits);
}

int64_t Sampler::draw(std::span<const float> logits, float highest) {
  const Sampling& o = options_;
  const double least = o.top_k ? highest_few(logits, *o.top_k).back().weight : -INFINITY;
  std::vector<Candidate> candidates;
  for (int64_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < least || logits[token] == -INFINITY) continue;
    const double exponent = (static_cast<double>(logits[token]) - highest) / o.temperature;
    if (exponent > kNegligible) {
      candidates.push_back({std::exp(static_cast<float>(exponent)), token});
    }
  }
  if (o.top_p < 1) keep_nucleus(candidates, o.top_p);
  std::erase_if(candidates, [&](const Candidate& each) { return each.weight < o.min_p; });
  double left = std::ldexp(random_() >> 11, -53) * total_of(candidates);
  for (const Candidate& each : candidates) {
    left -= each.weight;
    if (left < 0) return each.token;
  }
  return candidates.back().token;
}

}  // namespace flambeau
