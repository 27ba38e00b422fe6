// Element types.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string_view>

namespace flambeau {

/// The numbers are stored in artifacts. `Index` types sizes and loop counters, never a tensor.
enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64, Index };

constexpr bool is_float(DType t) { return t >= DType::F16 && t <= DType::F64; }
constexpr bool is_half(DType t) { return t == DType::F16 || t == DType::BF16; }
constexpr bool is_integer(DType t) { return !is_float(t) && t != DType::Bool; }
constexpr bool is_unsigned(DType t) { return t == DType::Bool || t == DType::U8; }

/// The type that arithmetic on `t` is done in: half types are only for storage.
constexpr DType widened(DType t) { return is_half(t) ? DType::F32 : t; }

int64_t size_of(DType t);
/// The limits of a type that is not floating.
int64_t lowest_integer(DType t);
int64_t highest_integer(DType t);

/// The nearest value that the floating type `t` holds.
double round_to(DType t, double value);
/// The value that the non-floating type `t` holds after wrapping around.
int64_t wrap_to(DType t, int64_t value);

/// As users know it: "float32".
std::string_view long_name(DType t);
/// As the IR spells it, and as streams print it: "f32".
std::string_view short_name(DType t);
std::optional<DType> parse_dtype(std::string_view name);
std::ostream& operator<<(std::ostream& out, DType t);

}  // namespace flambeau
