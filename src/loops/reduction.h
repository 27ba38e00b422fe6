// Turns the reductions inside an expression into loops.
#pragma once

#include "loops/writer.h"

namespace flambeau {

/// The error of a float32 sum grows with its length; a longer chain is added in float64.
inline constexpr int64_t kLongestSingleChain = 256;

enum class Reductions : uint8_t {
  Serial,
  /// Across the lanes of a vector, unless the writer is in a vector loop already.
  Vectorised,
};

/// Writes the loops for each reduction in `e` that can be evaluated at the writer's position, and
/// returns `e` with those reductions replaced by their results. Calling this on entering each loop
/// hoists every reduction as far out as it can go. That alone makes softmax three passes over a
/// row.
Expr lower_reductions(Writer& w, const Expr& e, Reductions style);

/// The accumulator type for a reduction that combines `chain` terms in sequence.
DType accumulator_type(const Expr& reduction, const Expr& chain);
/// The accumulator type for a sum of `chain` terms of type `terms`.
DType sum_type(DType terms, const Expr& chain);

/// Whether the inner loops of `e` are the same for every value of `lane`.
bool can_vectorise(const Expr& e, const Expr& lane);

/// How many loads in `e` have a stride other than 0 or 1 along `var`.
int64_t scattered_loads(const Expr& e, const Expr& var);

}  // namespace flambeau
