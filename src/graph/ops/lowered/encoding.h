// How an operand of a contraction is stored: its number format, its scales, and its order in
// memory.
//
// An operand is a set of *lines* of K elements: the rows of the left matrix, or the columns of the
// right. It is held in up to three tensors, its *parts*. An entry of a part covers a fixed number
// of elements along K:
//   words        the packed elements. They may also be unpacked, as the left's always are
//   lows         in a format that splits floats, the low pieces. The words are then the high ones
// or, for integers,
//   scales       one factor for each block of K
// with one of
//   sub-scales   an int8 factor for each group in a block. It gives each group its own scale,
//                while a whole block is still one integer sum
//   sums         the sum of each block's integers, to cancel an unsigned left operand's zero point
#pragma once

#include <span>

#include "base/dot_instruction.h"
#include "graph/ops/lowered/bfloat16.h"
#include "graph/value.h"

namespace flambeau {

/// One row of the table in encoding.cc. docs/adding-an-operator.md shows how to add one.
struct NumberFormat {
  std::string_view name;
  /// The dtype that elements are multiplied in. With nullopt, they keep their own.
  std::optional<DType> element = std::nullopt;
  /// How many elements `dot` multiplies in one step.
  int64_t interleave = 1;
  DotForm form = DotForm::Plain;
  /// If not zero, elements are stored as signed integers of this many bits, and must be unpacked.
  int64_t stored_bits = 0;
  /// Whether a float32 is split into two bfloat16 pieces, instead of rounded. See bfloat16.h.
  bool splits = false;

  bool is_integer() const { return element && !is_float(*element); }
  bool is_packed() const { return interleave > 1 || stored_bits != 0; }
  /// What each number is stored as.
  std::vector<Piece> pieces() const {
    return splits ? std::vector{Piece::High, Piece::Low} : std::vector{Piece::Whole};
  }
  /// These are for a packed format.
  DType word() const { return form == DotForm::TwoRows ? DType::I64 : DType::I32; }
  /// Each interleaved element has a field of this many bits in a word.
  int64_t field_bits() const { return 8 * size_of(word()) / interleave; }
  int64_t bits() const { return stored_bits == 0 ? field_bits() : stored_bits; }
  int64_t steps_in_word() const { return field_bits() / bits(); }
  int64_t elements_in_word() const { return interleave * steps_in_word(); }

  /// Packs `x` into words along `axis`, which is K. K must be whole words, and the elements must
  /// fit.
  Tensor encode(const Tensor& x, int64_t axis) const;
};

/// Throws an Error if there is none of that name.
const NumberFormat& number_format(std::string_view name);

/// The number of lines in one panel. It does not depend on the processor, so that one copy of the
/// weights serves every target.
inline constexpr int64_t kPanelWidth = 16;

/// The zero point of blocks of unsigned bytes.
inline constexpr int64_t kZeroPoint = 128;

/// The axes of each part, after those of the batch.
enum class Packing : uint8_t {
  Rows,     ///< [lines, K]
  Columns,  ///< [K, lines]
  Panels,   ///< [panels, K, kPanelWidth], filled out with zeros
};
inline constexpr std::array<std::string_view, 3> kPackingNames{"rows", "columns", "panels"};

enum class Part : uint8_t { Words, Scales, SubScales, Sums, Lows };

struct Encoding {
  const NumberFormat* format = &number_format("full");
  Packing packing = Packing::Rows;
  /// How many elements along K share a scale. Zero if there are no scales.
  int64_t block = 0;
  bool has_sums = false;

  bool operator==(const Encoding&) const = default;

  bool has_sub_scales() const {
    return block != 0 && format->stored_bits != 0 && format->is_integer();
  }
  /// How many elements share a sub-scale.
  int64_t group() const { return std::gcd(block, 32); }
  /// In the order of the operands.
  std::vector<Part> parts() const;
  int64_t part_count() const { return std::ssize(parts()); }
  /// How many elements along K one entry of the part covers.
  int64_t span_of(Part part) const;
  /// The types of the parts, for an operand of shape [batch..., lines, K] that is packed in words.
  Types types(const Shape& shape, DType plain, DType scales) const;
  /// The stored shape of a part whose logical shape is [batch..., lines, entries].
  Shape packed(const Shape& shape) const;
};

/// Reads an encoded operand, whatever its packing. Each index is
/// [batch..., line, position along K], where the position is in units of what the method returns:
/// words, scales, elements and so on.
class Encoded {
 public:
  Encoded(Encoding encoding, Tensors parts, Expr lines)
      : encoding_(encoding), parts_(std::move(parts)), lines_(std::move(lines)) {}

  const Encoding& encoding() const { return encoding_; }
  const NumberFormat& format() const { return *encoding_.format; }
  const Expr& lines() const { return lines_; }
  /// Whether the first part holds individual elements, rather than packed words.
  bool is_unpacked() const { return format().is_packed() && size_of(parts_[0].dtype()) < 4; }
  /// K, in elements.
  Expr depth() const;
  /// K, in steps: one for each multiply-add or `dot`.
  Expr steps() const { return depth() / format().interleave; }
  /// The line in one lane of a panel. Past the last line, it returns a line that is safe to read.
  Expr line_in_panel(const Expr& panel, const Expr& lane) const;

  Expr word(const Index& at) const { return read(Part::Words, at); }
  Expr scale(const Index& at) const { return read(Part::Scales, at); }
  Expr sub_scale(const Index& at) const { return read(Part::SubScales, at); }
  Expr sum(const Index& at) const { return read(Part::Sums, at); }
  /// Every part's entry for the element at `at`.
  Exprs entries(const Index& at) const;

  /// What one step multiplies: an element, or a word for `dot`. Not for an unpacked operand.
  Expr step(const Index& at) const;
  /// One element, before its block's scale.
  Expr element(const Index& at) const;
  /// One element, dequantised.
  Expr number(const Index& at) const;
  /// The operand that one of the format's pieces is by itself.
  Encoded piece(Piece which) const;
  /// The whole operand, dequantised, as [batch..., lines, K].
  Tensor decoded() const;

 private:
  Expr read(Part which, const Index& at) const;
  /// `element` is the product of these two.
  Expr stored_element(const Index& at) const;
  Expr sub_scale_of(const Index& at) const;

  Encoding encoding_;
  Tensors parts_;
  Expr lines_;
};

}  // namespace flambeau
