#include "schedule/cpu/amx.h"

#include "base/arithmetic.h"
#include "expr/polynomial.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

constexpr int64_t kRegisters = 8, kBytesInRow = 64;
/// The first register for each use.
constexpr int64_t kSums = 0, kLeft = 4, kRight = 6;

/// The address and the stride of the 16 rows that start at one element.
Exprs rows_from(const AmxSums::Matrix& matrix, int64_t row, int64_t column) {
  const Expr first = matrix(row, column);
  return {first, (matrix(row + 1, column).arg(1) - first.arg(1)) * size_of(first.type())};
}

/// The operands of a Microkernel, as bfloat16 pieces in buffers.
class RoundedOperands {
 public:
  RoundedOperands(Writer& w, int64_t panels, const Microkernel& kernel, const Pieces& pieces)
      : w_(w),
        kernel_(kernel),
        chunks_(ceil_div(kernel.k[0], 2 * kAmxSteps)),
        steps_(chunks_ * kAmxSteps),
        most_steps_(steps_->range.hi * std::ssize(pieces.left)),
        a_(w.scratch("left", DType::I32, round_up(kernel.m->range.hi, kAmxRows) * most_steps_)),
        b_(w.scratch("right", DType::I32, panels * most_steps_ * kPanelWidth)) {
    round_a(pieces.left);
    round_b(pieces.right, panels);
  }

  /// The number of 16 steps in one piece.
  const Expr& chunks() const { return chunks_; }
  Expr a(const Expr& row, const Expr& step) const { return a_[row * most_steps_ + step]; }
  Expr b(const Expr& panel, const Expr& step, const Expr& lane) const {
    return b_[(panel * most_steps_ + step) * kPanelWidth + lane];
  }

 private:
  using AlongK = std::function<Expr(const Expr&)>;

  /// Stores one step of each piece. Of each 32 elements, a word pairs one of the first 16 with one
  /// of the last 16, and zeros fill out the last 32.
  void round_step(const std::vector<Piece>& pieces, const Expr& chunk, const Expr& step,
                  const AlongK& element, const AlongK& word) {
    const Exprs pair = mapped(sequence(0, 2), [&](int64_t half) {
      const Expr k = (2 * chunk + half) * kAmxSteps + step, x = widen(element(k));
      return w_.let("x", guard(k < kernel_.k[0], x, cast(x.type(), 0)));
    });
    for (const int64_t i : sequence(0, std::ssize(pieces))) {
      w_.store(word(i * steps_ + chunk * kAmxSteps + step),
               bfloat16_word(piece_of(pair[0], pieces[i]), piece_of(pair[1], pieces[i])));
    }
  }

  /// The vectors run along whichever axis of A is contiguous.
  void round_a(const std::vector<Piece>& pieces) {
    const auto write = [&](const Expr& row, const Expr& chunk, const Expr& step) {
      round_step(
          pieces, chunk, step, [&](const Expr& k) { return kernel_.a(row, {k, 0}); },
          [&](const Expr& at) { return a(row, at); });
    };
    const Expr any_row = counter("row", kernel_.m);
    const Expr any = kernel_.a(any_row, {counter("k", kernel_.k[0]), 0});
    if (any.kind() == Kind::Load && stride_along(any.arg(1), any_row) == Expr(1)) {
      return w_.loops({chunks_, kAmxSteps}, [&](const Index& i) {
        w_.vector_loop(kernel_.m, kPanelWidth, [&](const Expr& row) { write(row, i[0], i[1]); });
      });
    }
    w_.loops({kernel_.m, chunks_}, [&](const Index& i) {
      w_.vector(kAmxSteps, kAmxSteps, [&](const Expr& step) { write(i[0], i[1], step); });
    });
  }

  void round_b(const std::vector<Piece>& pieces, int64_t panels) {
    w_.loops({chunks_, kAmxSteps, panels}, [&](const Index& i) {
      w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
        round_step(
            pieces, i[0], i[1],
            [&](const Expr& k) { return kernel_.b({k, 0}, 0, i[2] * kPanelWidth + lane); },
            [&](const Expr& at) { return b(i[2], at, lane); });
      });
    });
  }

  Writer& w_;
  const Microkernel& kernel_;
  Expr chunks_, steps_;
  int64_t most_steps_;  ///< Of all the pieces.
  Array a_, b_;
};

}  // namespace

