// Stockham's FFT, with a column in each lane, so that no vector is ever shuffled.
//   parallel for each 16 columns
//     load them into scratch
//     for each radix                     from one half of the scratch to the other
//       for each butterfly               a small DFT, and then its twiddles
//     store the frequencies that are kept
#include "graph/ops/fft.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "expr/traverse.h"

namespace flambeau {
namespace {

constexpr int64_t kFftLanes = 16;

Expr times_minus_i(const Expr& z) { return complex(imag(z), -real(z)); }

/// The DFT of two, of four, or of an odd number of elements.
Exprs butterfly(Writer& w, const Exprs& x) {
  const int64_t n = std::ssize(x);
  const auto sum = [&](int64_t a, int64_t b) { return w.let("sum", x[a] + x[b]); };
  const auto difference = [&](int64_t a, int64_t b) { return w.let("difference", x[a] - x[b]); };
  if (n == 2) return {x[0] + x[1], x[0] - x[1]};
  if (n == 4) {
    const Exprs even{sum(0, 2), difference(0, 2)}, odd{sum(1, 3), times_minus_i(difference(1, 3))};
    return {even[0] + odd[0], even[1] + odd[1], even[0] - odd[0], even[1] - odd[1]};
  }
  // Elements k and n - k have one cosine and opposite sines, and so have frequencies j and n - j.
  const Ints pairs = sequence(1, n / 2 + 1);
  const Exprs sums = mapped(pairs, [&](int64_t k) { return sum(k, n - k); });
  const Exprs differences = mapped(pairs, [&](int64_t k) { return difference(k, n - k); });
  Exprs y(n, std::accumulate(sums.begin(), sums.end(), x[0]));
  for (const int64_t j : pairs) {
    const auto angle = [&](int64_t k) {
      return 2 * std::numbers::pi * static_cast<double>(j * k % n) / static_cast<double>(n);
    };
    Expr even = x[0] + sums[0] * std::cos(angle(1)), odd = differences[0] * std::sin(angle(1));
    for (const int64_t k : part(pairs, 1)) {
      even = even + sums[k - 1] * std::cos(angle(k));
      odd = odd + differences[k - 1] * std::sin(angle(k));
    }
    even = w.let("even", even);
    odd = times_minus_i(w.let("odd", odd));
    y[j] = even + odd;
    y[n - j] = even - odd;
  }
  return y;
}

class Stockham {
 public:
  Stockham(Writer& w, const Tensor& roots, int64_t lanes)
      : w_(w),
        roots_(roots),
        n_(roots.size(1)),
        lanes_(lanes),
        scratch_(w.allocate("halves", roots.dtype(), 4 * n_ * lanes)) {}

  Expr get(const Expr& half, const Expr& k, const Expr& lane) const {
    return complex(element(half, k, 0, lane), element(half, k, 1, lane));
  }
  void set(const Expr& half, const Expr& k, const Expr& lane, const Expr& z) const {
    w_.store(element(half, k, 0, lane), real(z));
    w_.store(element(half, k, 1, lane), imag(z));
  }

  /// These give the half that holds the result, of what began in the first.
  Expr run(const Ints& radices) const {
    int64_t done = 1, half = 0;
    for (const int64_t radix : radices) {
      pass(radix, done, half);
      done *= radix;
      half = 1 - half;
    }
    return half;
  }
  Expr run_for_power_of_two() const {
    constexpr int64_t kMostPasses = 24;
    const Expr done = w_.cell("done", 1), half = w_.cell("half", 0);
    const auto try_pass = [&](int64_t radix) {
      const Expr before = w_.let("before", max(done, 1)), from = w_.let("from", half);
      w_.branch(before * radix <= n_, [&] {
        pass(radix, before, from);
        w_.store(done, before * radix);
        w_.store(half, 1 - from);
      });
    };
    w_.loop("pass", kMostPasses, [&](const Expr&) { try_pass(4); });
    try_pass(2);
    return w_.let("last", half);
  }

