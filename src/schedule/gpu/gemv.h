// A product with too few rows to fill a tile, which is limited by reading the right operand. Each
// word of that operand is read once, for all the rows, and decoded in registers.
//   a thread group for each column, or for a few if the columns are contiguous in memory
//     for each piece of K          a grid-stride loop, with one wide load of the right operand
//       for each row
//     a block reduction, and the epilogue
#pragma once

#include "schedule/gpu/generators.h"
#include "schedule/gpu/thread_group.h"

namespace flambeau::gpu {

class Gemv {
 public:
  static constexpr int64_t kMostRows = 4;

  Gemv(const Tiling& tiling, const Factors& factors, int64_t threads);

  Expr blocks() const { return layout_.blocks(groups()); }
  void write(const ThreadId& id) const;

 private:
  Shape groups() const { return joined(batch_, {right_.size(-2) / columns_}); }
  /// Adds one piece's products to `sums`, which are [rows, columns].
  void add_piece(const Array& sums, const Index& group, const Expr& first) const;

  const Tiling& tiling_;
  Shape batch_;
  Tensor left_, right_;          ///< [batch..., lines, depth]
  int64_t rows_;                 ///< An upper bound on the rows.
  int64_t columns_ = 1, depth_;  ///< Of a piece.
  GroupShape layout_;
};

}  // namespace flambeau::gpu