// The configuration is 64 bytes: the palette at 0, each register's bytes in a row as an int16 from
// 16 on, and each register's rows as a byte from 48 on. The other bytes must be zero.
void with_amx(Writer& w, const Writer::Body& body) {
  constexpr int64_t kPalette = 1, kWidths = 16, kHeights = 48;
  const Array configuration = w.allocate("configuration", DType::U8, kBytesInRow);
  w.vector(kBytesInRow, kBytesInRow, [&](const Expr& i) {
    const Expr is_width = in_range(i - kWidths, 2 * kRegisters) && eq(i % 2, 0);
    const Expr shape =
        select(is_width, kBytesInRow, select(in_range(i - kHeights, kRegisters), kAmxRows, 0));
    w.store(configuration[i], cast(DType::U8, select(eq(i, 0), kPalette, shape)));
  });
  w.amx({"llvm.x86.ldtilecfg", {}, {configuration[0]}});
  body();
  w.amx({"llvm.x86.tilerelease"});
}

AmxSums::AmxSums(Writer& w, const DotInstruction& instruction, int64_t rows, int64_t panels)
    : w_(w), intrinsic_(instruction.intrinsic), down_(rows / kAmxRows), panels_(panels) {
  for (const int64_t i : sequence(0, down_ * panels_)) w_.amx({"llvm.x86.tilezero", {kSums + i}});
}

void AmxSums::add(const Matrix& a, const std::function<Expr(int64_t)>& b) const {
  for (const int64_t r : sequence(0, down_)) {
    w_.amx({"llvm.x86.tileloadd64", {kLeft + r}, rows_from(a, r * kAmxRows, 0)});
    for (const int64_t p : sequence(0, panels_)) {
      if (r == 0) w_.amx({"llvm.x86.tileloadd64", {kRight + p}, {b(p), kBytesInRow}});
      w_.amx({intrinsic_, {kSums + r * panels_ + p, kLeft + r, kRight + p}});
    }
  }
}

void AmxSums::store(const Matrix& sums) const {
  for (const int64_t i : sequence(0, down_ * panels_)) {
    w_.amx({"llvm.x86.tilestored64",
            {kSums + i},
            rows_from(sums, i / panels_ * kAmxRows, i % panels_ * kPanelWidth)});
  }
}

void AmxSums::for_rows(Writer& w, const Expr& count,
                       const std::function<void(const Expr&, int64_t)>& body) {
  w.loop("tile", ceil_div(count, kMostRows), [&](const Expr& tile) {
    const Expr first = tile * kMostRows;
    w.branch(
        count - first > kAmxRows, [&] { body(first, kMostRows); }, [&] { body(first, kAmxRows); });
  });
}

void write_rounded_tiles(const Tiling& tiling, int64_t panels, const Microkernel& kernel,
                         const Pieces& pieces) {
  Writer& w = tiling.w;
  const DotInstruction& instruction =
      *tiling.target.find_dot({DType::BF16, DType::BF16, DotForm::Tile});
  const RoundedOperands operands(w, panels, kernel, pieces);
  const int64_t width = panels * kPanelWidth;
  const Array results = w.allocate("results", DType::F32, AmxSums::kMostRows * width);
  AmxSums::for_rows(w, kernel.m, [&](const Expr& first_row, int64_t rows) {
    w.unrolled_loop(panels, AmxSums::kMostPanels, [&](const Expr& first_panel, int64_t count) {
      const AmxSums sums(w, instruction, rows, count);
      w.loop("chunk", operands.chunks() * std::ssize(pieces.left), [&](const Expr& chunk) {
        const Expr step = chunk * kAmxSteps;
        sums.add([&](const Expr& row, const Expr&) { return operands.a(first_row + row, step); },
                 [&](int64_t p) { return operands.b(first_panel + p, step, 0); });
      });
      sums.store([&](const Expr& row, const Expr& column) {
        return results[row * width + first_panel * kPanelWidth + column];
      });
    });
    w.loop("row", min(kernel.m - first_row, rows), [&](const Expr& row) {
      w.vector_loop(width, kPanelWidth, [&](const Expr& column) {
        kernel.store(first_row + row, column, results[row * width + column], {});
      });
    });
  });
}

}  // namespace flambeau
