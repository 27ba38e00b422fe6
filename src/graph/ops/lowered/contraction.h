// The one lowered matrix product, which matmuls and convolutions become on every target.
#pragma once

#include "graph/ops/lowered/encoding.h"
#include "graph/ops/rules.h"

namespace flambeau {

/// [batch..., M, K] by [batch..., K, N], where N is `columns`. Its operands are the parts of the
/// left matrix, and then those of the right. Narrow numbers give a float32 result, but
/// integers without scales give their exact sum in int32.
struct Contraction {
  Expr columns;
  Encoding left = {};
  Encoding right = {.packing = Packing::Panels};
  /// For a GroupedMatmul: the left matrix has no batch, and an extra last operand holds the row at
  /// which each group ends.
  bool grouped = false;

  static constexpr std::string_view name = "contraction";
  static auto fields() {
    return std::tuple{Field{"columns", &Contraction::columns}, Field{"left", &Contraction::left},
                      Field{"right", &Contraction::right}, Field{"grouped", &Contraction::grouped}};
  }
  bool operator==(const Contraction&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  Access access(int64_t operand) const;
  Cost cost(const Tensors& in) const;
  static bool writes_blocks(const Shape& result, int64_t depth, int64_t /*block*/) {
    return result.back().is(depth);
  }
};

void write_tiled(const Contraction& op, const Tiling& tiling);

/// The two sides of a contraction, and the arithmetic between them, which its definition and its
/// generators share.
struct Factors {
  Factors(const Contraction& op, const Tensors& in);

  std::optional<Tensor> ends;  ///< Set if grouped. The groups are then the batch.
  Shape batch;
  Encoded left, right;
  DType result;  ///< The type of the result.

  /// The products to add up: this one alone, or the three of a format that splits floats.
  std::vector<PieceProduct> pieces() const {
    return piece_products(left.format().splits, right.format().splits);
  }
  /// The factors of each of those.
  std::vector<Factors> products() const;
  /// How many elements along K share a scale. Zero if there are no scales.
  int64_t block() const { return right.encoding().block; }
  /// The types of the dot instruction. Nullopt if elements are multiplied one by one.
  std::optional<DotTypes> dot() const;
  /// The accumulator's type. If there are blocks, it is for the sum within one block.
  DType accumulator() const { return right.format().is_integer() ? DType::I32 : result; }
  /// What a block's sum starts from, to cancel the left side's zero point. `at` is the block's
  /// index on the right side.
  Expr start_of_sum(const Index& at) const;
  /// What `scaled` needs of one of the left side's blocks: its scale, and its total if it has one.
  Exprs of_left_block(const Index& at) const;
  /// A block's share of the result, from its sum.
  Expr scaled(const Expr& sum, const Exprs& of_left, const Index& at) const;
};

}  // namespace flambeau
