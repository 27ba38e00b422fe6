// The microkernel: the one hot loop, which matmuls, convolutions and attention share. It holds an
// MR x NR tile of sums in registers.
//   for each MR rows
//     for each k                       unrolled, with the caller's prefetches
//       load NR elements of B          whole panels, a column in each lane
//       for each of the MR rows        broadcast an element of A, and multiply-add
//     store the tile
#pragma once

#include "schedule/cpu/generators.h"

namespace flambeau {

/// The shape of the register tile.
struct Tile {
  int64_t mr;
  int64_t panels;        ///< Each is kPanelWidth columns.
  bool unpacks = false;  ///< Whether several steps of K come out of one word of B.

  /// The tile that fits the target's registers and wastes least of an M x N result.
  static Tile fitting(const Tiling& tiling, DType dtype, const Expr& m, const Expr& n,
                      bool unpacks = false, int64_t most_panels = INT64_MAX);
  int64_t nr() const { return panels * kPanelWidth; }
};

/// The steps of K in one round of the microkernel's loop.
inline constexpr int64_t kUnrolledSteps = 4;

/// A product of A, which is read an element at a time, and one tile's width of B.
struct Microkernel {
  DType dtype;  ///< Of the sums.
  Expr m;
  /// A count that leaves the same remainder by MR as `m` does, unless that leaves none. If it is a
  /// constant, only one tile of fewer than MR rows is generated, and otherwise every height is.
  Expr remainder_hint;
  Shape k;  ///< The loops along K.
  std::function<Expr(const Expr& row, const Index& k)> a;
  std::function<Expr(const Index& k, int64_t panel, const Expr& lane)> b;
  /// Takes each sum, with its column in the tile.
  std::function<void(const Expr& row, const Expr& column, const Expr& sum)> store;
  /// Optional: writes the prefetches for `steps` steps from `k` on, of the tile at `first_row`.
  std::function<void(const Expr& first_row, const Index& k, int64_t steps)> prefetch = {};
  /// Optional: writes what follows each tile.
  std::function<void(const Expr& first_row, const Expr& rows)> epilogue = {};
  std::function<Expr(const Expr& a, const Expr& b, const Expr& sum)> multiply_add =
      [](const Expr& x, const Expr& y, const Expr& sum) {
        return combine(Combiner::Sum, sum, x * y);
      };
};

/// Covers the rows with whole tiles, and then a short one.
void write_tiles(Writer& w, const Tile& tile, const Microkernel& kernel);

}  // namespace flambeau
