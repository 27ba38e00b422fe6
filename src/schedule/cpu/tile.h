// The register tile: the one hot loop, shared by matmul, convolution and attention.
#pragma once

#include "base/target.h"
#include "graph/ops/contractions.h"
#include "loops/writer.h"

namespace flambeau {

/// `rows` by `panels` accumulators, each one panel wide.
struct Tile {
  int64_t rows, panels;

  /// The largest tile that fits the target's registers, for a result that is `columns` wide.
  static Tile fitting(const Target& target, DType dtype, const Expr& columns);
  int64_t width() const { return panels * kPanelWidth; }
};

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
  /// Optional: writes what goes with each step of the tile that starts at `first_row`.
  std::function<void(const Expr& first_row, const Index& k)> beside = {};
};

/// Covers the rows with whole tiles, and then a short one.
void write_tiles(Writer& w, const Tile& tile, const TileProduct& product);

}  // namespace flambeau
