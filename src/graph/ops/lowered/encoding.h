// How an operand of a contraction is stored: its number format, its scales, and its order in
// memory.
//
// An operand is a set of *lines* of K elements: the rows of the left matrix, or the columns of the
// right. It is held in several tensors, its *parts*. An entry of a part covers a fixed number of
// elements along K:
//   words        the packed elements. They may also be unpacked, as the left's always are
//   lows         in a format that splits floats, the low pieces. The words are then the high ones
//   top bits     for codes of five or six bits, those above the four that the words have
//   scales       one factor for each block of K. A block is one integer sum
//   sub-scales   an int8 factor for each group in a block, which unpacking applies. Or, as in the
//                K-quants of GGUF, one for each block, with a float scale for each *super-block*
//   sums         the sum of each block's integers, to cancel an unsigned left operand's zero point
//   zeros        an int8 zero point for each block. With super-blocks, it is in units of a second
//                float scale, the *zero scale*
//   totals       on the left, the sum of each block's numbers, to cancel the right's zero points
#pragma once

#include <span>

#include "base/dot_instruction.h"
#include "graph/ops/lowered/bfloat16.h"
#include "graph/ops/lowered/codes.h"
#include "graph/value.h"

namespace flambeau {

/// One row of the table in encoding.cc. Or else such a row with codes, named as "i4_as_i16x2" is.
struct NumberFormat {
  std::string name;
  /// The dtype that elements are multiplied in. With nullopt, they keep their own.
  std::optional<DType> element = std::nullopt;
  /// How many elements `dot` multiplies in one step.
  int64_t interleave = 1;
  DotForm form = DotForm::Plain;
  /// Whether a float32 is split into two bfloat16 pieces, instead of rounded. See bfloat16.h.
  bool splits = false;
  /// If set, elements are stored as codes, and must be unpacked to the format `unpacked`.
  const Codes* codes = nullptr;
  const NumberFormat* unpacked = nullptr;

  bool is_integer() const { return element && !is_float(*element); }
  bool is_packed() const { return interleave > 1 || codes != nullptr; }
  /// What each number is stored as.
  std::vector<Piece> pieces() const {
    return splits ? std::vector{Piece::High, Piece::Low} : std::vector{Piece::Whole};
  }
  /// The format that multiplies as this one does, but stores the codes of that name.
  const NumberFormat& storing(std::string_view others) const;

  /// These are for a packed format.
  DType word() const;
  /// Each interleaved element has a field of this many bits in a word.
  int64_t field_bits() const { return 8 * size_of(word()) / interleave; }
  int64_t bits() const { return codes == nullptr ? field_bits() : codes->bits; }
  /// How many of an element's bits are in each of the parts that are made of words.
  Ints bits_in_words() const;
  /// A *round* is the fewest elements that take up whole words in each of those parts.
  int64_t steps_in_round() const { return field_bits() / bits_in_words().back(); }
  int64_t elements_in_round() const { return interleave * steps_in_round(); }

  /// Packs `x` along `axis`, which is K, into words, and then any top bits. K must be whole rounds,
  /// and the elements must fit.
  Tensors encode(const Tensor& x, int64_t axis) const;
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

enum class Part : uint8_t {
  Words,
  Scales,
  SubScales,
  Sums,
  Zeros,
  ZeroScales,
  Totals,
  Lows,
  TopBits,
};

struct Encoding {
  const NumberFormat* format = &number_format("full");
  Packing packing = Packing::Rows;
  /// How many elements along K share a scale. Zero if there are no scales.
  int64_t block = 0;
  bool has_sums = false;
  bool has_groups = false;  ///< Whether each group in a block has a sub-scale.
  int64_t super_block = 0;  ///< Zero if there are no super-blocks.
  bool has_zeros = false, has_totals = false;

  bool operator==(const Encoding&) const = default;

  /// Throws an Error unless the fields suit each other.
  void check() const;
  /// K must be a multiple of this.
  int64_t unit() const { return std::max({super_block, block, format->elements_in_round()}); }
  /// The elements in a group.
  int64_t group() const { return std::gcd(block, 32); }
  /// In the order of the operands.
  std::vector<Part> parts() const;
  int64_t part_count() const { return std::ssize(parts()); }
  /// The parts that have bits of each element: the words, and any top bits.
  std::vector<Part> planes() const;
  /// How many elements along K one entry of the part covers.
  int64_t span_of(Part part) const;
  /// The types of the parts, for an operand of shape [batch..., lines, K] that is packed in words.
  Types types(const Shape& shape, DType plain, DType scales) const;
  /// The stored shape of a part whose logical shape is [batch..., lines, entries].
  Shape packed(const Shape& shape) const;
};

/// How text IR spells an encoding's flags.
inline constexpr auto kEncodingFlags =
    std::to_array<std::pair<std::string_view, bool Encoding::*>>({
        {"with_sums", &Encoding::has_sums},
        {"with_groups", &Encoding::has_groups},
        {"with_zeros", &Encoding::has_zeros},
        {"with_totals", &Encoding::has_totals},
    });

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

  Expr read(Part which, const Index& at) const;
  Expr word(const Index& at) const { return read(Part::Words, at); }
  /// A block's float32 scale, and what its zero point takes from each of its numbers.
  Expr scale(const Index& at) const;
  Expr offset(const Index& at) const;
  /// The entry of a part for the element at `at`.
  Expr entry(Part which, const Index& at) const;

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
  /// The levels of a step, each in a byte of its field. The other bytes are those of other steps.
  Expr levels_of_step(const Index& at) const;
  /// `element` is the product of these two.
  Expr stored_element(const Index& at) const;
  Expr sub_scale_of(const Index& at) const;

  Encoding encoding_;
  Tensors parts_;
  Expr lines_;
};

}  // namespace flambeau
