// The microkernel for Intel's AMX.
//
// AMX has eight tile registers, which are all set up here as 16 rows of 16 words. One instruction
// multiplies 16 rows of A by 16 steps of a panel of B, and adds the product to 16 x 16 sums. Four
// registers hold sums, two hold A and two hold B, so that each operand is used twice for each load.
#pragma once

#include "graph/ops/lowered/encoding.h"
#include "loops/writer.h"

namespace flambeau {

/// The rows of A, and the steps along K, that one register holds.
inline constexpr int64_t kAmxRows = 16, kAmxSteps = 16;

/// The cache lines for a row of a buffer that needs `lines`. Rows of an odd number of lines do not
/// compete for the same sets of the cache.
inline Expr odd_lines(const Expr& lines) { return lines / 2 * 2 + 1; }

/// The length of a task's part of `n`: a multiple of `unit`, and if possible at most `most`. If `n`
/// is known, the parts are as even as can be.
int64_t even_share(const Expr& n, int64_t most, int64_t unit);

/// Sets up the tile registers for `body`, and then frees them, so that Linux need not save them.
void with_tile_registers(Writer& w, const Writer::Body& body);

/// The sums of up to 32 rows by two panels, in tile registers. They start at zero.
class AmxSums {
 public:
  static constexpr int64_t kMostRows = 2 * kAmxRows, kMostPanels = 2;
  /// Gives the Load of a row's first element. The rows are contiguous, and evenly spaced.
  using Rows = std::function<Expr(const Expr& row)>;
  /// 16 steps of A, and the Load of the first word of those steps in each panel of B.
  struct Product {
    Rows a;
    std::function<Expr(int64_t panel)> b;
  };

  /// `rows` is 16 or 32.
  AmxSums(Writer& w, const DotInstruction& instruction, int64_t rows, int64_t panels);

  /// An operand that a product shares with the one before it is not loaded again.
  void add(const std::vector<Product>& products) const;
  /// Stores each panel's sums 16 elements after those of the panel before it.
  void store(const Rows& sums) const;

  /// Runs `body` with the `rows` of an AmxSums that covers `count` rows, which is at most 32.
  static void for_height(Writer& w, const Expr& count,
                         const std::function<void(int64_t rows)>& body);

 private:
  Writer& w_;
  std::string intrinsic_;
  int64_t down_, panels_;
};

}  // namespace flambeau