 private:
  Expr element(const Expr& half, const Expr& k, int64_t part, const Expr& lane) const {
    return scratch_[((half * n_ + k) * 2 + part) * lanes_ + lane];
  }

  /// `done` is the product of the radices before this one.
  void pass(int64_t radix, const Expr& done, const Expr& from) const {
    const Expr left = w_.let("left", n_ / (done * radix));
    w_.loop("p", left, [&](const Expr& p) {
      const Exprs twiddles = mapped(sequence(0, radix), [&](int64_t j) -> Expr {
        const Expr k = p * j * done;
        return k.is(0) ? 1 : w_.let("twiddle", complex(roots_({0, k}), roots_({1, k})));
      });
      w_.loop("q", done, [&](const Expr& q) {
        w_.vector(lanes_, lanes_, [&](const Expr& lane) {
          const Exprs y =
              butterfly(w_, mapped(sequence(0, radix), [&](int64_t k) {
                          return w_.let("x", get(from, q + done * (p + k * left), lane));
                        }));
          for (int64_t j = 0; j < radix; ++j) {
            set(1 - from, q + done * (radix * p + j), lane, y[j] * twiddles[j]);
          }
        });
      });
    });
  }

  Writer& w_;
  const Tensor& roots_;
  Expr n_;
  int64_t lanes_;
  Array scratch_;
};

}  // namespace

TensorType Fft::infer(Operands& in) const {
  in.require_count(3, 3);
  const TensorType& x = in[kReal];
  require(x.rank() == 3 && (x.dtype == DType::F32 || x.dtype == DType::F64),
          "expected float32 or float64 of rank 3, got ", x);
  const Expr& n = x.shape[1];
  in.assume_type(kImaginary, "imaginary part", x);
  in.assume_type(kRoots, "table of roots", {x.dtype, {2, n}});
  Expr rest = n;
  for (const int64_t radix : radices) {
    require(contains(kRadices, radix) && (rest % radix).is(0), "cannot use the radix ", radix);
    rest = rest / radix;
  }
  require(radices.empty() || rest.is(1), "the radices do not multiply to ", n);
  require(kept.type() == DType::Index, kept, " is not a size");
  in.assume(0 <= kept && kept <= n, "cannot keep ", kept, " of ", n, " frequencies");
  return {x.dtype, {2, x.shape[0], kept, x.shape[2]}};
}

Cost Fft::cost(const Tensors& in) {
  const auto levels = std::bit_width<uint64_t>(guess(in[kReal].size(1)));
  return cost_of(element_count(in[kReal].shape()) * 5 * levels, in);
}

void Fft::write(Writer& w, const Tensors& in, const Array& out) const {
  const Shape& shape = in[kReal].shape();
  const Shape result{2, shape[0], kept, shape[2]};
  const int64_t lanes = std::clamp<int64_t>(shape[2]->range.hi, 1, kFftLanes);
  const Index task = w.tasks({shape[0], ceil_div(shape[2], lanes)}, cost(in).operations / 4);
  const Expr first = task[1] * lanes, columns = w.let("columns", min(shape[2] - first, lanes));
  const Stockham fft(w, in[kRoots], lanes);
  w.vector(columns, lanes, [&](const Expr& lane) {
    w.loop("k", shape[1], [&](const Expr& k) {
      const Index i{task[0], k, first + lane};
      fft.set(0, k, lane, complex(in[kReal](i), in[kImaginary](i)));
    });
  });
  const Expr half = radices.empty() ? fft.run_for_power_of_two() : fft.run(radices);
  w.vector(columns, lanes, [&](const Expr& lane) {
    w.loop("k", kept, [&](const Expr& k) {
      const Expr z = fft.get(half, k, lane);
      w.store(out[flatten({0, task[0], k, first + lane}, result)], real(z));
      w.store(out[flatten({1, task[0], k, first + lane}, result)], imag(z));
    });
  });
}

}  // namespace flambeau
