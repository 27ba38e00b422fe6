// What the passes that quantise know of a module's constants.
#pragma once

#include "graph/builder.h"

namespace flambeau {

class Weights {
 public:
  explicit Weights(const Module& module);

  /// Whether `value` is computed from constants alone.
  bool has(const Value& value) const { return sources_.contains(value); }
  /// Whether every constant that `value` is computed from passes the test.
  bool all_sources(const Value& value, const std::function<bool(const Constant&)>& test) const;
  /// The constants that `value` is computed from.
  const std::vector<const Constant*>& sources(const Value& value) const {
    return sources_.at(value);
  }
  /// Null unless `value` is itself a stored constant.
  const Constant* stored(const Value& value) const;

  /// Records, for `inspect`, the format of the weights that `value` is computed from, and the
  /// reason if they were not quantised.
  void note(const Value& value, const std::string& format, const std::string& reason = {});
  const std::vector<WeightNote>& notes() const { return notes_; }

 private:
  void follow(const Function& function);

  ByValue<std::vector<const Constant*>> sources_;
  std::vector<WeightNote> notes_;
};

/// The Dequantise that gives `weight`, or null.
const Node* dequantise_behind(const Builder& b, const Value& weight);

/// Whether the constant has no infinity and no NaN.
bool is_finite(const Constant& constant);
/// Whether the constant is mostly zeros with no negative number, like a mel filter bank. Models
/// often hold such filters as a frozen parameter.
bool is_filter_bank(const Constant& constant);
/// The least and the greatest element of a constant of integers.
Interval range_of(const Constant& constant);

}  // namespace flambeau
