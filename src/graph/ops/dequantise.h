// A quantised weight, as a value in the graph.
#pragma once

#include "graph/ops/lowered/encoding.h"
#include "graph/ops/rules.h"

namespace flambeau {

/// Computes a float weight from its stored parts: integers, scales and so on. The parts have the
/// result's axes, but with K moved from `axis` to the end, and the integers are unpacked. There are
/// two kinds of weight:
/// - Quantised by `quantize`. The parts are those of `encoding`, and K is padded to whole blocks.
/// - Quantised by the program, as `(integers - zeros) * scales`. The zeros are optional. The scales
///   and the zeros have an entry for each block, and may broadcast.
/// The simplifying passes keep the node, and `lower_quantised` turns products with it into
/// contractions.
struct Dequantise {
  enum Operand : uint8_t { kIntegers, kScales, kZeros };

  Encoding encoding;
  int64_t axis = 1, depth = 0;  ///< Where K is in the result, and its length.
  DType dtype = DType::F32;
  int64_t largest = 128;  ///< A bound on the integers' magnitude.

  static constexpr std::string_view name = "dequantise";
  static auto fields() {
    return std::tuple{Field{"encoding", &Dequantise::encoding}, Field{"axis", &Dequantise::axis},
                      Field{"depth", &Dequantise::depth}, Field{"dtype", &Dequantise::dtype},
                      Field{"largest", &Dequantise::largest}};
  }
  bool operator==(const Dequantise&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  OperandAxes operand_axes(int64_t sliced, int64_t rank) const;
  static bool is_foldable() { return false; }

  bool is_the_programs() const { return encoding.format->element == DType::F32; }
  /// Expands scales or zeros to one for each integer.
  Tensor spread(const Tensor& part, const Shape& integers) const;
};

/// Dequantises a matrix of this shape from its parts. The integers may be unpacked or in words.
Tensor decode_rows(const Encoding& encoding, const Tensors& parts, const Shape& shape);

}  // namespace flambeau
