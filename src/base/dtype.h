// Element types.
#pragma once

#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace flambeau {

/// The values are stored in artifacts. `Index` is for sizes and loop counters, never for tensors.
// clang-format off
enum class DType : uint8_t {
  Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64, Index,
  U16, U32, U64, F8E4M3, F8E5M2, F8E4M3Z, F8E5M2Z, C64, C128,
};
// clang-format on
inline constexpr int kDTypeCount = static_cast<int>(DType::C128) + 1;

constexpr bool is_float8(DType t) { return t >= DType::F8E4M3 && t <= DType::F8E5M2Z; }
constexpr bool is_half(DType t) { return t == DType::F16 || t == DType::BF16; }
/// Complex types are not floats.
constexpr bool is_float(DType t) { return (t >= DType::F16 && t <= DType::F64) || is_float8(t); }
constexpr bool is_complex(DType t) { return t == DType::C64 || t == DType::C128; }
constexpr bool is_integer(DType t) { return !is_float(t) && !is_complex(t) && t != DType::Bool; }
constexpr bool is_unsigned(DType t) {
  return t == DType::Bool || t == DType::U8 || (t >= DType::U16 && t <= DType::U64);
}

/// The type that arithmetic on `t` is done in: half types and float8 are only for storage.
constexpr DType widened(DType t) { return is_half(t) || is_float8(t) ? DType::F32 : t; }
/// The type of a complex type's real and imaginary parts. Any other type is returned unchanged.
constexpr DType real_type(DType t) {
  return t == DType::C64 ? DType::F32 : t == DType::C128 ? DType::F64 : t;
}
/// The narrowest complex type that PyTorch would turn `t` into.
constexpr DType complex_type(DType t) {
  return real_type(t) == DType::F64 ? DType::C128 : DType::C64;
}

int64_t size_of(DType t);
/// The limits of an integer or bool type, clamped to the range of int64.
int64_t lowest_integer(DType t);
int64_t highest_integer(DType t);
/// The limits of any real type. Those of a float are finite, and uint64's is clamped to int64's.
double lowest_value(DType t);
double highest_value(DType t);

/// The nearest value that the floating type `t` holds. Float8 types are rounded only to float32.
double round_to(DType t, double value);
/// The value that the non-floating type `t` holds after wrapping around.
int64_t wrap_to(DType t, int64_t value);

/// The name that users know: "float32".
std::string_view long_name(DType t);
/// The name in the IR, which `operator<<` also prints: "f32".
std::string_view short_name(DType t);
std::optional<DType> parse_dtype(std::string_view name);
std::ostream& operator<<(std::ostream& out, DType t);
void append_text(std::string& out, std::same_as<DType> auto t) { out += short_name(t); }

}  // namespace flambeau
