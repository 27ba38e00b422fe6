// Checks on data. Kernels cannot fail, so a check is a reduction that the VM reads and tests.
#pragma once

#include "frontend/aten/support/shapes.h"

namespace flambeau::aten {

/// Ends the call with an InputError unless every element of `holds` is true.
void check_all(Builder& b, const Tensor& holds, const std::string& message);

enum class Negatives : uint8_t { Refused, FromEnd };

/// Checks that each element is a position below `size`, and gives those positions as int64.
Tensor checked_positions(Builder& b, const Tensor& positions, const Expr& size,
                         Negatives negatives = Negatives::Refused);

inline Expr as_index(const Expr& e) { return cast(DType::Index, e); }

}  // namespace flambeau::aten
