// From floats to the quantised formats of graph/ops/lowered/encoding.h, a block at a time.
#pragma once

#include "graph/ops/lowered/encoding.h"
#include "graph/ops/rules.h"
#include "loops/writer.h"

namespace flambeau {

/// Dynamic quantisation of activations: from floats [rows, K] to words, scales and sums.
struct QuantiseRows {
  const NumberFormat* format = &number_format("int16");

  static constexpr std::string_view name = "quantise_rows";
  static auto fields() { return std::tuple{Field{"format", &QuantiseRows::format}}; }
  bool operator==(const QuantiseRows&) const = default;

  Types infer(Operands& in) const;
  void write(Writer& w, const Tensors& in, const Arrays& out) const;
};

/// The scales of weights [lines, K], and then their words, both in rows. They are formulas, which
/// constant folding computes once.
Tensor weight_scales(const NumberFormat& format, const Tensor& weights);
Tensor weight_words(const NumberFormat& format, const Tensor& weights, const Tensor& scales);

}  // namespace flambeau
