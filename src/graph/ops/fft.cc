// The Cooley-Tukey FFT. It works in place so that it stays in L1, and is vectorised across columns
// so that its passes need no shuffles.
//   parallel for each 16 columns
//     load them into scratch
//     for each radix
//       for each butterfly               a small DFT, and then its twiddles
//     store the frequencies that are kept, undoing the digit-reversed order
#include "graph/ops/fft.h"

#include "expr/complex.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "expr/traverse.h"
#include "graph/ops/matmul.h"
#include "loops/reduction.h"

namespace flambeau {
namespace {

constexpr int64_t kFftLanes = 16;

/// `z * factor + sum`, for a real factor.
Expr scale_and_add(const Expr& z, const Expr& factor, const Expr& sum) {
  return complex(fma(real(z), factor, real(sum)), fma(imag(z), factor, imag(sum)));
}

Expr rotated(const Expr& z, const Expr& root) {
  return root.is(1) ? z : scale_and_add(z, real(root), times_minus_i(z) * -imag(root));
}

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
  // Elements k and n - k have the same cosine and opposite sines. So do frequencies j and n - j.
  const Ints pairs = sequence(1, n / 2 + 1);
  const Exprs sums = mapped(pairs, [&](int64_t k) { return sum(k, n - k); });
  const Exprs differences = mapped(pairs, [&](int64_t k) { return difference(k, n - k); });
  Exprs y(n, std::accumulate(sums.begin(), sums.end(), x[0]));
  for (const int64_t j : pairs) {
    const auto angle = [&](int64_t k) {
      return 2 * std::numbers::pi * static_cast<double>(j * k % n) / static_cast<double>(n);
    };
    Expr even = scale_and_add(sums[0], std::cos(angle(1)), x[0]),
         odd = differences[0] * std::sin(angle(1));
    for (const int64_t k : part(pairs, 1)) {
      even = scale_and_add(sums[k - 1], std::cos(angle(k)), even);
      odd = scale_and_add(differences[k - 1], std::sin(angle(k)), odd);
    }
    even = w.let("even", even);
    odd = times_minus_i(w.let("odd", odd));
    y[j] = even + odd;
    y[n - j] = even - odd;
  }
  return y;
}

using Read = std::function<Expr(const Expr& i, const Expr& j)>;
using Write = std::function<void(const Expr& i, const Expr& j, const Expr& z)>;
/// Which side of a copy is vectorised along the transformed axis, rather than across columns.
enum class Along : uint8_t { Neither, Reading, Writing };

/// Reads up to 16 x 16 complex numbers with vectors along `j`, and writes them with vectors along
/// `i`. Taking every fourth element is a few shuffles, and doing that twice is the transpose.
void transpose_square(Writer& w, const Shape& size, const Read& read, const Write& write) {
  constexpr int64_t kWays = 4, kSquare = kFftLanes * kFftLanes;
  const DType dtype = real_type(read(0, 0).type());
  const Array square = w.allocate("square", dtype, 2 * kSquare),
              shuffled = w.allocate("shuffled", dtype, 2 * kSquare);
  w.loop("i", size[0], [&](const Expr& i) {
    w.vector(size[1], kFftLanes, [&](const Expr& j) {
      const Expr z = w.let("z", read(i, j));
      w.store(square[i * kFftLanes + j], real(z));
      w.store(square[kSquare + i * kFftLanes + j], imag(z));
    });
  });
  const auto deal = [&](const Array& from, const Array& to) {
    w.loops({2, kSquare / kWays / kFftLanes}, [&](const Index& at) {
      w.vector(kFftLanes, kFftLanes, [&](const Expr& lane) {
        const Expr start = at[0] * kSquare, k = at[1] * kFftLanes + lane;
        for (int64_t way = 0; way < kWays; ++way) {
          w.store(to[start + way * (kSquare / kWays) + k], from[start + k * kWays + way]);
        }
      });
    });
  };
  deal(square, shuffled);
  deal(shuffled, square);
  w.loop("j", size[1], [&](const Expr& j) {
    w.vector(size[0], kFftLanes, [&](const Expr& i) {
      write(i, j, complex(square[j * kFftLanes + i], square[kSquare + j * kFftLanes + i]));
    });
  });
}

/// The columns of one task.
class Columns {
 public:
  /// `roots` are the roots of unity for `n` points, or for 2n.
  Columns(Writer& w, const Ints& radices, const Expr& n, const Tensor& roots, int64_t lanes)
      : w_(w),
        radices_(radices),
        roots_(roots),
        n_(n),
        lanes_(lanes),
        scratch_(w.allocate("columns", roots.dtype(), 2 * n * lanes)),
        places_(w.allocate("places", DType::Index, n)) {}

