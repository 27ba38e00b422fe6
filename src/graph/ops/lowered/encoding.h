// How an operand of a contraction is stored: its number format, and its order in memory.
//
// An operand is a set of *lines* of K elements: the rows of the left matrix, or the columns of the
// right. It is held in up to three tensors, its *parts*, each with one entry for so many elements:
//   words    the elements; where the format interleaves them, packed into int32s
//   scales   what the integers of each block of K are multiplied by
//   sums     the sum of each block's integers, which cancels the other operand's zero point
#pragma once

#include <span>
#include "graph/value.h"

namespace flambeau {

/// One row of the table in encoding.cc. docs/adding-an-operator.md shows how to add one.
struct NumberFormat {
  std::string_view name;
  /// What elements are rounded to, and multiplied as. Nothing leaves them as they are.
  std::optional<DType> element = std::nullopt;
  /// The elements that `dot` multiplies in one step. Step j of a block of n steps has its elements
  /// j, j + n, and so on. With no blocks, the whole line counts as one.
  int64_t interleave = 1;

  // The rest is for integers.
  int64_t block = 0;  ///< The elements along K that share a scale.
  DType scale = DType::F32;
  bool has_sums = false;
  /// If not zero, elements are stored unsigned in this many bits, and unpacked by the microkernel.
  int64_t stored_bits = 0;
  /// For a format of weights: the one that the other operand is quantised to on each call.
  std::string_view activations = {};

  bool is_quantised() const { return block != 0; }
  int64_t part_count() const { return is_quantised() ? (has_sums ? 3 : 2) : 1; }
  /// The stored integer that stands for zero.
  int64_t zero_point() const { return stored_bits == 0 ? 0 : int64_t{1} << (stored_bits - 1); }
  /// Each interleaved element has a field of this many bits in a word.
  int64_t field_bits() const { return 32 / interleave; }
  int64_t steps_in_word() const { return stored_bits == 0 ? 1 : field_bits() / stored_bits; }
  int64_t steps_in_block() const { return block / interleave; }
  int64_t words_in_block() const { return steps_in_block() / steps_in_word(); }

  /// The words of `x`, whose K runs along `axis`. For a format that is not quantised.
  Tensor encode(const Tensor& x, int64_t axis) const;
};

std::span<const NumberFormat> number_formats();
/// Throws an Error if there is none of that name.
const NumberFormat& number_format(std::string_view name);

/// The lines in one panel. It does not depend on the processor, so that one copy of the weights
/// serves every target.
inline constexpr int64_t kPanelWidth = 16;

/// The axes of each part, after those of the batch.
enum class Packing : uint8_t {
  Rows,     ///< [lines, K]
  Columns,  ///< [K, lines]
  Panels,   ///< [panels, K, kPanelWidth], filled out with zeros
};
inline constexpr std::array<std::string_view, 3> kPackingNames{"rows", "columns", "panels"};

struct Encoding {
  const NumberFormat* format = &number_format("full");
  Packing packing = Packing::Rows;

  bool operator==(const Encoding&) const = default;

  /// Of each part, for a shape of [batch..., lines, words]. Plain words have the type `plain`.
  Types part_types(const Shape& shape, DType plain) const;
};

/// An operand by what its parts mean. Each index is [batch..., line, position along K].
class Encoded {
 public:
  Encoded(Encoding encoding, Tensors parts, Expr lines)
      : encoding_(encoding), parts_(std::move(parts)), lines_(std::move(lines)) {}

  const NumberFormat& format() const { return *encoding_.format; }
  const Expr& lines() const { return lines_; }
  /// Along K: one for each multiply-add, or for each `dot`.
  Expr steps() const;
  /// The line in a lane of a panel. Past the last line it is one that may be read all the same.
  Expr line_in_panel(const Expr& panel, const Expr& lane) const;

  Expr word(const Index& at) const { return read(kWords, at); }
  Expr scale(const Index& at) const { return read(kScales, at); }
  Expr sum(const Index& at) const { return read(kSums, at); }
  /// What one step multiplies: an element, or a word for `dot`.
  Expr step(Index at) const;

  /// The numbers that it stands for, as [batch..., lines, K].
  Tensor decoded() const;

 private:
  enum Part : uint8_t { kWords, kScales, kSums };
  Expr read(Part which, const Index& at) const;

  Encoding encoding_;
  Tensors parts_;
  Expr lines_;
};

}  // namespace flambeau
