//   parallel for each matrix, and each strip of the vectors' columns
//     for each value
//       until the element beside it is negligible
//         sweep rotations along the block that is not yet diagonal, and apply them to the strip
// Every task finds the same rotations, which takes less time than applying them does.
#include "graph/ops/diagonalise.h"

#include <cfloat>
#include <cmath>

#include "graph/ops/matrix.h"

namespace flambeau {
namespace {

/// Wilkinson's shift converges in about two sweeps for each value.
constexpr int64_t kMostSweeps = 100;
/// An element is negligible beside its neighbours, so that small values keep their digits, or below
/// kTiny. After this many sweeps, it is enough that it is negligible beside the whole band.
constexpr int64_t kCarefulSweeps = 30;
constexpr double kTiny = 1e-70;

struct Givens {
  Expr cosine, sine, length;
};

class Iteration {
 public:
  /// Takes a rotation of rows `i` and `i + 1`, and whether it is of the left vectors.
  using Apply = std::function<void(const Expr& i, const Givens&, bool is_left)>;

  Iteration(Writer& w, const Tensor& band, const Expr& batch, Apply apply)
      : w_(w),
        n_(band.size(3)),
        d_(w.allocate("diagonal", DType::F64, n_)),
        e_(w.allocate("beside", DType::F64, n_)),
        apply_(std::move(apply)),
        band_noise_(w.cell("noise", cast(DType::F64, 0))) {
    w.loop("i", n_, [&](const Expr& i) {
      w.store(d_[i], band({batch, 0, 0, i}));
      w.store(e_[i], band({batch, 0, 1, i}));
      w.store(band_noise_, max(band_noise_, (abs(d_[i]) + abs(e_[i])) * (DBL_EPSILON / 2)));
    });
  }

  /// The values settle from the last to the first. One that fails to becomes NaN.
  void run(bool is_symmetric) {
    w_.loop("back", max(n_ - 1, 0), [&](const Expr& back) {
      last_ = n_ - 1 - back;
      w_.loop("sweep", kMostSweeps, [&](const Expr& sweep) {
        is_careful_ = sweep < kCarefulSweeps;
        w_.branch(ne(e_[last_ - 1], 0), [&] {
          find_block();
          w_.branch(first_ < last_,
                    [&] { is_symmetric ? sweep_tridiagonal() : sweep_bidiagonal(); });
        });
      });
      w_.store(d_[last_], select(eq(e_[last_ - 1], 0), d_[last_], NAN));
    });
  }

  Expr value(const Expr& i) const { return d_[i]; }

 private:
  Expr noise() const { return select(is_careful_, kTiny, band_noise_); }

  /// Zeroes the negligible elements beside the diagonal. The block starts after the last of them.
  void find_block() {
    const Expr first = w_.cell("first", 0);
    w_.loop("i", last_, [&](const Expr& i) {
      const Expr matters = w_.let(
          "matters", abs(e_[i]) > noise() &&
                         norm(e_[i]) > abs(d_[i] * d_[i + 1]) * (DBL_EPSILON * DBL_EPSILON / 4));
      w_.store(e_[i], select(matters, e_[i], 0));
      w_.store(first, select(matters, first, i + 1));
    });
    first_ = w_.let("first", first);
  }

  void for_block(const Writer::LoopBody& body) {
    w_.loop("i", last_ - first_, [&](const Expr& i) { body(first_ + i); });
  }

  /// The rotation that turns (f, g) into (length, 0).
  Givens rotation(const Expr& f, const Expr& g) {
    const Expr square = w_.let("square", f * f + g * g), is_nothing = square < kLeastSquare;
    const Expr length = w_.let("length", select(is_nothing, f, sqrt(square)));
    return {w_.let("cosine", select(is_nothing, 1, f / length)),
            w_.let("sine", select(is_nothing, 0, g / length)), length};
  }

  void rotate(const Givens& by, const Expr& first, const Expr& second) {
    const Expr x = w_.let("x", first), y = w_.let("y", second);
    w_.store(first, by.cosine * x + by.sine * y);
    w_.store(second, by.cosine * y - by.sine * x);
  }

  /// Wilkinson's shift: the eigenvalue of [[a, b], [b, c]] that is nearer to c.
  Expr shift(const Expr& a, const Expr& b, const Expr& c) {
    const Expr t = (a - c) / (2 * b), root = sqrt(1 + t * t);
    return w_.let("shift", c - b / select(t < 0, t - root, t + root));
  }

  /// The first rotation makes a bulge outside the band, and each later one moves it a row down.
  void sweep_tridiagonal() {
    const Expr pivot =
        w_.cell("pivot", d_[first_] - shift(d_[last_ - 1], e_[last_ - 1], d_[last_]));
    const Expr bulge = w_.cell("bulge", e_[first_]);
    for_block([&](const Expr& i) {
      const Givens r = rotation(pivot, bulge);
      const Expr t = w_.let("t", r.sine * (d_[i + 1] - d_[i]) + 2 * r.cosine * e_[i]);
      w_.branch(i > first_, [&] { w_.store(e_[i - 1], r.length); });
      w_.store(d_[i], d_[i] + r.sine * t);
      w_.store(d_[i + 1], d_[i + 1] - r.sine * t);
      w_.store(e_[i], r.cosine * t - e_[i]);
      move_bulge(i, r, pivot, bulge);
      apply_(i, r, false);
    });
  }

  void move_bulge(const Expr& i, const Givens& by, const Expr& pivot, const Expr& bulge) {
    w_.store(pivot, e_[i]);
    w_.store(bulge, by.sine * e_[i + 1]);
    w_.store(e_[i + 1], by.cosine * e_[i + 1]);
  }

