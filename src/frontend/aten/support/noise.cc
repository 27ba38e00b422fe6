#include "frontend/aten/support/noise.h"

#include <cmath>
#include <numbers>

#include "expr/complex.h"
#include "graph/calls.h"

namespace flambeau::aten {
namespace {

Expr low_word(const Expr& e) { return cast(DType::U32, e); }
Expr high_word(const Expr& e) { return low_word(e >> 32); }

// The constants are those of Salmon and others, "Parallel random numbers: as easy as 1, 2, 3".
Exprs philox(Exprs counter, Exprs key) {
  constexpr int kRounds = 10;
  for (int round = 0; round < kRounds; ++round) {
    const Expr first = cast(DType::U64, counter[0]) * 0xD2511F53,
               second = cast(DType::U64, counter[2]) * 0xCD9E8D57;
    counter = {high_word(second) ^ counter[1] ^ key[0], low_word(second),
               high_word(first) ^ counter[3] ^ key[1], low_word(first)};
    key = {key[0] + 0x9E3779B9, key[1] + 0xBB67AE85};
  }
  return counter;
}

}  // namespace

Noise::Noise(Builder& b, Shape shape) : shape_(std::move(shape)) {
  const Value draw(TensorType{DType::I64, {2}});
  b.append(call_node<builtin::Draw>({.words = draw}));
  const Expr offset = iota(shape_).element(), key = draw({0}), stream = draw({1});
  words_ = philox({low_word(offset), high_word(offset), low_word(stream), high_word(stream)},
                  {low_word(key), high_word(key)});
}

Tensor Noise::bits() const {
  return {shape_, cast(DType::U64, words_[1]) << 32 | cast(DType::U64, words_[0])};
}

/// A multiple of 2^-digits below one, from the first two words or the last two.
Expr Noise::fraction(int64_t which, DType dtype, int digits) const {
  const Expr &low = words_[2 * which], &high = words_[2 * which + 1];
  const Expr whole = digits < 32 ? cast(DType::I32, high >> (32 - digits))
                                 : cast(DType::I64, high) << (digits - 32) |
                                       cast(DType::I64, low >> (64 - digits));
  return cast(widened(dtype), whole) * std::ldexp(1.0, -digits);
}

Tensor Noise::uniform(DType dtype) const {
  const auto part = [&](int64_t which) {
    return fraction(which, real_type(dtype), digits_of(real_type(dtype)));
  };
  return {shape_, cast(dtype, is_complex(dtype) ? complex(part(0), part(1)) : part(0))};
}

// Half a step keeps the fraction above zero, and the bound keeps its rounding below one.
Tensor Noise::exponential(DType dtype) const {
  const int digits = dtype == DType::F64 ? 52 : 31;
  const Expr open = fraction(0, dtype, digits) + std::ldexp(0.5, -digits);
  return {shape_, -log(min(open, 1 - std::ldexp(1.0, -digits_of(open.type()))))};
}

// By Box and Muller's method.
Tensor Noise::normal(DType dtype) const {
  const DType part = widened(real_type(dtype));
  const Expr square = exponential(part).element() * (is_complex(dtype) ? 1 : 2);
  const Expr z = polar(sqrt(square), fraction(1, part, digits_of(part)) * (2 * std::numbers::pi));
  return {shape_, is_complex(dtype) ? z : real(z)};
}

Tensors drop_out(Builder& b, const Tensor& x, double p, const Shape& mask) {
  const Tensor kept =
      b.emit(transform(Noise(b, mask).uniform(DType::F32), [&](const Expr& u) { return u >= p; }));
  const double scale = p < 1 ? 1 / (1 - p) : 0;
  return {zip(b, {widen(x), kept},
              [&](const Exprs& e) {
                return cast(x.dtype(), e[0] * (cast(e[0].type(), e[1]) * scale));
              }),
          kept};
}

}  // namespace flambeau::aten
