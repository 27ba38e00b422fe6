// Chooses the loops that walk an index space with the least arithmetic.
#pragma once

#include "loops/tensor.h"

namespace flambeau {

/// Expressions over counters, the outermost first.
struct Axes {
  Exprs counters;
  Exprs exprs;

  Shape extents() const { return extents_of(counters); }
  /// The expressions where the counters have these values.
  Exprs at(const Index& index) const;
  /// The same walk, with one counter in place of the last two.
  Axes with_last_two_merged() const;
};

/// Splits each counter that the expressions divide, and merges adjacent counters that the
/// expressions only use together. The elements are still visited in the same order.
Axes split_and_coalesce(Axes axes);

}  // namespace flambeau
