// From floats to blocks of integers, each with a scale of its own, so that nothing is calibrated.
//
// int16   The scale keeps a block's Euclidean norm under kLargestNorm. By Cauchy-Schwarz the dot
//         product of two blocks then fits an int32, and what wraps on the way does no harm.
// bytes   The block is first rotated by a Hadamard transform, which spreads an outlier over up to
//         eight elements. Both operands are rotated, so their product is the same.
#pragma once

#include "graph/ops/lowered/encoding.h"
#include "graph/ops/rules.h"
#include "loops/writer.h"

namespace flambeau {

/// A little under the square root of 2^31, which leaves room for the rounding.
inline constexpr double kLargestNorm = 46300;

/// Takes its operand, in row-major order, as rows of `depth` floats. It gives their integers
/// [rows, depth in whole blocks] and scales [rows, blocks]. A block with an infinity or a NaN has
/// the scale NaN.
struct Quantise {
  const NumberFormat* format = &number_format("i16x2");
  int64_t depth = 1;
  int64_t block = kPanelWidth;
  bool bfloat16_scales = false;
  /// Whether a third result is the operand itself, for the other readers of a fused producer.
  bool keeps_operand = false;

  static constexpr std::string_view name = "quantise";
  static auto fields() {
    return std::tuple{Field{"format", &Quantise::format}, Field{"depth", &Quantise::depth},
                      Field{"block", &Quantise::block},
                      Field{"bfloat16_scales", &Quantise::bfloat16_scales},
                      Field{"keeps_operand", &Quantise::keeps_operand}};
  }
  bool operator==(const Quantise&) const = default;

  Types infer(Operands& in) const;
  void write(Writer& w, const Tensors& in, const Arrays& out) const;

  int64_t blocks_in_row() const { return (depth + block - 1) / block; }
  /// How a block's places are shared out: among a vector's lanes, or a GPU's threads.
  struct Walk {
    Array values;  ///< Room for the block, in float32.
    std::function<void(const Expr& count, const Writer::LoopBody& body)> for_places;
    std::function<Expr(const Expr& reduction)> lower;
  };
  Walk in_vectors(Writer& w) const;
  /// Writes the results for one block. `element` gives the operand by its place in the block.
  void write_block(Writer& w, const Walk& walk, const Arrays& out, const Expr& row,
                   const Expr& which, const std::function<Expr(const Expr&)>& element) const;
};

/// The pieces of a block that the rotation mixes: one if the format has none. Each rotation also
/// divides by their number, so that it cannot overflow.
int64_t rotated_pieces(const NumberFormat& format, int64_t block);
/// Rotates each block of the last axis. Doing so twice divides by the number of pieces.
Tensor rotate(const Tensor& x, int64_t block, int64_t pieces);

/// A scale of at least `wanted`, whose reciprocal is finite. Zero stays zero.
Expr usable_scale(const Expr& wanted, DType type);

}  // namespace flambeau
