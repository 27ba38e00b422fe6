// The microkernel: the one hot loop, which matmuls, convolutions and attention share. It holds an
// MR x NR tile of sums in registers.
//   for each MR rows
//     for each block of K                quantised operands have several
//       for each k                       unrolled, with the caller's prefetches
//         load NR elements of B          whole panels, a column in each lane
//         for each of the MR rows        broadcast an element of A, and multiply-add
//       store the tile
#pragma once

#include "schedule/cpu/generators.h"

namespace flambeau {

/// The shape of the register tile.
struct Tile {
  struct Needs {
    std::optional<DotTypes> dot = std::nullopt;
    int64_t most_panels = INT64_MAX;
    int64_t divides = 0;  ///< If not zero, NR must divide this number of columns.
  };

  /// With no more rows, codes are unpacked in registers, and not to memory.
  static constexpr int64_t kMostUnpackingRows = 4;

  int64_t mr;
  int64_t panels;  ///< Each is kPanelWidth columns.

  /// The tile that fits the target's registers and wastes least of an M x N result.
  static Tile fitting(const Tiling& tiling, DType dtype, const Expr& m, const Expr& n,
                      const Needs& needs);
  /// A tile of the same width, with few enough rows to leave registers for unpacking B.
  Tile unpacking(const Target& target) const;
  int64_t nr() const { return panels * kPanelWidth; }
};

/// The steps of K in one iteration of the microkernel's loop.
inline constexpr int64_t kUnrolledSteps = 4;

/// The product of A, which is read one element at a time, and NR columns of B. An index along K has
/// an entry for each loop of `blocks`, then one for each loop of `k`, and last one below `steps`.
struct Microkernel {
  DType dtype;  ///< Of the sums.
  std::optional<DotTypes> dot = std::nullopt;
  Expr m;
  /// A count with the same remainder modulo MR as `m`, whenever `m` has a remainder. If it is a
  /// constant, code is generated for only one height of partial tile, and otherwise for every
  /// height.
  Expr remainder_hint;
  Shape blocks = {};  ///< The outer loops along K. Each iteration restarts the sums.
  Shape k;            ///< The inner loops along K, over which the sums accumulate.
  int64_t steps = 1;  ///< The steps in one iteration of `k`. They are always unrolled.
  std::function<Expr(const Expr& row, const Index& k)> a;
  std::function<Expr(const Index& k, int64_t panel, const Expr& lane)> b;
  /// Takes each sum, with its column in the tile.
  std::function<void(const Expr& row, const Expr& column, const Expr& sum, const Index& block)>
      store;
  /// Optional: what the sums of a column start from.
  std::function<Expr(const Expr& column, const Index& block)> start = {};
  /// Optional: writes the prefetches for `steps` steps from `k` on, of the tile at `first_row`.
  std::function<void(const Expr& first_row, const Index& k, int64_t steps)> prefetch = {};
  /// Optional: these write what comes before and after each tile.
  std::function<void(const Expr& first_row, const Expr& rows)> prologue = {}, epilogue = {};
};

/// Covers the rows with full tiles, and then a partial one.
void write_tiles(Writer& w, const Tile& tile, const Microkernel& kernel);

}  // namespace flambeau
