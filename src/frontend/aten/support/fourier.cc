// Every function here transforms the middle axis of [outer, n, inner].
//   a short length with small factors    one Fft
//   a long one, if it is fixed           the four-step method: two shorter transforms, and twiddles
//   any other                            Bluestein's method: a convolution, by powers of two
// A dynamic length takes a branch between the first and the last.
#include "frontend/aten/support/fourier.h"

#include <bit>
#include <numbers>

#include "expr/complex.h"
#include "expr/traverse.h"

namespace flambeau::aten {
namespace {

/// Up to this length, the columns of one task fit in L2.
constexpr int64_t kLongestFft = 4096;

/// exp(-2 pi i k / n). Only the angle past the nearest quarter turn is rounded.
Expr root_of_unity(DType dtype, const Expr& k, const Expr& n) {
  const Expr turns = cast(DType::F64, 4 * k) / cast(DType::F64, n), quarters = round(turns);
  const Expr angle = cast(real_type(dtype), (quarters - turns) * (std::numbers::pi / 2));
  const Expr z = complex(call("cos", {angle}), call("sin", {angle}));
  const Expr whole = cast(DType::I32, quarters);
  const Expr turned = select(eq(whole & 1, 0), z, times_minus_i(z));
  return select(eq(whole & 2, 0), turned, -turned);
}

/// Factors `n` into radices. Nullopt if it has any other prime factor.
std::optional<Ints> radices_of(int64_t n) {
  Ints radices;
  for (const int64_t radix : Fft::kRadices) {
    for (; n % radix == 0; n /= radix) radices.push_back(radix);
  }
  return n == 1 ? std::optional(radices) : std::nullopt;
}

Ints all_radices() { return {Fft::kRadices.begin(), Fft::kRadices.end()}; }

/// One Fft node. With `is_of_rows`, the result is stored transposed, so that each row is
/// contiguous.
Tensor one_fft(Builder& b, const Tensor& z, const Expr& kept, const Ints& radices,
               bool is_of_rows = false) {
  constexpr int64_t kFewestColumns = 8;
  const Expr &outer = z.size(0), &n = z.size(1), &inner = z.size(2);
  if (guess(inner) < kFewestColumns && !outer.is(1)) {
    const Tensor y = one_fft(b, reshape(transpose(z, 0, 1), {1, n, outer * inner}), kept, radices,
                             /*is_of_rows=*/true);
    return transpose(reshape(y, {kept, outer, inner}), 0, 1);
  }
  const Tensor roots = transposed(
      as_real(compute({n}, [&](const Index& i) { return root_of_unity(z.dtype(), i[0], n); })));
  const Tensor re = transform(z, real), im = transform(z, imag);
  const bool paired = im.element().as_real() == 0 && proved(eq(n % 2, 0));
  const Fft op{radices, kept, paired, is_of_rows};
  const auto points = [&](int64_t first) { return slice(re, 1, first, n / 2, 2); };
  const Value y =
      b.emit(op, paired ? Tensors{points(0), points(1), roots} : Tensors{re, im, roots});
  return as_complex(move_axis(is_of_rows ? transposed(y) : Tensor(y), 0, 3));
}

Tensor smooth_dft(Builder& b, const Tensor& z, const Expr& kept);

/// For a length of `rows * columns`: down the columns of that matrix, and then along its rows.
Tensor four_step(Builder& b, const Tensor& z, const Expr& rows, const Expr& columns) {
  const Expr &outer = z.size(0), &n = z.size(1), &inner = z.size(2);
  const Tensor first = reshape(smooth_dft(b, reshape(z, {outer, rows, columns * inner}), rows),
                               {outer, rows, columns, inner});
  const Tensor twiddles = b.emit(compute(
      {columns, rows}, [&](const Index& i) { return root_of_unity(z.dtype(), i[0] * i[1], n); }));
  const Tensor turned = b.emit(compute({outer, columns, rows, inner}, [&](const Index& i) {
    return first({i[0], i[2], i[1], i[3]}) * twiddles({i[1], i[2]});
  }));
  return reshape(smooth_dft(b, reshape(turned, {outer, columns, rows * inner}), columns),
                 z.shape());
}

/// The length is a product of radices if it is fixed, and else a power of two.
Tensor smooth_dft(Builder& b, const Tensor& z, const Expr& kept) {
  const int64_t n = z.size(1).as_int().value_or(0);
  if (n <= kLongestFft) return one_fft(b, z, kept, n == 0 ? Ints{4, 2} : all_radices());
  int64_t rows = 1;
  for (const int64_t radix : radices_of(n).value_or(Ints())) {
    if (rows * rows * radix <= n) rows *= radix;
  }
  return slice(four_step(b, z, rows, n / rows), 1, 0, kept);
}

/// The least power of two that is at least `n`, as one factor or two nearly equal ones.
Shape power_of_two(Builder& b, const Expr& n) {
  constexpr int64_t kMostBits = 48;
  if (n.as_int()) return {static_cast<int64_t>(std::bit_ceil<uint64_t>(constant(n)))};
  const Expr one = cast(DType::I64, 1);
  const Tensor bits =
      b.emit(Tensor({}, reduce_over(Combiner::Sum, {kMostBits}, [&](const Index& k) {
                      return cast(DType::I64, one << cast(DType::I64, k[0]) < cast(DType::I64, n));
                    })));
  const auto size = [&](const Expr& exponent) {
    return b.item(Tensor({}, one << exponent), {1, int64_t{1} << kMostBits});
  };
  if (guess(n) <= kLongestFft) return {size(bits.element())};
  return {size(bits.element() / 2), size((bits.element() + 1) / 2)};
}

// With the chirp c(j) = exp(-pi i j^2 / n), frequency k is c(k) sum_j x(j) c(j) conj(c(k - j)).
Tensor bluestein(Builder& b, const Tensor& z, const Expr& kept) {
  const Expr& n = z.size(1);
  const Shape factors = power_of_two(b, 2 * n - 1);
  const Expr m = element_count(factors);
  const auto forward = [&](const Tensor& x) {
    return factors.size() == 1 ? smooth_dft(b, x, m) : four_step(b, x, factors[0], factors[1]);
  };
  const Tensor chirp = b.emit(compute(
      {n}, [&](const Index& i) { return root_of_unity(z.dtype(), i[0] * i[0] % (2 * n), 2 * n); }));
  const Tensor filter = forward(compute({1, m, 1}, [&](const Index& i) {
    return conj(read_or(chirp, {min(i[1], m - i[1])}, 0)) / cast(real_type(z.dtype()), m);
  }));
  const Tensor signal = forward(b.emit(compute(with(z.shape(), 1, m), [&](const Index& i) {
    return read_or(z, i, 0) * read_or(chirp, {i[1]}, 0);
  })));
  // The inverse transform is the forward one between two conjugations.
  const Tensor y = forward(b.emit(compute(
      signal.shape(), [&](const Index& i) { return conj(signal(i) * filter({0, i[1], 0})); })));
  return compute(with(z.shape(), 1, kept),
                 [&](const Index& i) { return conj(y(i)) * chirp({i[1]}); });
}

Tensor dynamic_dft(Builder& b, const Tensor& z, const Expr& kept) {
  // Nearly every product of radices up to kLongestFft divides this.
  constexpr int64_t kMultiple = int64_t{4096} * 729 * 625 * 343 * 121 * 169;
  const Expr& n = z.size(1);
  const auto side = [&](const std::function<Tensor(Builder&)>& method) {
    Builder inner(&b);
    return inner.finish({method(inner)});
  };
  return b.emit_all(Branch{n <= kLongestFft && eq(kMultiple % max(n, 1), 0)}, {},
                    {side([&](Builder& inner) { return one_fft(inner, z, kept, all_radices()); }),
                     side([&](Builder& inner) { return bluestein(inner, z, kept); })})[0];
}

}  // namespace

Tensor dft(Builder& b, const Tensor& z, int64_t axis, Direction direction, const Expr& kept) {
  if (direction == Direction::Inverse) {
    return transform(dft(b, transform(z, conj), axis, Direction::Forward, kept), conj);
  }
  const Expr& n = z.size(axis);
  b.assume(n > 0, "a Fourier transform needs at least one point");
  if (n.is(1)) return z;
  const Tensor columns = reshape(
      z, {element_count(part(z.shape(), 0, axis)), n, element_count(part(z.shape(), axis + 1))});
  const auto method = !n.as_int() ? dynamic_dft : radices_of(constant(n)) ? smooth_dft : bluestein;
  return reshape(method(b, columns, kept), with(z.shape(), axis, kept));
}

Tensor hermitian_dft(Builder& b, const Tensor& z, int64_t axis, Direction direction,
                     const Expr& n) {
  const Tensor half = b.emit(z);
  const Tensor whole = compute(with(z.shape(), axis, n), [&](const Index& i) {
    const Expr& k = i[axis];
    const Expr given = read_or(half, with(i, axis, min(k, n - k)), 0);
    return complex(real(given), select(eq(k, 0) || eq(2 * k, n), 0,
                                       select(2 * k < n, imag(given), -imag(given))));
  });
  return transform(dft(b, whole, axis, direction, n), real);
}

}  // namespace flambeau::aten
