// Dot-product instructions, which multiply narrow elements packed into a word and sum the products.
#pragma once

#include <array>
#include <string_view>

#include "base/dtype.h"

namespace flambeau {

enum class DotForm : uint8_t {
  Plain,
  /// Each pair of adjacent products must sum to an int16, or `vpmaddubsw` would saturate. That
  /// holds for any left bytes if the magnitudes of the two right bytes sum to at most 128.
  SmallPairs,
  /// Words have 64 bits. Two on the left are multiplied by one on the right, and their two int32
  /// sums share a word, as in ARM's `smmla`.
  TwoRows,
  /// A product of small matrices, on AMX or on a GPU's tensor cores. The latter round float32 to
  /// TF32. Loop IR uses these with Amx and Mma, not `dot`.
  Tile,
};
inline constexpr std::array<std::string_view, 3> kDotNames{"dot", "dot_small_pairs",
                                                           "dot_two_rows"};

/// The element types of a dot product's packed operands: floats, int16s or bytes.
struct DotTypes {
  DType left, right;
  DotForm form = DotForm::Plain;

  bool operator==(const DotTypes&) const = default;
  int64_t rows() const { return form == DotForm::TwoRows ? 2 : 1; }
  DType word() const { return form == DotForm::TwoRows ? DType::I64 : DType::I32; }
  int64_t elements() const { return size_of(word()) / size_of(left); }
  DType sum() const { return is_float(left) ? DType::F32 : word(); }
};

/// One dot-product instruction of a target.
struct DotInstruction {
  enum Gives : uint8_t {
    kNewSum,    ///< The updated accumulator, which it takes as its first operand.
    kProducts,  ///< The 32-bit sum of the products, still to be added to the accumulator.
    kPairs,     ///< The 16-bit sum of each pair of products.
  };

  DotTypes types;
  int lanes;
  std::string_view intrinsic;  ///< LLVM's name for it, or PTX's.
  Gives gives = kNewSum;
};

}  // namespace flambeau