  void set(const Expr& k, const Expr& lane, const Expr& z) const {
    w_.store(element(k, 0, lane), real(z));
    w_.store(element(k, 1, lane), imag(z));
  }
  Expr root(const Expr& k) const { return complex(roots_({0, k}), roots_({1, k})); }
  /// Valid after `transform`.
  Expr frequency(const Expr& k, const Expr& lane) const { return get(places_[k], lane); }

  void transform() const {
    constexpr int64_t kMostRepeats = 24;
    w_.store(places_[0], 0);
    if (const std::optional<int64_t> n = n_.as_int()) {
      int64_t done = 1;
      for (const int64_t radix : radices_) {
        for (; *n / done % radix == 0; done *= radix) pass(radix, done);
      }
      return;
    }
    const Expr so_far = w_.cell("done", 1);
    for (const int64_t radix : radices_) {
      w_.loop("repeat", kMostRepeats, [&](const Expr&) {
        const Expr done = w_.let("before", max(so_far, 1));
        w_.branch(eq(n_ / done % radix, 0), [&] {
          pass(radix, done);
          w_.store(so_far, done * radix);
        });
      });
    }
  }

 private:
  Expr element(const Expr& k, int64_t part, const Expr& lane) const {
    return scratch_[(k * 2 + part) * lanes_ + lane];
  }
  Expr get(const Expr& k, const Expr& lane) const {
    return complex(element(k, 0, lane), element(k, 1, lane));
  }

  /// One pass: earlier passes have left `done` blocks, and this one splits each into `radix`.
  void pass(int64_t radix, const Expr& done) const {
    const Expr left = w_.let("left", n_ / (done * radix));
    w_.loop("p", left, [&](const Expr& p) {
      const Exprs twiddles = mapped(sequence(0, radix), [&](int64_t j) -> Expr {
        const Expr k = p * j * done;
        return k.is(0) ? 1 : w_.let("twiddle", root(roots_.size(1) == n_ ? k : 2 * k));
      });
      w_.loop("block", done, [&](const Expr& block) {
        const auto place = [&](int64_t k) { return (block * radix + k) * left + p; };
        w_.vector(lanes_, lanes_, [&](const Expr& lane) {
          const auto x = [&](int64_t k) { return w_.let("x", get(place(k), lane)); };
          const Exprs y = butterfly(w_, mapped(sequence(0, radix), x));
          for (int64_t j = 0; j < radix; ++j) set(place(j), lane, rotated(y[j], twiddles[j]));
        });
      });
    });
    w_.loop("k", done, [&](const Expr& k) {
      for (int64_t j = 1; j < radix; ++j) w_.store(places_[k + j * done], places_[k] + j * left);
    });
  }

  Writer& w_;
  const Ints& radices_;
  const Tensor& roots_;
  Expr n_;
  int64_t lanes_;
  Array scratch_;
  Array places_;  ///< Where each frequency is in the scratch.
};

}  // namespace

