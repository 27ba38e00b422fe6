// A product of matrices through shared memory. The block's threads stand in a square, and each
// keeps in its registers every kSide-th row and column of the result.
#pragma once

#include "schedule/gpu/thread_group.h"

namespace flambeau::gpu {

inline constexpr int64_t kSide = 16;
static_assert(kSide * kSide == kBlockThreads);

/// A thread's part of a matrix.
struct Fragment {
  Array elements;
  int64_t rows, columns;

  Expr operator()(const Expr& r, const Expr& c) const { return elements[r * columns + c]; }
};

struct TileOperand {
  /// A line is a row of the left operand, or a column of the right.
  using Read = std::function<Expr(const Expr& line, const Expr& k)>;

  Read read;
  /// Whether neighbouring threads read along the depth. Each then reads the lines that are its own
  /// rows, at the depths that are its own columns.
  bool along_depth;

  /// Read in whichever direction is contiguous.
  static TileOperand in_order(Read read);
};

class Tile {
 public:
  /// The counts are those of a fragment.
  Tile(Writer& w, Expr thread, DType dtype, int64_t rows, int64_t most_columns);

  /// Where a fragment's row or column is in the whole.
  Expr row(const Expr& r) const { return r * kSide + thread_ / kSide; }
  Expr column(const Expr& c) const { return c * kSide + thread_ % kSide; }

  Fragment zeros(const std::string& name, int64_t columns) const;
  void for_each(const Fragment& fragment,
                const std::function<void(const Expr& r, const Expr& c)>& body) const;

  /// Adds the product to `sums`. All threads of the block must make the call.
  void accumulate(const Fragment& sums, const Expr& depth, const TileOperand& left,
                  const TileOperand& right) const;

 private:
  /// kSide steps of an operand.
  struct Stage {
    Array elements;
    int64_t pitch;

    Stage(Writer& w, const std::string& name, DType dtype, int64_t lines);
    Expr operator()(const Expr& line, const Expr& k) const { return elements[k * pitch + line]; }
  };

  void fill(const Stage& stage, int64_t lines, const TileOperand& operand, const Expr& first,
            const Expr& depth) const;

  Writer& w_;
  Expr thread_;
  DType dtype_;
  int64_t rows_;
  Stage left_, right_;
};

}  // namespace flambeau::gpu
