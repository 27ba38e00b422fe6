// Turns the reductions inside an expression into loops.
#pragma once

#include "loops/writer.h"

namespace flambeau {

enum class Reductions : uint8_t {
  Serial,
  /// Across the lanes of a vector, unless the writer is in a vector loop already.
  Vectorised,
};

/// Writes the loops for each reduction in `e` that can be evaluated at the writer's position, and
/// gives `e` with their results in their place. Calling it on entering each loop therefore hoists
/// every reduction as far as it goes: that is all that makes softmax three passes over a row.
Expr lower_reductions(Writer& w, const Expr& e, Reductions style);

/// The type to combine a chain of so many of a reduction's terms in.
DType accumulator_type(const Expr& reduction, const Expr& chain);
/// The same for a sum of terms of this type.
DType sum_type(DType terms, const Expr& chain);

/// Whether the inner loops of `e` are the same for every value of `lane`.
bool can_vectorise(const Expr& e, const Expr& lane);

/// How many loads in `e` neither stay put nor move to the next element when `var` grows by one.
int64_t scattered_loads(const Expr& e, const Expr& var);

}  // namespace flambeau
