// The microkernel for Intel's AMX.
//
// AMX has eight tile registers, which are all set up here as 16 rows of 16 words. One instruction
// multiplies 16 rows of A by 16 steps of a panel of B, and adds the product to 16 x 16 sums. Four
// registers hold sums, two hold A and two hold B, so that each operand is used twice for each load.
#pragma once

#include "graph/ops/lowered/bfloat16.h"
#include "schedule/cpu/microkernel.h"

namespace flambeau {

/// The rows of A, and the steps along K, that one register holds.
inline constexpr int64_t kAmxRows = 16, kAmxSteps = 16;

/// Sets up the tile registers for `body`, and then frees them, so that Linux need not save them.
void with_amx(Writer& w, const Writer::Body& body);

/// The sums of up to 32 rows by two panels, in tile registers. They start at zero.
class AmxSums {
 public:
  static constexpr int64_t kMostRows = 2 * kAmxRows, kMostPanels = 2;
  /// Gives the Load of an element. Each row is contiguous, and the rows are evenly spaced.
  using Matrix = std::function<Expr(const Expr& row, const Expr& column)>;

  /// `rows` is 16 or 32.
  AmxSums(Writer& w, const DotInstruction& instruction, int64_t rows, int64_t panels);

  /// Adds the products of 16 steps, which start at A's column 0. `b` gives the first word of those
  /// steps in each panel.
  void add(const Matrix& a, const std::function<Expr(int64_t panel)>& b) const;
  void store(const Matrix& sums) const;

  /// Covers `count` rows. `body` gets the first row of each part, and the `rows` of its AmxSums.
  /// The last part may run past `count`, up to a multiple of 16.
  static void for_rows(Writer& w, const Expr& count,
                       const std::function<void(const Expr& first, int64_t rows)>& body);

 private:
  Writer& w_;
  std::string intrinsic_;
  int64_t down_, panels_;
};

/// Computes a Microkernel over floats on AMX, by first rounding both operands into buffers. The
/// kernel has one loop along K. Its M and K must have small bounds, which size those buffers.
void write_rounded_tiles(const Tiling& tiling, int64_t panels, const Microkernel& kernel,
                         const Pieces& pieces);

}  // namespace flambeau
