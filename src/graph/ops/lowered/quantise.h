// Quantises floats to blocks of integers. Each block's scale comes from its own data, so no
// calibration is needed.
//
// int16   The scale keeps a block's Euclidean norm under kLargestNorm. By Cauchy-Schwarz the dot
//         product of two blocks then fits an int32, even if a partial sum wraps around.
// bytes   The scale takes the largest magnitude to the largest integer.
// codes   Several scales are tried, and the one with the least squared error is kept. That is slow,
//         and only for weights.
#pragma once

#include "graph/ops/lowered/encoding.h"
#include "graph/ops/lowered/rotation.h"
#include "graph/ops/rules.h"

namespace flambeau {

/// A little under the square root of 2^31, which leaves room for the rounding.
inline constexpr double kLargestNorm = 46300;
/// The reciprocal of a smaller scale might overflow.
inline constexpr double kSmallestScale = 0x1p-126;

/// Treats its operand, in row-major order, as rows of `depth` floats. It gives the integers
/// [rows, depth rounded up to whole blocks] and the scales [rows, blocks]. A block with an infinity
/// or a NaN has the scale NaN.
struct Quantise {
  const NumberFormat* format = &number_format("i16x2");
  int64_t depth = 1;
  int64_t block = kPanelWidth;
  Rotation rotation = Rotation::None;  ///< Of each block, before it is rounded.
  bool bfloat16_scales = false;
  /// Whether to also give the unquantised operand, as a third result. It serves the other readers
  /// of a producer that is fused with this operator.
  bool keeps_operand = false;

  static constexpr std::string_view name = "quantise";
  static auto fields() {
    return std::tuple{Field{"format", &Quantise::format},
                      Field{"depth", &Quantise::depth},
                      Field{"block", &Quantise::block},
                      Field{"rotation", &Quantise::rotation},
                      Field{"bfloat16_scales", &Quantise::bfloat16_scales},
                      Field{"keeps_operand", &Quantise::keeps_operand}};
  }
  bool operator==(const Quantise&) const = default;

  Types infer(Operands& in) const;
  void write(Writer& w, const Tensors& in, const Arrays& out) const;

  int64_t blocks_in_row() const { return (depth + block - 1) / block; }
  BlockWalk in_vectors(Writer& w) const;
  /// Writes the results for one block. `element` gives the operand by its place in the block.
  void write_block(Writer& w, BlockWalk walk, const Arrays& out, const Expr& row, const Expr& which,
                   const std::function<Expr(const Expr&)>& element) const;
};

/// `x * factor + zero`, rounded to the nearest integer, which must fit in 22 bits.
Expr nearest_integer(DType type, const Expr& x, const Expr& factor, int64_t zero = 0);

/// A scale of at least `wanted`, whose reciprocal is finite. Zero stays zero.
Expr usable_scale(const Expr& wanted, DType type);

}  // namespace flambeau
