// A quantised weight, as a value in the graph.
#pragma once

#include "graph/ops/lowered/encoding.h"
#include "graph/ops/rules.h"

namespace flambeau {

/// The numbers that a weight's stored parts stand for. The parts have the result's axes, but with K
/// moved from `axis` to the end, and the integers are unpacked. It is one of two kinds:
/// - Rounded by `quantize`. The parts are those of `encoding`, and K is padded to whole blocks.
/// - Quantised by the program, as `(integers - zeros) * scales`. The zeros are optional. The scales
///   and the zeros have an entry for each block, and may broadcast.
/// Simplifying passes carry it, and `lower_quantised` turns its products into contractions.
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
  /// Scales or zeros, with one for each integer.
  Tensor spread(const Tensor& part, const Shape& integers) const;
};

/// What the parts of a matrix of that shape stand for, with the integers unpacked or in words.
Tensor decode_rows(const Encoding& encoding, const Tensors& parts, const Shape& shape);

}  // namespace flambeau
