// The register tile: the one hot loop, shared by matmul, convolution and attention.
#pragma once

#include "schedule/cpu/generators.h"

namespace flambeau {

/// `rows` by `panels` accumulators, each one panel wide.
struct Tile {
  int64_t rows, panels;
  bool unpacks = false;  ///< Whether several steps come out of one word of the right operand.

  /// The tile that fits the target's registers and wastes least of a result of this size.
  static Tile fitting(const Tiling& tiling, DType dtype, const Expr& rows, const Expr& columns,
                      bool unpacks = false);
  int64_t width() const { return panels * kPanelWidth; }
};

/// The steps of depth in one round of a tile's loop.
inline constexpr int64_t kUnrolledSteps = 4;

/// The product of a matrix that is read an element at a time and one that is read a panel at a
/// time.
struct TileProduct {
  DType dtype;
  Expr rows;
  /// If `rows` ends in a short tile, it is as short as the one that this many rows end in. Where
  /// that is a constant, only one short tile is generated.
  Expr rows_like;
  Shape depth;
  std::function<Expr(const Expr& row, const Index& k)> left;
  std::function<Expr(const Index& k, int64_t panel, const Expr& lane)> right;
  /// Takes each sum, with its column in the tile.
  std::function<void(const Expr& row, const Expr& column, const Expr& sum)> finish;
  /// Optional: writes what goes with `steps` steps, from `k` on, of the tile at `first_row`.
  std::function<void(const Expr& first_row, const Index& k, int64_t steps)> beside = {};
  /// Optional: writes what follows each tile.
  std::function<void(const Expr& first_row, const Expr& rows)> after = {};
  /// Whether the elements are pairs for `dot`.
  bool in_pairs = false;
};

/// Covers the rows with whole tiles, and then a short one.
void write_tiles(Writer& w, const Tile& tile, const TileProduct& product);

}  // namespace flambeau
