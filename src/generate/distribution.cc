#include "generate/distribution.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numbers>

namespace flambeau {
namespace {

// Compilers vectorise neither a maximum of floats nor `exp`, so these loops are written in vectors.
using Floats = float __attribute__((vector_size(16)));
using Integers = int32_t __attribute__((vector_size(16)));
constexpr size_t kFloats = sizeof(Floats) / sizeof(float);

/// So many weights are summed in float32.
constexpr size_t kBlockTokens = 256;
/// A term whose logarithm is this far below the largest adds nothing to a sum of doubles.
constexpr float kNegligible = -37;

/// Calls `visit(first, count, vector)` for each vector of `x`. `padding` fills out the last.
template <class Visit>
void for_vectors(std::span<const float> x, float padding, const Visit& visit) {
  const auto take = [&](size_t first, size_t count) {
    Floats next = Floats{} + padding;
    std::memcpy(&next, &x[first], count * sizeof(float));
    visit(first, count, next);
  };
  size_t done = 0;
  for (; done + kFloats <= x.size(); done += kFloats) take(done, kFloats);
  if (done < x.size()) take(done, x.size() - done);
}

/// For x <= 0. It is exactly 1 at zero, and zero for NaN and for a negligible result.
Floats exp_of(Floats x) {
  constexpr float kShifter = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  const Floats shifted = x * std::numbers::log2e_v<float> + kShifter;
  const Floats r = x - (shifted - kShifter) * std::numbers::ln2_v<float>;
  const Floats near_one =
      1 + r * (1 + r * (0.4999924F + r * (0.1666711F + r * (0.0418901F + r * 0.0083125F))));
  using Bits = uint32_t __attribute__((vector_size(16)));
  const Bits scaled = std::bit_cast<Bits>(near_one) + (std::bit_cast<Bits>(shifted) << 23);
  return x > kNegligible ? std::bit_cast<Floats>(scaled) : Floats{};
}

double sum_of(Floats x) { return (x[0] + x[1]) + (x[2] + x[3]); }

std::span<const float> block_of(std::span<const float> x, size_t first) {
  return x.subspan(first, std::min(kBlockTokens, x.size() - first));
}

}  // namespace

float highest_of(std::span<const float> logits) {
  // Two halves are walked together, since each maximum must wait for the one before it.
  const size_t half = logits.size() / (2 * kFloats) * kFloats;
  Floats first = Floats{} - INFINITY, second = first;
  Integers is_number = Integers{} - 1;
  const auto add = [&](Floats& best, Floats next) {
    best = best > next ? best : next;
    is_number &= next >= -INFINITY;
  };
  for_vectors(logits.first(half), 0, [&](size_t at, size_t /*count*/, Floats next) {
    add(first, next);
    std::memcpy(&next, &logits[half + at], sizeof next);
    add(second, next);
  });
  for_vectors(logits.subspan(2 * half), -INFINITY,
              [&](size_t /*at*/, size_t /*count*/, Floats next) { add(first, next); });
  add(first, second);
  const bool has_nan = (is_number[0] & is_number[1] & is_number[2] & is_number[3]) == 0;
  return has_nan ? NAN : std::max({first[0], first[1], first[2], first[3]});
}

std::vector<Ranked> highest_few(std::span<const float> logits, size_t count) {
  std::vector<Ranked> heap;
  for (int64_t token = 0; count > 0 && token < std::ssize(logits); ++token) {
    if (heap.size() == count) {
      if (logits[token] <= heap.front().logit) continue;
      std::pop_heap(heap.begin(), heap.end());
      heap.pop_back();
    }
    heap.push_back({logits[token], token});
    std::push_heap(heap.begin(), heap.end());
  }
  std::sort_heap(heap.begin(), heap.end());
  return heap;
}

double log_sum_exp(std::span<const float> logits) {
  const float highest = highest_of(logits);
  double total = 0;
  for (size_t first = 0; first < logits.size(); first += kBlockTokens) {
    Floats sums{};
    for_vectors(block_of(logits, first), -INFINITY,
                [&](size_t /*at*/, size_t /*count*/, Floats x) { sums += exp_of(x - highest); });
    total += sum_of(sums);
  }
  return highest + std::log(total);
}

template <class Change>
void Distribution::update(float padding, const Change& change) {
  block_totals_.clear();
  total_ = 0;
  for (size_t first = 0; first < weights_.size(); first += kBlockTokens) {
    Floats sums{};
    float* const block = &weights_[first];
    for_vectors(block_of(weights_, first), padding, [&](size_t at, size_t count, Floats old) {
      const Floats changed = change(old, Integers{0, 1, 2, 3} + static_cast<int32_t>(first + at));
      std::memcpy(block + at, &changed, count * sizeof(float));
      sums += changed;
    });
    total_ += block_totals_.emplace_back(sum_of(sums));
  }
}

Distribution::Distribution(std::span<float> logits, float highest, float lowest, double temperature)
    : weights_(logits) {
  const auto factor = static_cast<float>(std::min<double>(1 / temperature, FLT_MAX));
  update(-INFINITY, [=](Floats x, Integers /*tokens*/) {
    return x >= lowest ? exp_of((x - highest) * factor) : Floats{};
  });
}

void Distribution::keep(float least, int64_t end_of_ties) {
  update(0, [least, end = static_cast<int32_t>(end_of_ties)](Floats x, Integers tokens) {
    return ((x > least) | ((x == least) & (tokens < end))) != 0 ? x : Floats{};
  });
}

int64_t Distribution::token_at(double share) const {
  double left = share * total_;
  // Rounding may leave a little over, but what is found always has some weight.
  const auto find = [&](const auto& weights) {
    size_t found = 0;
    for (size_t i = 0; i < weights.size(); ++i) {
      if (weights[i] == 0) continue;
      found = i;
      if (left < weights[i]) break;
      left -= weights[i];
    }
    return found;
  };
  const size_t first = find(block_totals_) * kBlockTokens;
  return static_cast<int64_t>(first + find(block_of(weights_, first)));
}

}  // namespace flambeau
