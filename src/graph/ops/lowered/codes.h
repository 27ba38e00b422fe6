// How a weight is stored in fewer bits than it is multiplied in. The stored bits are a *code*, and
// the integer that they stand for is its *level*.
#pragma once

#include <array>
#include <bit>
#include <span>
#include <string_view>

#include "base/containers.h"
#include "base/dot_instruction.h"
#include "expr/expr.h"

namespace flambeau {

/// One row of the table in codes.cc. docs/adding-an-operator.md shows how to add one.
struct Codes {
  enum Meaning : uint8_t {
    kSigned,
    kUnsigned,
    kTable,
    /// A finite float8_e4m3fn, which stands for its value over kFloat8Unit. It is no integer.
    kFloat8,
  };
  /// Its bits then become a float16 by a shift.
  static constexpr double kFloat8Unit = 256;

  std::string_view name;
  int64_t bits;
  Meaning meaning = kSigned;
  std::array<int8_t, 16> table = {};

  /// A word holds a power of two of bits for each code. Any top bits are in words of their own.
  int64_t low_bits() const { return static_cast<int64_t>(std::bit_floor<uint64_t>(bits)); }
  int64_t top_bits() const { return bits - low_bits(); }

  /// The level of each code.
  Ints levels() const;
  int64_t largest_magnitude() const;
  /// Whether the levels can be unpacked to this type, for a dot product of this form.
  bool fits(std::optional<DType> element, DotForm form) const;
  /// The level of the code in the low bits of an int32. The other bits do not count.
  Expr level(const Expr& code) const;
  /// A word of levels, one in each byte, from words whose bytes have the codes' low bits and their
  /// top bits, and nothing else.
  Expr levels_in_bytes(const Expr& low, const Expr& top) const;

  /// The level that is nearest to a float, as a float, and its code. A table must be ascending.
  Expr nearest_level(const Expr& x) const;
  Expr nearest_code(const Expr& x) const;
};

std::span<const Codes> all_codes();

}  // namespace flambeau
