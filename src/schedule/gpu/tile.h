// A product of matrices through shared memory. Each of a block's threads keeps some rows and
// columns of the result in its registers. fma_tile.cc multiplies element by element, and
// mma_tile.cc on tensor cores.
#pragma once

#include "schedule/gpu/lanes.h"

namespace flambeau::gpu {

/// A thread's part of a matrix.
struct Fragment {
  Array elements;
  int64_t rows, columns;

  Expr operator()(const Expr& r, const Expr& c) const { return elements[r * columns + c]; }
};

/// A line is a row of the left operand, or a column of the right.
using ReadElement = std::function<Expr(const Expr& line, const Expr& k)>;

/// Whether the operand's stride along K is smaller than its stride between lines.
bool lies_along_depth(const ReadElement& read);

/// A matrix in memory. Elements beyond `lines` and `depth` are not read, and count as zero.
struct TileOperand {
  ReadElement read;
  Expr lines, depth;
};

/// The left operand may also be held in the threads' registers, as a result is.
using LeftOperand = std::variant<TileOperand, Fragment>;

struct TileShape {
  DType factors;  ///< What the operands are rounded to. On tensor cores, float32 is TF32.
  bool on_tensor_cores;
  int64_t rows, threads;

  /// Uses tensor cores if the target has them for this type, and either they lose no precision or
  /// `may_round` is set.
  static TileShape choose(const Target& target, DType factors, bool may_round);

  DType sums() const { return widened(factors); }
  int64_t lanes_in_row() const { return on_tensor_cores ? 4 : 16; }
  /// The rows and columns must be multiples of these.
  int64_t least_rows() const { return on_tensor_cores ? threads / 2 : threads / lanes_in_row(); }
  int64_t least_columns() const { return on_tensor_cores ? 8 : lanes_in_row(); }
};

class Tile {
 public:
  Tile(const Context& context, const Expr& thread, const TileShape& shape);
  Tile(const Tile&) = delete;
  Tile& operator=(const Tile&) = delete;
  virtual ~Tile() = default;

  /// The row or column of the whole tile that a fragment's row or column stands for.
  virtual Expr row(const Expr& r) const = 0;
  virtual Expr column(const Expr& c) const = 0;
  /// The threads that hold parts of the same rows.
  Lanes& lanes_of_row() { return lanes_; }

  /// This thread's fragment of a zero matrix, which has the tile's rows and `columns` columns.
  Fragment zeros(const std::string& name, int64_t columns) const;
  void for_each(const Fragment& fragment,
                const std::function<void(const Expr& r, const Expr& c)>& body) const;

  /// The best form for a left operand that is used many times.
  virtual LeftOperand keep(const TileOperand& operand) { return operand; }
  /// Adds the product to `sums`. All threads of the block must make the call.
  virtual void accumulate(const Fragment& sums, const Expr& depth, const LeftOperand& left,
                          const TileOperand& right) = 0;

 protected:
  /// The elements that one thread brings to shared memory at once.
  struct Piece {
    Expr line, k;       ///< Where the piece starts in its stage.
    Fragment elements;  ///< Its rows are lines.
  };
  /// A stage is what shared memory holds at once: `lines` lines of an operand, over the range
  /// `stage` of K. A piece covers at least `least_depth` of K, and lies along whichever axis is
  /// contiguous.
  void for_each_piece(const TileOperand& operand, int64_t lines, const Range& stage,
                      int64_t least_depth, const std::function<void(const Piece&)>& store) const;
  /// Shared memory. The same arguments give the same array.
  const Array& stage_memory(const std::string& name, DType type, int64_t count);

  Writer& w_;
  const Target& target_;
  Expr thread_;
  TileShape shape_;
  int64_t fragment_rows_;

 private:
  Lanes lanes_;
  std::map<std::pair<std::string, int64_t>, Array> stages_;
};

std::unique_ptr<Tile> make_fma_tile(const Context& context, const Expr& thread,
                                    const TileShape& shape);
std::unique_ptr<Tile> make_mma_tile(const Context& context, const Expr& thread,
                                    const TileShape& shape);

inline std::unique_ptr<Tile> make_tile(const Context& context, const Expr& thread,
                                       const TileShape& shape) {
  return (shape.on_tensor_cores ? make_mma_tile : make_fma_tile)(context, thread, shape);
}

}  // namespace flambeau::gpu
