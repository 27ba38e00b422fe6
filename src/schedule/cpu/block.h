// The part of a packed matmul that one task does: a block of rows by one tile's width of panels.
#pragma once

#include "schedule/cpu/tile.h"

namespace flambeau {

class BlockProduct {
 public:
  /// Declares the kernel's tasks: each block of at most about `most_rows` rows, for each index of
  /// the first `task_axes` batch axes.
  BlockProduct(Writer& w, const Tensors& in, const Expr& columns, const Target& target,
               int64_t most_rows, int64_t task_axes);

  /// Of the running task.
  const Index& batch() const { return batch_; }
  const Expr& first_row() const { return first_row_; }
  const Expr& rows() const { return rows_; }

  /// Computes the block, for each index of the other batch axes.
  void multiply();
  /// A result, by that index flattened, and by its place in the block.
  Expr total(const Expr& matrix, const Expr& row, const Expr& column) const;

  /// Runs `body` for the first column in the block of each panel.
  void for_panels(const Writer::LoopBody& body);
  /// Runs `body` in a vector over the real columns of a panel, with each one's lane and number.
  void for_columns(const Expr& panel_start,
                   const std::function<void(const Expr&, const Expr&)>& body);

 private:
  const Expr& panel_count() const { return right_.size(-3); }
  Expr right_at(const Index& batch, const Expr& k, int64_t panel, const Expr& lane) const;
  void multiply_matrix(const Index& batch, const Expr& matrix);
  void prefetch_next(const Index& batch, const Expr& start, const Expr& length, const Expr& tile,
                     const Expr& step);

  Writer& w_;
  Tensor left_, right_;
  Expr columns_;
  DType dtype_;
  Tile tile_;
  Shape matrices_;
  int64_t block_rows_;

  Index batch_;
  Expr first_row_, rows_, first_panel_;
  Array totals_;
};

}  // namespace flambeau
