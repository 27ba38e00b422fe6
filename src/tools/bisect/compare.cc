#include "tools/bisect/compare.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <utility>

namespace flambeau {
namespace {

/// Masks hold values near a type's limit, which say nothing of the scale of the rest.
constexpr double kMaskMagnitude = 1e8;
/// A floor for the scale: cancellation leaves rounding noise, however small the tensor's values
/// are.
constexpr double kLeastScale = 1e-3;

/// Float8 is compared by its bits, as integers are.
bool is_real(DType dtype) { return is_float(dtype) && !is_float8(dtype); }

/// A complex tensor as a real one, with a last axis for the two parts.
TensorView in_parts(const TensorView& x) {
  return is_complex(x.dtype) ? TensorView{x.data, real_type(x.dtype), joined(x.shape, {2})} : x;
}

int64_t bits_at(const TensorView& x, int64_t i) {
  int64_t bits = 0;
  std::memcpy(&bits, static_cast<const char*>(x.data) + i * size_of(x.dtype), size_of(x.dtype));
  return bits;
}

double real_at(const TensorView& x, int64_t i) {
  const int64_t bits = bits_at(x, i);
  if (x.dtype == DType::F64) return std::bit_cast<double>(bits);
  if (x.dtype == DType::F16) return std::bit_cast<_Float16>(static_cast<uint16_t>(bits));
  return std::bit_cast<float>(static_cast<uint32_t>(x.dtype == DType::BF16 ? bits << 16 : bits));
}

std::string text_at(const TensorView& x, int64_t i) {
  return is_real(x.dtype) ? cat(std::setprecision(7), real_at(x, i))
                          : cat(wrap_to(x.dtype, bits_at(x, i)));
}

double scale_of(const TensorView& x) {
  double scale = kLeastScale;
  for (int64_t i = 0, count = is_real(x.dtype) ? x.count() : 0; i < count; ++i) {
    const double magnitude = std::abs(real_at(x, i));
    if (magnitude < kMaskMagnitude) scale = std::max(scale, magnitude);
  }
  return scale;
}

bool are_close(double expected, double actual, double scale, double tolerance) {
  if (!std::isfinite(expected)) {
    return std::isnan(expected) ? std::isnan(actual) : actual == expected;
  }
  return std::abs(actual - expected) <= tolerance * std::max(scale, std::abs(expected));
}

Ints index_of(int64_t offset, Ints shape) {
  for (auto size = shape.rbegin(); size != shape.rend(); ++size) {
    offset /= std::exchange(*size, offset % *size);
  }
  return shape;
}

}  // namespace

std::optional<std::string> compare(const TensorView& expected, const TensorView& actual,
                                   double tolerance) {
  if (is_complex(expected.dtype)) return compare(in_parts(expected), in_parts(actual), tolerance);
  const auto type = [](const TensorView& x) {
    return cat(long_name(x.dtype), " [", join(x.shape), "]");
  };
  if (type(expected) != type(actual)) {
    return cat("expected ", type(expected), ", got ", type(actual));
  }
  const double scale = scale_of(expected);
  const int64_t count = expected.count();
  int64_t first = count, wrong = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (is_real(expected.dtype)
            ? are_close(real_at(expected, i), real_at(actual, i), scale, tolerance)
            : bits_at(expected, i) == bits_at(actual, i)) {
      continue;
    }
    first = std::min(first, i);
    ++wrong;
  }
  if (wrong == 0) return std::nullopt;
  return cat(wrong, " of the elements of ", type(expected), " differ; at [",
             join(index_of(first, expected.shape)), "] expected ", text_at(expected, first),
             ", got ", text_at(actual, first));
}

std::vector<double> first_numbers(const TensorView& x, int64_t most) {
  if (is_complex(x.dtype)) return first_numbers(in_parts(x), most);
  return mapped(sequence(0, std::min(x.count(), most)), [&](int64_t i) {
    return is_real(x.dtype) ? real_at(x, i) : static_cast<double>(wrap_to(x.dtype, bits_at(x, i)));
  });
}

double relative_error(const TensorView& expected, const TensorView& actual) {
  if (is_complex(expected.dtype)) return relative_error(in_parts(expected), in_parts(actual));
  if (expected.shape != actual.shape) return INFINITY;
  double distance = 0, norm = 0;
  for (int64_t i = 0, count = expected.count(); i < count; ++i) {
    if (!is_real(expected.dtype)) {
      distance += bits_at(expected, i) == bits_at(actual, i) ? 0 : 1;
      continue;
    }
    const double a = real_at(expected, i), b = real_at(actual, i);
    if (std::isfinite(a) && std::isfinite(b)) {
      distance += (a - b) * (a - b);
      norm += a * a;
    } else if (!are_close(a, b, 0, 0)) {
      return INFINITY;
    }
  }
  if (distance == 0) return 0;
  return is_real(expected.dtype) ? std::sqrt(distance / norm)
                                 : distance / static_cast<double>(expected.count());
}

}  // namespace flambeau
