// Whether two tensors differ by more than rounding explains.
#pragma once

#include <optional>
#include <string>

#include "runtime/memory.h"

namespace flambeau {

/// Says how two row-major tensors differ, if they do. Floats may be apart by `tolerance` times the
/// largest magnitude that is expected, and anything else must be equal.
std::optional<std::string> compare(const TensorView& expected, const TensorView& actual,
                                   double tolerance);

/// For floats, the Euclidean distance over the norm of what is expected; otherwise the share of the
/// elements that differ. It is infinite if the shapes differ.
double relative_error(const TensorView& expected, const TensorView& actual);

/// The values of the first elements of a row-major tensor. Complex numbers give their two parts.
std::vector<double> first_numbers(const TensorView& x, int64_t most);

}  // namespace flambeau
