// The least work that an operator does, for profiles.
#pragma once

#include "loops/tensor.h"

namespace flambeau {

struct Cost {
  Expr operations;  ///< A multiply-add is two, and a call is one.
  Exprs reads;      ///< The elements that it reads of each operand.
  /// The elements that it writes, if that is not all of its result.
  std::optional<Expr> writes = std::nullopt;
  /// The type of its factors, which sets how many operations a processor can do in a second.
  DType multiplies = DType::F32;
};

/// For an operator that reads all of its operands.
Cost cost_of(const Expr& operations, const Tensors& in);

/// The operations on floats that it takes to compute every element.
Expr operations_in(const Tensor& formula);

/// How many values `e` takes: one for each value of the counters that it depends on.
Expr evaluations(const Expr& e);

}  // namespace flambeau
