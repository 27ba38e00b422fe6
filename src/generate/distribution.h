// The arithmetic of sampling, over a whole vocabulary. It is vectorised, and never sorts all of it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace flambeau {

/// NaN if any logit is NaN.
float highest_of(std::span<const float> logits);
double log_sum_exp(std::span<const float> logits);

struct Ranked {
  float logit;
  int64_t token;

  bool operator<(const Ranked& other) const {
    return logit != other.logit ? logit > other.logit : token < other.token;
  }
};

/// The `count` highest logits, in descending order.
std::vector<Ranked> highest_few(std::span<const float> logits, size_t count);

/// A weight for each token, to which its probability is proportional.
class Distribution {
 public:
  /// Overwrites the logits with the weights. The `highest` logit gets the weight 1, and those below
  /// `lowest` get none.
  Distribution(std::span<float> logits, float highest, float lowest, double temperature);

  double total() const { return total_; }
  /// The token at this share of the total weight, where 0 <= share < 1.
  int64_t token_at(double share) const;
  /// Keeps the tokens whose weight is at least `least`.
  void keep_at_least(float least) { keep(least, std::ssize(weights_)); }
  /// Keeps the tokens that are more likely than this one. Of equal ones, the earlier counts as more
  /// likely.
  void keep_ahead_of(int64_t token) { keep(weights_[token], token); }

 private:
  void keep(float least, int64_t end_of_ties);
  /// Replaces the weights, a vector at a time, and adds them up again.
  template <class Change>
  void update(float padding, const Change& change);

  std::span<float> weights_;
  std::vector<double> block_totals_;
  double total_ = 0;
};

}  // namespace flambeau
