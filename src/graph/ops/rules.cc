#include "graph/ops/rules.h"

namespace flambeau {

void Operands::require_count(int64_t least, int64_t most) const {
  require(least <= count() && count() <= most, "expected ", least,
          least == most ? "" : cat(" to ", most), " operands, got ", count());
}

void Operands::assume_type(size_t position, std::string_view role, const TensorType& expected) {
  const TensorType& got = (*this)[position];
  const auto complaint = [&](std::string_view what) {
    return cat("the ", role, " has the wrong ", what, ": expected ", expected, ", got ", got);
  };
  if (got == expected) return;
  require(got.dtype == expected.dtype, complaint("dtype"));
  require(got.rank() == expected.rank(), complaint("rank"));
  for (int64_t axis = 0; axis < got.rank(); ++axis) {
    assume(eq(got.shape[axis], expected.shape[axis]), complaint("size"));
  }
}

void require_floating(const TensorType& x) {
  require(is_float(x.dtype), "expected floating-point data, got ", x);
}

void require_axes(const TensorType& x, const Ints& axes) {
  for (const int64_t axis : axes) {
    require(0 <= axis && axis < x.rank(), "axis ", axis, " is out of range for ", x);
    require(std::ranges::count(axes, axis) == 1, "axis ", axis, " is repeated");
  }
}

}  // namespace flambeau
