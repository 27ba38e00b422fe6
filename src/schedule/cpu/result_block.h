// Cuts a matrix product into tasks. Each does a block of at most MC rows, and usually NR columns,
// in memory of its own.
#pragma once

#include "schedule/cpu/microkernel.h"

namespace flambeau {

/// What is done with the rows of one tile as soon as they are complete.
struct RowEpilogue {
  /// The memory that it touches for a row and a column of the whole result.
  std::function<Exprs(const Expr& row, const Expr& column)> accesses;
  /// Takes a range of the block's rows.
  std::function<void(const Expr& first, const Expr& count)> write;
};

class ResultBlock {
 public:
  struct Plan {
    DType dtype;     ///< Of the sums.
    Shape batches;   ///< Each has tasks of its own.
    Shape matrices;  ///< Each task does all of these.
    Expr m, k, n;
    int64_t mc;  ///< The most rows in a block, unless tuning says otherwise.
    std::optional<DotTypes> dot = std::nullopt;
    /// If not zero, the columns of a task, which then does several tiles across.
    int64_t width = 0;
    /// Whether to write the kernel a second time with a narrow tile, for when the usual one gives
    /// too few tasks for the threads.
    bool may_narrow = false;
    /// If set, the batches are groups of the rows of one result, and this gives those of each.
    std::function<Range(const Index& batch)> group = {};
  };

  /// Declares the kernel's tasks, and has `body` write what one does with each NR columns of its
  /// block.
  static void for_each(const Tiling& tiling, const Plan& plan,
                       const std::function<void(const ResultBlock&)>& body);

  const Plan& plan() const { return plan_; }
  const Tile& tile() const { return tile_; }
  Expr panel_count() const { return ceil_div(plan_.n, kPanelWidth); }

  /// See Microkernel::remainder_hint.
  const Expr& remainder_hint() const { return remainder_hint_; }

  /// Of the running task.
  const Index& batch() const { return batch_; }
  const Expr& first_row() const { return first_row_; }
  const Expr& rows() const { return rows_; }
  /// A tile that overhangs the last panel computes that one again.
  Expr panel(const Expr& in_tile) const;

  /// A sum, by its matrix's flattened index, and its place in the block.
  Expr total(const Expr& matrix, const Expr& row, const Expr& column) const;
  void clear(const Expr& matrix, const Expr& first_row, const Expr& count) const;

  /// Runs `body` for the first column in the block of each panel.
  void for_panels(const Writer::LoopBody& body) const;
  /// Runs `body` in a vector over the real columns of a panel, with each one's lane and number.
  void for_columns(const Expr& panel_start,
                   const std::function<void(const Expr&, const Expr&)>& body) const;

  /// Sends the sums of a lone matrix to the epilogue as they are.
  RowEpilogue plain_epilogue(const Epilogue& epilogue) const;

 private:
  struct Grid;
  ResultBlock(Writer& w, const Plan& plan, const Grid& grid, const Index& task);

  static void for_each_in_groups(const Tiling& tiling, const Plan& plan, const Grid& whole,
                                 const std::function<void(const ResultBlock&)>& body);
  Index in_result(const Expr& row, const Expr& column) const {
    return joined(plan_.group ? Index() : batch_, {row, column});
  }
  void for_tiles_across(const std::function<void(const ResultBlock&)>& body);
  int64_t matrix_stride() const;
  void write_columns(const Epilogue& epilogue, const Expr& first, const Expr& count) const;
  void write_blocks(const Epilogue& epilogue, const Expr& first, const Expr& count) const;

  Writer& w_;
  Plan plan_;
  Tile tile_;
  int64_t mc_, width_;
  Index batch_;
  Expr remainder_hint_, first_row_, rows_, first_panel_;
  Expr first_column_ = 0;  ///< Of the tile, among the task's columns.
  Array totals_;
};

}  // namespace flambeau
