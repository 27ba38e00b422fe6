#include "graph/ops/lowered/encoding.h"

#include <deque>
#include <utility>

#include "expr/dot.h"
#include "graph/ops/matmul.h"
#include "loops/views.h"

namespace flambeau {
namespace {

std::deque<NumberFormat> make_number_formats() {
  using enum DType;
  std::deque<NumberFormat> formats{
      {.name = "full"},
      {.name = "tf32"},                 // Float32 in memory, which a library may round as it reads.
      {.name = "f32", .element = F32},  // Only for codes to be unpacked to.
      {.name = "bf16", .element = BF16},
      {.name = "bf16x2", .element = BF16, .interleave = 2},
      {.name = "bf16x2_split", .element = BF16, .interleave = 2, .splits = true},
      {.name = "i16x2", .element = I16, .interleave = 2},
      {.name = "u8x4", .element = U8, .interleave = 4},
      {.name = "i8x4", .element = I8, .interleave = 4},
      {.name = "i8x4_small_pairs", .element = I8, .interleave = 4, .form = DotForm::SmallPairs},
      {.name = "i8x8", .element = I8, .interleave = 8, .form = DotForm::TwoRows},
  };
  for (const int64_t row : sequence(0, std::ssize(formats))) {
    for (const Codes& codes : all_codes()) {
      NumberFormat format = formats[row];
      if (!codes.fits(format.element, format.form)) continue;
      format.name = cat(codes.name, "_as_", format.name);
      format.codes = &codes;
      format.unpacked = &formats[row];
      formats.push_back(std::move(format));
    }
  }
  return formats;
}

/// `at`, with its position along K counted in runs of `length`.
Index in_runs(const Index& at, int64_t length) {
  return with(at, std::ssize(at) - 1, at.back() / length);
}

/// Each field of a word holds one element of each of the word's steps. The steps go round the
/// field's bytes, so that one mask and one lookup serve several steps. These two give a step's byte
/// in the field, and the first of its `bits` bits in that byte.
Expr byte_of_step(const NumberFormat& format, const Expr& step) {
  return step % (format.field_bits() / 8);
}
Expr bit_of_step(const NumberFormat& format, const Expr& step, int64_t bits) {
  return step / (format.field_bits() / 8) % ceil_div(8, bits) * bits;
}

/// The first of the `bits` bits that element `k` has in its word.
Expr first_bit(const NumberFormat& format, const Expr& k, int64_t bits) {
  const Expr step = k / format.interleave, field = k % format.interleave * format.field_bits();
  if (format.codes == nullptr) return field;
  return field + byte_of_step(format, step) * 8 + bit_of_step(format, step, bits);
}

}  // namespace

const NumberFormat& number_format(std::string_view name) {
  static const std::deque<NumberFormat> formats = make_number_formats();
  const auto found = std::ranges::find(formats, name, &NumberFormat::name);
  require(found != formats.end(), "there is no number format ", name);
  return *found;
}

const NumberFormat& NumberFormat::storing(std::string_view others) const {
  return number_format(cat(others, "_as_", codes == nullptr ? name : unpacked->name));
}

DType NumberFormat::word() const {
  if (codes != nullptr && codes->meaning == Codes::kFloat8) return DType::I8;
  return form == DotForm::TwoRows ? DType::I64 : DType::I32;
}

Ints NumberFormat::bits_in_words() const {
  if (codes == nullptr || codes->top_bits() == 0) return {bits()};
  return {codes->low_bits(), codes->top_bits()};
}

Tensors NumberFormat::encode(const Tensor& x, int64_t axis) const {
  if (!is_packed()) return {cast(element.value_or(x.dtype()), x)};
  int64_t taken = 0;
  return mapped(bits_in_words(), [&](int64_t bits) {
    const int64_t count = 8 * size_of(word()) / bits, lowest = std::exchange(taken, bits);
    return compute(with(x.shape(), axis, x.size(axis) / count), [&](const Index& i) {
      Exprs elements(count);
      for (const int64_t k : sequence(0, count)) {
        const Expr own = x(with(i, axis, i[axis] * count + k));
        elements[constant(first_bit(*this, k, bits)) / bits] = lowest == 0 ? own : own >> lowest;
      }
      return word_of(word(), elements);
    });
  });
}

void Encoding::check() const {
  const bool is_scaled = block > 0, has_codes = format->codes != nullptr;
  require(block >= 0 && super_block >= 0 &&
              (super_block == 0 || (is_scaled && !has_groups && super_block % block == 0)),
          "a super-block is whole blocks, which have no groups");
  require(is_scaled || !(has_sums || has_groups || has_zeros || has_totals),
          "sums, groups, zeros and totals are for blocks");
  require(!has_groups || (has_codes && format->element == DType::I16 &&
                          group() % format->elements_in_round() == 0),
          "groups are for codes that unpack to int16");
}

Shape Encoding::packed(const Shape& shape) const {
  if (packing != Packing::Panels) return oriented(shape, packing == Packing::Columns);
  const int64_t batch = std::ssize(shape) - 2;
  return joined(part(shape, 0, batch),
                {ceil_div(shape[batch], kPanelWidth), shape.back(), kPanelWidth});
}

std::vector<Part> Encoding::parts() const {
  std::vector all{Part::Words};
  if (block != 0) all.push_back(Part::Scales);
  if (has_groups || super_block != 0) all.push_back(Part::SubScales);
  if (has_sums) all.push_back(Part::Sums);
  if (has_zeros) all.push_back(Part::Zeros);
  if (has_zeros && super_block != 0) all.push_back(Part::ZeroScales);
  if (has_totals) all.push_back(Part::Totals);
  if (format->splits) all.push_back(Part::Lows);
  return joined(all, part(planes(), 1));
}

std::vector<Part> Encoding::planes() const {
  return part(std::vector{Part::Words, Part::TopBits}, 0, std::ssize(format->bits_in_words()));
}

int64_t Encoding::span_of(Part part) const {
  switch (part) {
    case Part::Words:
    case Part::Lows: return 8 * size_of(format->word()) / format->bits_in_words()[0];
    case Part::TopBits: return format->elements_in_round();
    case Part::Scales:
    case Part::ZeroScales: return std::max(block, super_block);
    case Part::SubScales: return has_groups ? group() : block;
    default: return block;
  }
}

Types Encoding::types(const Shape& shape, DType plain, DType scales) const {
  using enum DType;
  const DType words = format->is_packed() ? format->word() : plain;
  const auto dtype_of = [&](Part part) {
    switch (part) {
      case Part::Scales:
      case Part::ZeroScales: return scales;
      case Part::SubScales:
      case Part::Zeros: return I8;
      case Part::Sums: return I16;
      case Part::Totals: return F32;
      default: return words;
    }
  };
  return mapped(parts(), [&](Part part) {
    const Shape entries = with(shape, std::ssize(shape) - 1, shape.back() / span_of(part));
    return TensorType{dtype_of(part), packed(entries)};
  });
}

Expr Encoded::depth() const {
  return parts_[0].size(encoding_.packing == Packing::Rows ? -1 : -2) *
         (is_unpacked() ? 1 : encoding_.span_of(Part::Words));
}

Expr Encoded::line_in_panel(const Expr& panel, const Expr& lane) const {
  const Expr line = panel * kPanelWidth + lane;
  return encoding_.packing == Packing::Panels ? line : min(line, lines_ - 1);
}

Expr Encoded::read(Part which, const Index& at) const {
  const Tensor& x = parts_.at(position_of(encoding_.parts(), which));
  if (encoding_.packing != Packing::Panels) {
    return x(oriented(at, encoding_.packing == Packing::Columns));
  }
  const int64_t batch = std::ssize(at) - 2;
  const Expr& line = at[batch];
  return x(joined(part(at, 0, batch), {line / kPanelWidth, at.back(), line % kPanelWidth}));
}

Expr Encoded::entry(Part which, const Index& at) const {
  return read(which, in_runs(at, encoding_.span_of(which)));
}

Expr Encoded::scale(const Index& at) const {
  if (encoding_.super_block == 0) return widen(read(Part::Scales, at));
  return widen(read(Part::Scales, in_runs(at, encoding_.super_block / encoding_.block))) *
         cast(DType::F32, read(Part::SubScales, at));
}

Expr Encoded::offset(const Index& at) const {
  const Expr zero = cast(DType::F32, read(Part::Zeros, at));
  if (encoding_.super_block == 0) return zero * scale(at);
  return zero * widen(read(Part::ZeroScales, in_runs(at, encoding_.super_block / encoding_.block)));
}

Expr Encoded::levels_of_step(const Index& at) const {
  const NumberFormat& f = format();
  const Exprs planes = mapped(encoding_.planes(), [&](Part plane) {
    const int64_t bits = f.bits_in_words().at(position_of(encoding_.planes(), plane));
    const Expr packed = read(plane, in_runs(at, f.field_bits() / bits));
    return packed >> cast(f.word(), bit_of_step(f, at.back(), bits)) &
           word_of(f.word(), Exprs(size_of(f.word()), (1 << bits) - 1));
  });
  return f.codes->levels_in_bytes(planes.front(), planes.back());
}

Expr Encoded::step(const Index& at) const {
  const NumberFormat& f = format();
  if (f.codes == nullptr) return word(at);
  if (!f.is_integer()) return cast(DType::F32, stored_element(at));
  if (f.element == DType::I8) return levels_of_step(at);
  // Each level is moved to the top of its int16. The high half of a product then both extends its
  // sign and applies its sub-scale. Signed codes are their own levels, and need no lookup.
  const bool is_direct = f.codes->meaning == Codes::kSigned && f.codes->top_bits() == 0;
  const int64_t bits = is_direct ? f.bits() : 8, rest = f.field_bits() - bits;
  const Expr levels = is_direct ? word(in_runs(at, f.steps_in_round())) : levels_of_step(at);
  const Expr on_top =
      levels << cast(DType::I32, rest - first_bit(f, at.back() * f.interleave, bits));
  const auto in_both = [](const Expr& half) { return word_of(DType::I32, {half, half}); };
  if (!encoding_.has_groups) return mul_high(on_top, in_both(1 << bits));
  const Expr factor = read(Part::SubScales, in_runs(at, encoding_.group() / f.interleave));
  return mul_high(on_top & in_both(-(int64_t{1} << rest)),
                  in_both(cast(DType::I32, factor) << bits));
}

Expr Encoded::stored_element(const Index& at) const {
  const NumberFormat& f = format();
  if (!f.is_packed()) return word(at);
  Expr value;
  if (is_unpacked()) {
    value = cast(f.is_integer() || f.codes != nullptr ? DType::I32 : DType::F32, word(at));
  } else if (f.codes == nullptr) {
    value = element_of_word(f.element.value_or(DType::I32), entry(Part::Words, at),
                            at.back() % f.interleave);
  } else {
    const auto bits_of = [&](Part plane, int64_t bits) {
      return cast(DType::I32, entry(plane, at) >> cast(f.word(), first_bit(f, at.back(), bits)));
    };
    const int64_t low = f.codes->low_bits(), top = f.codes->top_bits();
    value = bits_of(Part::Words, low);
    if (top != 0) value = (value & ((1 << low) - 1)) | bits_of(Part::TopBits, top) << low;
  }
  if (f.codes != nullptr) value = f.codes->level(value);
  if (encoding_.block != 0 && f.element == DType::U8) return value - kZeroPoint;
  return f.is_integer() ? value : cast(DType::F32, value);
}

Expr Encoded::sub_scale_of(const Index& at) const {
  return cast(DType::I32, encoding_.has_groups ? entry(Part::SubScales, at) : 1);
}

Expr Encoded::element(const Index& at) const {
  return encoding_.has_groups ? stored_element(at) * sub_scale_of(at) : stored_element(at);
}

// The sub-scale and the scale are multiplied first, so that their product can be hoisted out of the
// loop over a group.
Expr Encoded::number(const Index& at) const {
  if (encoding_.block == 0) return element(at);
  const Index block = in_runs(at, encoding_.block);
  const Expr scaled =
      cast(DType::F32, stored_element(at)) * (cast(DType::F32, sub_scale_of(at)) * scale(block));
  return encoding_.has_zeros ? scaled - offset(block) : scaled;
}

Encoded Encoded::piece(Piece which) const {
  if (which == Piece::Whole) return *this;
  const Tensor& words = parts_.at(position_of(format().pieces(), which));
  return {{&number_format("bf16x2"), encoding_.packing}, {words}, lines_};
}

Tensor Encoded::decoded() const {
  const Tensor& words = parts_[0];
  const int64_t batch = words.rank() - (encoding_.packing == Packing::Panels ? 3 : 2);
  return compute(joined(part(words.shape(), 0, batch), {lines_, depth()}),
                 [&](const Index& i) { return number(i); });
}

}  // namespace flambeau
