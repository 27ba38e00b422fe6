// Non-maximum suppression (NMS).
#pragma once

#include "graph/ops/rules.h"
#include "loops/writer.h"

namespace flambeau {

/// Takes boxes [4, n] as (left, top, right, bottom), sorted by descending score. Gives an int32 for
/// each box: 1 to keep it, or 0 if its IoU with an earlier kept box is above `threshold`.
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
