//   parallel for each matrix, and each strip of the vectors' columns
//     for each value
//       until the element beside it is negligible
//         sweep rotations along the block that is not yet diagonal, and apply them to the strip
// Every task finds the same rotations, which takes less time than applying them does.
#include "graph/ops/diagonalise.h"

#include <cfloat>

#include "graph/ops/matrix.h"

namespace flambeau {
namespace {

/// Wilkinson's shift converges in about two sweeps for each value.
constexpr int64_t kMostSweeps = 100;

struct Rotation {
  Expr cosine, sine, length;
};

class Iteration {
 public:
  /// Takes a rotation of rows `i` and `i + 1`, and whether it is of the left vectors.
  using Apply = std::function<void(const Expr& i, const Rotation&, bool is_left)>;

  Iteration(Writer& w, const Tensor& band, const Expr& batch, Apply apply)
      : w_(w),
        n_(band.size(3)),
        d_(w.allocate("diagonal", DType::F64, n_)),
        e_(w.allocate("beside", DType::F64, n_)),
        apply_(std::move(apply)),
        negligible_(w.cell("negligible", cast(DType::F64, 0))) {
    w.loop("i", n_, [&](const Expr& i) {
      w.store(d_[i], band({batch, 0, 0, i}));
      w.store(e_[i], band({batch, 0, 1, i}));
      w.store(negligible_, max(negligible_, (abs(d_[i]) + abs(e_[i])) * (DBL_EPSILON / 2)));
    });
  }

  /// The values settle from the last to the first.
  void run(bool is_symmetric) {
    w_.loop("back", max(n_ - 1, 0), [&](const Expr& back) {
      last_ = n_ - 1 - back;
      w_.loop("sweep", kMostSweeps, [&](const Expr&) {
        w_.branch(abs(e_[last_ - 1]) > negligible_, [&] {
          const Expr first = w_.cell("first", 0);
          w_.loop("i", last_, [&](const Expr& i) {
            w_.store(first, select(abs(e_[i]) > negligible_, first, i + 1));
          });
          first_ = w_.let("first", first);
          is_symmetric ? sweep_tridiagonal() : sweep_bidiagonal();
        });
      });
    });
  }

  Expr value(const Expr& i) const { return d_[i]; }

 private:
  void for_block(const Writer::LoopBody& body) {
    w_.loop("i", last_ - first_, [&](const Expr& i) { body(first_ + i); });
  }

  /// The rotation that turns (f, g) into (length, 0).
  Rotation rotation(const Expr& f, const Expr& g) {
    constexpr double kLeastSquare = 1e-300;  // A smaller one may have lost digits.
    const Expr square = w_.let("square", f * f + g * g), is_nothing = square < kLeastSquare;
    const Expr length = w_.let("length", select(is_nothing, f, sqrt(square)));
    return {w_.let("cosine", select(is_nothing, 1, f / length)),
            w_.let("sine", select(is_nothing, 0, g / length)), length};
  }

  void rotate(const Rotation& by, const Expr& first, const Expr& second) {
    const Expr x = w_.let("x", first), y = w_.let("y", second);
    w_.store(first, by.cosine * x + by.sine * y);
    w_.store(second, by.cosine * y - by.sine * x);
  }

  /// Wilkinson's shift: the eigenvalue of [[a, b], [b, c]] that is nearer to c.
  Expr shift(const Expr& a, const Expr& b, const Expr& c) {
    const Expr t = (a - c) / (2 * b), root = sqrt(1 + t * t);
    return w_.let("shift", c - b / select(t < 0, t - root, t + root));
  }

