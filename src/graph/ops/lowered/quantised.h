// Matmuls whose weights are small integers. Each group of 32 elements along the depth has a scale.
// Its elements j and j + 16 make the pair of step j, for `dot`.
#pragma once

#include "graph/ops/matmul.h"
#include "loops/writer.h"

namespace flambeau {

inline constexpr int64_t kGroupSteps = 16, kGroupSize = 2 * kGroupSteps;

/// How a matrix [columns, depth] is stored in 4 or 8 bits:
///   words   i32[panels, groups, bits, kPanelWidth], of unsigned levels
///   scales  bf16[panels, groups, kPanelWidth], which have the range of float32
struct WeightFormat {
  int64_t bits;

  /// The level that stands for zero.
  int64_t zero() const { return int64_t{1} << (bits - 1); }
  int64_t steps_in_word() const { return kGroupSteps / bits; }

  Tensor scales(const Tensor& matrix) const;
  Tensor words(const Tensor& matrix, const Tensor& scales) const;
  /// The levels of one step. `at` is the panel, the group and the lane.
  Expr pair(const Tensor& words, const Index& at, const Expr& step) const;
  /// The float32 matrix that they stand for.
  Tensor restore(const Tensor& words, const Tensor& scales, const Expr& columns) const;
};

/// From floats [rows, depth] to i32[rows, groups, 18]: for each group its pairs of int16s, the bits
/// of its float32 scale, and the sum of its int16s.
struct QuantiseRows {
  static constexpr int64_t kScale = kGroupSteps, kSum = kScale + 1, kWords = kSum + 1;

  static constexpr std::string_view name = "quantise_rows";
  static auto fields() { return std::tuple{}; }
  bool operator==(const QuantiseRows&) const = default;

  static TensorType infer(Operands& in);
  static void write(Writer& w, const Tensors& in, const Array& out);
  /// The float32 rows that a result stands for.
  static Tensor restore(const Tensor& quantised);
};

/// (quantised rows, words, scales) to float32 [rows, columns].
struct QuantisedMatmul {
  Expr columns;
  int64_t bits = 8;

  static constexpr std::string_view name = "quantised_matmul";
  static auto fields() {
    return std::tuple{Field{"columns", &QuantisedMatmul::columns},
                      Field{"bits", &QuantisedMatmul::bits}};
  }
  bool operator==(const QuantisedMatmul&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;

  /// What one group adds to an element, from the sum of its steps. `at` is as for `pair`.
  Expr share(const Tensors& in, const Expr& row, const Index& at, const Expr& sum) const;
  static Access access(int64_t /*operand*/) { return Access::Stored; }
};

void write_tiled(const QuantisedMatmul& op, const Tiling& tiling);

}  // namespace flambeau
