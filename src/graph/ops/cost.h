// A lower bound on an operator's work, for profiles.
#pragma once

#include "loops/tensor.h"

namespace flambeau {

struct Cost {
  Expr operations;  ///< A multiply-add counts as two, and a maths function as one.
  Exprs reads;      ///< How many elements it reads of each operand.
  /// How many elements it writes, if not the whole result.
  std::optional<Expr> writes = std::nullopt;
  /// The dtype that it multiplies in, which sets the processor's peak rate.
  DType multiplies = DType::F32;
};

/// For an operator that reads all of its operands.
Cost cost_of(const Expr& operations, const Tensors& in);

/// The operations on floats that it takes to compute every element.
Expr operations_in(const Tensor& formula);

/// How often `e` must be evaluated: once for each combination of the counters that it depends on.
Expr evaluations(const Expr& e);

}  // namespace flambeau
