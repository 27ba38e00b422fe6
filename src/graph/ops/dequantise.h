// A quantised weight, as a value in the graph.
#pragma once

#include "graph/ops/lowered/encoding.h"
#include "graph/ops/lowered/rotation.h"
#include "graph/ops/rules.h"

namespace flambeau {

/// Computes a float weight from its stored parts: integers, scales and so on. The parts have the
/// result's axes, but with K moved from `axis` to the end, and the integers are unpacked. There are
/// two kinds of weight:
/// - Quantised by `quantize`, or stored so in a checkpoint. The parts are those of `encoding`, with
///   K padded to whole blocks. An integer holds all the bits of its code.
/// - Quantised by the program, as `(integers - zeros) * scales`. The zeros are optional. The scales
///   and the zeros have an entry for each block, and may broadcast.
/// The simplifying passes keep the node, and `lower_quantised` turns products with it into
/// contractions.
struct Dequantise {
  enum Operand : uint8_t { kIntegers, kScales, kZeros };

  Encoding encoding;
  int64_t axis = 1, depth = 0;  ///< Where K is in the result, and its length.
  DType dtype = DType::F32;
  Rotation rotation = Rotation::None;  ///< What was done to each block before it was rounded.
  /// Whether K is stored in another order, as with GPTQ's act-order. A last operand then has, for
  /// each matrix, a permutation: the stored place of each position along K.
  bool is_reordered = false;
  bool is_the_programs = false;
  int64_t largest = 128;  ///< A bound on the magnitude of the program's integers.

  static constexpr std::string_view name = "dequantise";
  static auto fields() {
    return std::tuple{Field{"encoding", &Dequantise::encoding},
                      Field{"axis", &Dequantise::axis},
                      Field{"depth", &Dequantise::depth},
                      Field{"dtype", &Dequantise::dtype},
                      Field{"rotation", &Dequantise::rotation},
                      Field{"reordered", &Dequantise::is_reordered},
                      Field{"the_programs", &Dequantise::is_the_programs},
                      Field{"largest", &Dequantise::largest}};
  }
  bool operator==(const Dequantise&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  OperandAxes operand_axes(int64_t sliced, int64_t rank) const;
  static bool is_foldable() { return false; }

  /// Expands scales or zeros to one for each integer.
  Tensor spread(const Tensor& part, const Shape& integers) const;
  /// Dequantises a matrix of `rows` rows from its parts. The integers may be unpacked or in words.
  Tensor decode_rows(const Tensors& parts, const Expr& rows) const;
};

}  // namespace flambeau
