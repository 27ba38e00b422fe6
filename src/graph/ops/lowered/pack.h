// Packs a matrix into the panels that a microkernel reads in order.
#pragma once

#include "graph/ops/lowered/encoding.h"
#include "graph/ops/rules.h"

namespace flambeau {

/// From [batch..., K, N], or [batch..., N, K] if transposed, to Packing::Panels.
struct Pack {
  bool transposed = false;

  static constexpr std::string_view name = "pack";
  static auto fields() { return std::tuple{Field{"transposed", &Pack::transposed}}; }
  bool operator==(const Pack&) const = default;
  static constexpr bool keeps_layout = true;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  /// The inverse of packing: views `packed` as the original matrix, which has `columns` columns.
  Tensor unpack(const Tensor& packed, const Expr& columns) const;
};

}  // namespace flambeau
