// Instructions that multiply the narrow elements packed into a word, and add up the products.
#pragma once

#include <array>
#include <string_view>

#include "base/dtype.h"

namespace flambeau {

enum class DotForm : uint8_t {
  Plain,
  /// The products of each pair of neighbours add up to an int16, or else `vpmaddubsw` would
  /// saturate. For any bytes on the left, those on the right must add up to at most 128.
  SmallPairs,
  /// Words have 64 bits. Two on the left are multiplied by one on the right, and their two int32
  /// sums share a word, as in ARM's `smmla`.
  TwoRows,
  /// A GPU's tensor cores, whose float32s are TF32. This is no `dot`, but loop IR's statement Mma.
  Tile,
};
inline constexpr std::array<std::string_view, 3> kDotNames{"dot", "dot_small_pairs",
                                                           "dot_two_rows"};

/// What the words hold: floats, int16s or bytes.
struct DotTypes {
  DType left, right;
  DotForm form = DotForm::Plain;

  bool operator==(const DotTypes&) const = default;
  int64_t rows() const { return form == DotForm::TwoRows ? 2 : 1; }
  DType word() const { return form == DotForm::TwoRows ? DType::I64 : DType::I32; }
  int64_t elements() const { return size_of(word()) / size_of(left); }
  DType sum() const { return is_float(left) ? DType::F32 : word(); }
};

/// One row of a target's table.
struct DotInstruction {
  enum Gives : uint8_t {
    kNewSum,    ///< It takes the sum to add to, as its first operand.
    kProducts,  ///< Added up, in 32 bits. They must still be added to the sum.
    kPairs,     ///< The 16-bit sum of each pair of products.
  };

  DotTypes types;
  int lanes;
  std::string_view intrinsic;  ///< LLVM's name for it, or PTX's.
  Gives gives = kNewSum;
};

}  // namespace flambeau