  /// A shifted sweep would stop at a zero on the diagonal, and round away an element that is far
  /// below the others. One with no shift moves such an element to the end.
  void sweep_bidiagonal() {
    constexpr double kSteepRatio = 1e-8;
    const Expr least = w_.cell("least", cast(DType::F64, INFINITY));
    const Expr most = w_.cell("most", cast(DType::F64, 0));
    w_.loop("i", last_ - first_ + 1, [&](const Expr& i) {
      const Expr element = d_[first_ + i];
      w_.store(element, select(abs(element) > noise(), element, 0));
      w_.store(least, min(least, abs(element)));
      w_.store(most, max(most, abs(element)));
    });
    w_.branch(
        least <= select(is_careful_, most * kSteepRatio, 0), [&] { sweep_without_shift(); },
        [&] { sweep_with_shift(); });
  }

  /// Golub and Kahan's sweep. It moves a bulge down by rotations from both sides.
  void sweep_with_shift() {
    const Expr above = guard(last_ - 1 > first_, e_[last_ - 2], 0);
    const Expr by = shift(norm(d_[last_ - 1]) + norm(above), d_[last_ - 1] * e_[last_ - 1],
                          norm(d_[last_]) + norm(e_[last_ - 1]));
    const Expr pivot = w_.cell("pivot", norm(d_[first_]) - by);
    const Expr bulge = w_.cell("bulge", d_[first_] * e_[first_]);
    for_block([&](const Expr& i) {
      const Givens right = rotation(pivot, bulge);
      w_.branch(i > first_, [&] { w_.store(e_[i - 1], right.length); });
      rotate(right, d_[i], e_[i]);
      const Givens left = rotation(d_[i], right.sine * d_[i + 1]);
      w_.store(d_[i], left.length);
      w_.store(d_[i + 1], right.cosine * d_[i + 1]);
      rotate(left, e_[i], d_[i + 1]);
      move_bulge(i, left, pivot, bulge);
      apply_(i, right, false);
      apply_(i, left, true);
    });
  }

  /// Demmel and Kahan's sweep.
  void sweep_without_shift() {
    const Expr one = cast(DType::F64, 1), right_cosine = w_.cell("cosine", one);
    const Expr left_cosine = w_.cell("cosine", one), left_sine = w_.cell("sine", one - 1);
    for_block([&](const Expr& i) {
      const Givens right = rotation(d_[i] * right_cosine, e_[i]);
      w_.branch(i > first_, [&] { w_.store(e_[i - 1], left_sine * right.length); });
      const Givens left = rotation(left_cosine * right.length, d_[i + 1] * right.sine);
      w_.store(d_[i], left.length);
      w_.store(right_cosine, right.cosine);
      w_.store(left_cosine, left.cosine);
      w_.store(left_sine, left.sine);
      apply_(i, right, false);
      apply_(i, left, true);
    });
    w_.store(e_[last_ - 1], d_[last_] * right_cosine * left_sine);
    w_.store(d_[last_], d_[last_] * right_cosine * left_cosine);
  }

  Writer& w_;
  Expr n_;
  Array d_, e_;  ///< The diagonal, and the one beside it.
  Apply apply_;
  Expr band_noise_;  ///< The rounding error of the band's largest elements.
  Expr is_careful_;
  Expr first_, last_;  ///< The block that a sweep covers.
};

}  // namespace

TensorType Diagonalise::infer(Operands& in) const {
  const TensorType& x = require_stack(in, 1);
  in.assume_type(0, "band", {DType::F64, {x.shape[0], 1, 2, x.shape[3]}});
  require(!symmetric || !left, "a symmetric band has one set of vectors");
  return {x.dtype, with(x.shape, 2, vectors ? x.shape[3] : 1)};
}

void Diagonalise::write(Writer& w, const Tensors& in, const Array& out) const {
  constexpr int64_t kNarrowestStrip = 64;
  const Expr &count = in[0].size(0), &n = in[0].size(3), rows = vectors ? n : 1;
  const Expr for_matrix = max(thread_count() / max(count, 1), 1);
  const Expr width = ceil_div(max(n, 1), for_matrix * kNarrowestStrip) * kNarrowestStrip;
  const Index task =
      w.tasks({count, vectors ? ceil_div(n, width) : 1}, count * n * n * (rows + 64));
  const Matrix result(w, out, {count, 1, rows, n}, task[0]);
  const Range strip{w.let("strip", task[1] * width),
                    w.let("width", min(n - task[1] * width, width))};
  // In the result, a strip's rows would straddle cache lines, and share some with other threads.
  const Expr pitch = min(ceil_div(n, 8) * 8, width);
  const Matrix own(w, w.allocate("vectors", DType::F64, vectors ? n * pitch : 1), {1, 1, n, pitch},
                   0);
  Iteration iteration(w, in[0], task[0], [&](const Expr& i, const Givens& by, bool is_left) {
    if (!vectors || is_left != left) return;
    own.mix_rows(i, i + 1, {0, strip.count}, [&](const Exprs& x) {
      return Exprs{fma(by.cosine, x[0], by.sine * x[1]), fma(by.cosine, x[1], -by.sine * x[0])};
    });
  });
  if (vectors) own.fill([&](const Expr& i, const Expr& j) { return eq(i, strip.first + j); });
  iteration.run(symmetric);
  w.loop("i", n, [&](const Expr& i) {
    if (!vectors) return result.set(0, i, iteration.value(i));
    result.set_row(i, strip, [&](const Expr& j) { return own(i, j - strip.first); });
  });
}

}  // namespace flambeau
