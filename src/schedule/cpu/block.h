// The part of a packed matmul that one task does: a block of rows by one tile's width of panels.
#pragma once

#include "schedule/cpu/tile.h"

namespace flambeau {

class BlockProduct {
 public:
  struct Plan {
    DType dtype;  ///< Of the sums.
    Expr columns;
    int64_t most_rows;
    /// So many of the batch axes belong to the tasks. Each task does all of the others.
    int64_t task_axes;
  };

  /// What is done with the rows of one tile as soon as they are complete.
  struct Epilogue {
    /// The memory that it touches for a row and a column of the whole result.
    std::function<Exprs(const Expr& row, const Expr& column)> accesses;
    /// Takes a range of the block's rows.
    std::function<void(const Expr& first, const Expr& count)> write;
  };

  /// Declares the kernel's tasks.
  BlockProduct(const Tiling& tiling, const Plan& plan);

  /// Of the running task.
  const Index& batch() const { return batch_; }
  const Expr& first_row() const { return first_row_; }
  const Expr& rows() const { return rows_; }

  /// Computes the block, for each index of the task's own batch axes.
  void multiply(const Epilogue& epilogue = {});
  /// A result, by that index flattened, and by its place in the block.
  Expr total(const Expr& matrix, const Expr& row, const Expr& column) const;

  /// Runs `body` for the first column in the block of each panel.
  void for_panels(const Writer::LoopBody& body);
  /// Runs `body` in a vector over the real columns of a panel, with each one's lane and number.
  void for_columns(const Expr& panel_start,
                   const std::function<void(const Expr&, const Expr&)>& body);

 private:
  /// The steps [start, start + length) of the depth.
  struct DepthPart {
    Expr start, length;
  };

  const Expr& panel_count() const { return right_.size(-3); }
  int64_t matrix_stride() const;
  Expr right_at(const Index& batch, const Expr& k, int64_t panel, const Expr& lane) const;
  void multiply_matrix(const Index& batch, const Expr& matrix, const Epilogue& epilogue);
  void prefetch_weights(const Index& batch, const DepthPart& part, const Expr& tile,
                        const Expr& step, int64_t steps);
  void prefetch_row(const Epilogue& epilogue, const Expr& row);

  Writer& w_;
  Knobs& knobs_;
  Tensor left_, right_;
  Plan plan_;
  Tile tile_;
  Shape matrices_;
  int64_t most_rows_;
  Index batch_;
  Expr first_row_, rows_, first_panel_;
  Array totals_;
};

}  // namespace flambeau
