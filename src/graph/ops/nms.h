// Non-maximum suppression (NMS).
#pragma once

#include "graph/ops/rules.h"
#include "loops/writer.h"

namespace flambeau {

/// From boxes [4, n], the best first, as left, top, right and bottom, to an int32 for each: one if
/// no box that is kept before it overlaps it by more than `threshold`, and else zero. The overlap
/// is the intersection over the union.
struct Nms {
  double threshold = 0;

  static constexpr std::string_view name = "nms";
  static auto fields() { return std::tuple{Field{"threshold", &Nms::threshold}}; }
  bool operator==(const Nms&) const = default;

  static TensorType infer(Operands& in);
  static Access access(int64_t /*operand*/) { return Access::Stored; }
  void write(Writer& w, const Tensors& in, const Array& out) const;
};

}  // namespace flambeau