  void sweep_tridiagonal() {
    const Expr by = shift(d_[last_ - 1], e_[last_ - 1], d_[last_]);
    const Expr pivot = w_.cell("pivot", d_[first_] - by);
    const Expr cosine = w_.cell("cosine", cast(DType::F64, 1));
    const Expr sine = w_.cell("sine", cast(DType::F64, 0));
    for_block([&](const Expr& i) {
      const Expr g = w_.let("g", cosine * e_[i]), h = w_.let("h", cosine * pivot);
      const Expr next = w_.let("next", d_[i + 1] - by);
      const Rotation r = rotation(pivot, e_[i]);
      w_.branch(i > first_, [&] { w_.store(e_[i - 1], sine * r.length); });
      w_.store(pivot, r.cosine * next - r.sine * g);
      w_.store(d_[i], h + r.sine * (r.cosine * g + r.sine * next) + by);
      w_.store(cosine, r.cosine);
      w_.store(sine, r.sine);
      apply_(i, r, false);
    });
    w_.store(e_[last_ - 1], sine * pivot);
    w_.store(d_[last_], cosine * pivot + by);
  }

  /// A shifted sweep would stop at a zero on the diagonal. One with no shift moves it to the end.
  void sweep_bidiagonal() {
    const Expr has_zero = w_.cell("has_zero", false);
    w_.loop("i", last_ - first_ + 1, [&](const Expr& i) {
      const Expr element = d_[first_ + i];
      w_.store(element, select(abs(element) > negligible_, element, 0));
      w_.store(has_zero, has_zero || eq(element, 0));
    });
    w_.branch(has_zero, [&] { sweep_without_shift(); }, [&] { sweep_with_shift(); });
  }

  /// Golub and Kahan's sweep. Each rotation removes the bulge that the one before it has made.
  void sweep_with_shift() {
    const Expr above = guard(last_ - 1 > first_, e_[last_ - 2], 0);
    const Expr by = shift(norm(d_[last_ - 1]) + norm(above), d_[last_ - 1] * e_[last_ - 1],
                          norm(d_[last_]) + norm(e_[last_ - 1]));
    const Expr pivot = w_.cell("pivot", norm(d_[first_]) - by);
    const Expr bulge = w_.cell("bulge", d_[first_] * e_[first_]);
    w_.store(e_[last_], cast(DType::F64, 0));
    for_block([&](const Expr& i) {
      const Rotation right = rotation(pivot, bulge);
      w_.branch(i > first_, [&] { w_.store(e_[i - 1], right.length); });
      rotate(right, d_[i], e_[i]);
      const Rotation left = rotation(d_[i], right.sine * d_[i + 1]);
      w_.store(d_[i], left.length);
      w_.store(d_[i + 1], right.cosine * d_[i + 1]);
      rotate(left, e_[i], d_[i + 1]);
      w_.store(pivot, e_[i]);
      w_.store(bulge, left.sine * e_[i + 1]);
      w_.store(e_[i + 1], left.cosine * e_[i + 1]);
      apply_(i, right, false);
      apply_(i, left, true);
    });
  }

  /// Demmel and Kahan's sweep.
  void sweep_without_shift() {
    const Expr one = cast(DType::F64, 1), right_cosine = w_.cell("cosine", one);
    const Expr left_cosine = w_.cell("cosine", one), left_sine = w_.cell("sine", one - 1);
    for_block([&](const Expr& i) {
      const Rotation right = rotation(d_[i] * right_cosine, e_[i]);
      w_.branch(i > first_, [&] { w_.store(e_[i - 1], left_sine * right.length); });
      const Rotation left = rotation(left_cosine * right.length, d_[i + 1] * right.sine);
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
  Expr negligible_;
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
  Iteration iteration(w, in[0], task[0], [&](const Expr& i, const Rotation& by, bool is_left) {
    if (!vectors || is_left != left) return;
    result.mix_rows(i, i + 1, strip, [&](const Exprs& x) {
      return Exprs{fma(by.cosine, x[0], by.sine * x[1]), fma(by.cosine, x[1], -by.sine * x[0])};
    });
  });
  w.loop("i", vectors ? n : 0,
         [&](const Expr& i) { result.set_row(i, strip, [&](const Expr& j) { return eq(i, j); }); });
  iteration.run(symmetric);
  w.loop("i", vectors ? 0 : n, [&](const Expr& i) { result.set(0, i, iteration.value(i)); });
}

}  // namespace flambeau