TensorType Fft::infer(Operands& in) const {
  in.require_count(3, 3);
  const TensorType& x = in[kReal];
  require(x.rank() == 3 && (x.dtype == DType::F32 || x.dtype == DType::F64),
          "expected float32 or float64 of rank 3, got ", x);
  const Expr &n = x.shape[1], points = paired ? 2 * n : n;
  in.assume_type(kImaginary, "imaginary part", x);
  in.assume_type(kRoots, "table of roots", {x.dtype, {2, points}});
  in.assume(n > 0, "expected at least one point");
  int64_t rest = std::max<int64_t>(n.as_int().value_or(1), 1);
  for (const int64_t radix : radices) {
    require(contains(kRadices, radix), "cannot use the radix ", radix);
    while (rest % radix == 0) rest /= radix;
  }
  require(rest == 1, n, " is not a product of the radices");
  require(kept.type() == DType::Index, kept, " is not a size");
  in.assume(0 <= kept && kept <= points, "cannot keep ", kept, " of ", points, " frequencies");
  return {x.dtype, oriented({2, x.shape[0], kept, x.shape[2]}, transposed)};
}

Cost Fft::cost(const Tensors& in) {
  const auto levels = std::bit_width<uint64_t>(guess(in[kReal].size(1)));
  return cost_of(element_count(in[kReal].shape()) * 5 * levels, in);
}

void Fft::write(Writer& w, const Tensors& in, const Array& out) const {
  const Shape& shape = in[kReal].shape();
  const int64_t lanes = std::clamp<int64_t>(shape[2]->range.hi, 1, kFftLanes);
  const Index task = w.tasks({shape[0], ceil_div(shape[2], lanes)}, cost(in).operations / 4);
  const Expr first = task[1] * lanes, columns = w.let("columns", min(shape[2] - first, lanes));
  const Expr& n = shape[1];
  const Columns fft(w, radices, n, in[kRoots], lanes);
  const Read given = [&](const Expr& k, const Expr& column) {
    const Index i{task[0], k, first + column};
    return complex(in[kReal](i), in[kImaginary](i));
  };
  const Read found = [&](const Expr& k, const Expr& column) {
    if (!paired) return fft.frequency(k, column);
    // The Hermitian part of the spectrum belongs to the even points, and the rest to the odd ones.
    const Expr z = fft.frequency(k % n, column),
               mirrored = conj(fft.frequency((2 * n - k) % n, column));
    return scale_and_add(z + mirrored, 0.5,
                         rotated(z - mirrored, times_minus_i(fft.root(k)) * 0.5));
  };
  const Write set = std::bind_front(&Columns::set, &fft);
  const Write store = [&](const Expr& k, const Expr& column, const Expr& z) {
    const auto element = [&](int64_t part) {
      return out[flatten(oriented({part, task[0], k, first + column}, transposed),
                         oriented({2, shape[0], kept, shape[2]}, transposed))];
    };
    // Output rows are far apart, so prefetch the next task's part of each row.
    if (!transposed) {
      for (const int64_t part : {0, 1}) {
        w.prefetch(substitute(element(part), {{column, 0}}), 2 * lanes);
      }
    }
    w.store(element(0), real(z));
    w.store(element(1), imag(z));
  };
  // Copies to or from the scratch. If the other side is not contiguous across columns, it is
  // vectorised along the points and transposed.
  const auto move = [&](const Expr& points, const Read& read, const Write& write, Along along) {
    if (along == Along::Neither || lanes < kFftLanes) {
      return w.vector(columns, lanes, [&](const Expr& lane) {
        w.loop("k", points, [&](const Expr& k) { write(k, lane, read(k, lane)); });
      });
    }
    const auto square = [&](const Expr& k, const Expr& count) {
      const bool reads = along == Along::Reading;
      transpose_square(
          w, oriented({count, columns}, reads),
          [&](const Expr& i, const Expr& j) { return reads ? read(k + j, i) : read(k + i, j); },
          [&](const Expr& i, const Expr& j, const Expr& z) {
            reads ? write(k + j, i, z) : write(k + i, j, z);
          });
    };
    w.loop("square", points / lanes, [&](const Expr& i) { square(i * lanes, lanes); });
    w.branch(points % lanes > 0, [&] { square(points / lanes * lanes, points % lanes); });
  };
  const Expr column = counter("column", lanes);
  move(n, given, set,
       scattered_loads(given(0, column), column) > 0 ? Along::Reading : Along::Neither);
  fft.transform();
  move(kept, found, store, transposed ? Along::Writing : Along::Neither);
}

}  // namespace flambeau
