// Operators that are a formula and no more.
#pragma once

#include "graph/ops/rules.h"

namespace flambeau {

/// Any formula: arithmetic, a view, a gather, a reduction, a pool. `body` gives the element at the
/// coordinates i0, i1, ... from the operands a0, a1, ..., and must read them within their bounds.
struct Map {
  Shape shape;
  Expr body;

  static constexpr std::string_view name = "map";
  static auto fields() {
    return std::tuple{Field{"shape", &Map::shape}, Field{"body", &Map::body}};
  }
  bool operator==(const Map&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  Cost cost(const Tensors& in) const;
};

/// A contiguous, row-major copy of its operand. No pass inlines it or changes its layout.
struct Copy {
  static constexpr std::string_view name = "copy";
  static auto fields() { return std::tuple{}; }
  bool operator==(const Copy&) const = default;
  static constexpr bool keeps_layout = true;

  static TensorType infer(Operands& in);
  static Tensor define(const Tensors& in) { return in[0]; }
};

}  // namespace flambeau
