// Cuts a matrix product into tasks. Each task computes a block of at most MC rows, and usually NR
// columns, in a buffer of its own.
#pragma once

#include "schedule/cpu/microkernel.h"

namespace flambeau {

/// What is done with the rows of one tile as soon as they are complete.
struct RowEpilogue {
  /// The memory that the epilogue touches for a row and a column of the whole result.
  std::function<Exprs(const Expr& row, const Expr& column)> accesses;
  /// Takes a range of the block's rows.
  std::function<void(const Expr& first, const Expr& count)> write;
};

class ResultBlock {
 public:
  struct Plan {
    DType dtype;     ///< Of the sums.
    Shape batches;   ///< Batch axes that are divided among tasks.
    Shape matrices;  ///< Batch axes that each task loops over.
    Expr m, k, n;
    int64_t mc;  ///< The most rows in a block, unless tuning says otherwise.
    std::optional<DotTypes> dot = std::nullopt;
    /// If not zero, the columns in one task's block, which may then be several tiles wide.
    int64_t width = 0;
    /// The tile of a generator that chooses its own, and finishes each one before the next. Only
    /// one tile's totals are then held.
    std::optional<Tile> own_tile = std::nullopt;
    /// Whether to write the kernel a second time with a narrow tile, for when the usual one gives
    /// too few tasks for the threads.
    bool may_narrow = false;
    /// For a grouped matmul: each batch is a group of the rows of one result, and this gives the
    /// group's rows.
    std::function<Range(const Index& batch)> group = {};
  };

  /// Writes the code for each NR columns of a task's block.
  using Body = std::function<void(const ResultBlock&)>;
  struct Method {
    Plan plan;
    Body body;
  };

  /// Declares the kernel's tasks.
  static void for_each(const Tiling& tiling, const Plan& plan, const Body& body);
  /// The same, by one of two methods, which is chosen on each call.
  static void for_each(const Tiling& tiling, const Expr& takes_first, const Method& first,
                       const Method& second);

  const Plan& plan() const { return plan_; }
  const Tile& tile() const { return tile_; }
  Expr panel_count() const { return ceil_div(plan_.n, kPanelWidth); }

  /// See Microkernel::remainder_hint.
  const Expr& remainder_hint() const { return remainder_hint_; }

  /// Of the running task.
  const Index& batch() const { return batch_; }
  const Expr& first_row() const { return first_row_; }
  const Expr& rows() const { return rows_; }
  /// The tile's columns that are not padding.
  Expr columns() const;
  /// A bound on `rows`, which is a multiple of MR.
  int64_t most_rows() const { return mc_; }
  /// Whether the tile is the first that the task computes for these rows.
  Expr is_first_across() const { return eq(first_column_, 0); }
  /// The index in B of one of the tile's panels. A tile that runs past the last panel repeats that
  /// panel.
  Expr panel(const Expr& in_tile) const;

  /// A sum, by its matrix's flattened index, and its place in the block, or in the plan's own tile.
  Expr total(const Expr& matrix, const Expr& row, const Expr& column) const;
  void clear(const Expr& matrix, const Expr& first_row, const Expr& count) const;

  /// Runs `body` for each panel of the tile, with the offset of the panel's first column.
  void for_panels(const Writer::LoopBody& body) const;
  /// Runs `body`, vectorised, over the columns of a panel that are not padding. It gets each
  /// column's lane and its index in the result.
  void for_columns(const Expr& panel_start,
                   const std::function<void(const Expr&, const Expr&)>& body) const;

  /// For a plan with a single matrix: sends the sums to the epilogue unchanged.
  RowEpilogue plain_epilogue(const Epilogue& epilogue) const;

 private:
  struct Grid;
  ResultBlock(Writer& w, const Plan& plan, const Grid& grid, const Index& task);

  struct Choice;
  static void for_either(Writer& w, const Expr& takes_first, const Choice& first,
                         const Choice& second);
  Index in_result(const Expr& row, const Expr& column) const {
    return joined(plan_.group ? Index() : batch_, {row, column});
  }
  void for_tiles_across(const Body& body);
  int64_t matrix_stride() const;
  /// The tile's first column, among those of the totals.
  Expr first_held_column() const { return first_column_ % held_columns_; }

  /// Gives an element by its row in the block and its column in the tile.
  using Finished = std::function<Epilogue::Element(const Expr& row, const Expr& column)>;
  void write_rows(const Epilogue& epilogue, const Finished& finished, const Range& rows) const;
  void write_columns(const Epilogue& epilogue, const Finished& finished, const Range& rows) const;
  /// Whether the result's columns are contiguous, as a channels-first image's are. Each tile would
  /// then write parts of many cache lines, so all the rows that are held are written together.
  bool runs_down_columns(const Epilogue& epilogue) const;
  void write_transposed(const Epilogue& epilogue, const Finished& finished,
                        const Range& rows) const;
  void write_blocks(const Epilogue& epilogue, const Finished& finished, const Range& rows) const;

  Writer& w_;
  Plan plan_;
  Tile tile_;
  int64_t mc_, width_;
  int64_t held_rows_, held_columns_;  ///< Of the totals: the block's, or one tile's.
  Index batch_;
  Expr remainder_hint_, first_row_, rows_, first_panel_;
  Expr first_column_ = 0;  ///< The tile's first column, within the task's block.
  Array totals_;
};

}  // namespace flambeau
