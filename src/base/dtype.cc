#include "base/dtype.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ostream>

namespace flambeau {
namespace {

struct Facts {
  std::string_view short_name, long_name;
  int64_t size;
};

constexpr std::array<Facts, kDTypeCount> kFacts{{
    {"bool", "bool", 1},
    {"u8", "uint8", 1},
    {"i8", "int8", 1},
    {"i16", "int16", 2},
    {"i32", "int32", 4},
    {"i64", "int64", 8},
    {"f16", "float16", 2},
    {"bf16", "bfloat16", 2},
    {"f32", "float32", 4},
    {"f64", "float64", 8},
    {"index", "index", 8},
    {"u16", "uint16", 2},
    {"u32", "uint32", 4},
    {"u64", "uint64", 8},
    {"f8e4m3", "float8_e4m3fn", 1},
    {"f8e5m2", "float8_e5m2", 1},
    {"f8e4m3z", "float8_e4m3fnuz", 1},
    {"f8e5m2z", "float8_e5m2fnuz", 1},
    {"c64", "complex64", 8},
    {"c128", "complex128", 16},
}};

const Facts& facts(DType t) { return kFacts.at(static_cast<size_t>(t)); }

/// Rounds to a binary format with `digits` significant bits and exponents up to `top`.
double round_binary(double value, int digits, int top) {
  if (!std::isfinite(value) || value == 0) return value;
  const int step = std::max(std::ilogb(value), 1 - top) - (digits - 1);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -step)), step);
  return std::abs(rounded) < std::ldexp(1.0, top + 1) ? rounded : std::copysign(INFINITY, value);
}

}  // namespace

int64_t size_of(DType t) { return facts(t).size; }

int64_t highest_integer(DType t) {
  if (t == DType::Bool) return 1;
  const int64_t digits = 8 * size_of(t) - (is_unsigned(t) ? 0 : 1);
  return INT64_MAX >> std::max<int64_t>(63 - digits, 0);
}

int64_t lowest_integer(DType t) { return is_unsigned(t) ? 0 : -highest_integer(t) - 1; }

double round_to(DType t, double value) {
  if (t == DType::F64) return value;
  const double single = round_binary(value, 24, 127);  // PyTorch rounds to float first.
  if (t == DType::F16) return round_binary(single, 11, 15);
  return t == DType::BF16 ? round_binary(single, 8, 127) : single;
}

int64_t wrap_to(DType t, int64_t value) {
  if (t == DType::Bool) return int64_t{value != 0};
  if (is_unsigned(t) && t != DType::U64) return value & highest_integer(t);
  const int64_t spare = 64 - 8 * size_of(t);
  return static_cast<int64_t>(static_cast<uint64_t>(value) << spare) >> spare;
}

std::string_view long_name(DType t) { return facts(t).long_name; }
std::string_view short_name(DType t) { return facts(t).short_name; }

std::optional<DType> parse_dtype(std::string_view name) {
  for (int i = 0; i < kDTypeCount; ++i) {
    const auto dtype = static_cast<DType>(i);
    if (name == short_name(dtype) || name == long_name(dtype)) return dtype;
  }
  return std::nullopt;
}

std::ostream& operator<<(std::ostream& out, DType t) { return out << short_name(t); }

double lowest_value(DType t) {
  return is_float(t) ? -highest_value(t) : static_cast<double>(lowest_integer(t));
}

double highest_value(DType t) {
  switch (t) {
    case DType::F8E4M3: return 448;
    case DType::F8E4M3Z: return 240;
    case DType::F8E5M2:
    case DType::F8E5M2Z: return 57344;
    case DType::F16: return 65504;
    case DType::BF16: return 0x1.FEp127;
    case DType::F32: return std::numeric_limits<float>::max();
    case DType::F64: return std::numeric_limits<double>::max();
    default: return static_cast<double>(highest_integer(t));
  }
}

}  // namespace flambeau
