#include "graph/ops/lowered/encoding.h"

#include "expr/dot.h"
#include "graph/ops/matmul.h"
#include "loops/views.h"

namespace flambeau {
namespace {

constexpr auto kNumberFormats = std::to_array<NumberFormat>({
    {.name = "full"},
    {.name = "tf32"},  // Float32 in memory, which a library may round as it reads.
    {.name = "bf16", .element = DType::BF16},
    {.name = "bf16x2", .element = DType::BF16, .interleave = 2},
    {.name = "bf16x2_split", .element = DType::BF16, .interleave = 2, .splits = true},
    {.name = "i16x2", .element = DType::I16, .interleave = 2},
    {.name = "u8x4", .element = DType::U8, .interleave = 4},
    {.name = "i8x4", .element = DType::I8, .interleave = 4},
    {.name = "i8x4_small_pairs",
     .element = DType::I8,
     .interleave = 4,
     .form = DotForm::SmallPairs},
    {.name = "i8x8", .element = DType::I8, .interleave = 8, .form = DotForm::TwoRows},
    {.name = "i8_as_i16x2", .element = DType::I16, .interleave = 2, .stored_bits = 8},
    {.name = "i4_as_i16x2", .element = DType::I16, .interleave = 2, .stored_bits = 4},
    {.name = "i8_as_f32", .element = DType::F32, .stored_bits = 8},
    {.name = "i4_as_f32", .element = DType::F32, .stored_bits = 4},
});

/// `at`, with its position along K counted in runs of `length`.
Index in_runs(const Index& at, int64_t length) {
  return with(at, std::ssize(at) - 1, at.back() / length);
}

/// The signed integer in `bits` bits of a word, from `first` on.
Expr signed_bits(const Expr& word, const Expr& first, int64_t bits) {
  const int64_t rest = 8 * size_of(word.type()) - bits;
  return cast(DType::I32, word << cast(word.type(), rest - first) >> rest);
}

}  // namespace

const NumberFormat& number_format(std::string_view name) {
  const auto* found = std::ranges::find(kNumberFormats, name, &NumberFormat::name);
  require(found != kNumberFormats.end(), "there is no number format ", name);
  return *found;
}

// Each field of a word holds one element of each of the word's steps, the first at its low end.
Tensor NumberFormat::encode(const Tensor& x, int64_t axis) const {
  if (!is_packed()) return cast(element.value_or(x.dtype()), x);
  const int64_t count = elements_in_word();
  return compute(with(x.shape(), axis, x.size(axis) / count), [&](const Index& i) {
    return word_of(word(), mapped(sequence(0, count), [&](int64_t place) {
                     const int64_t field = place / steps_in_word(), step = place % steps_in_word();
                     return x(with(i, axis, i[axis] * count + step * interleave + field));
                   }));
  });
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
  if (has_sub_scales()) all.push_back(Part::SubScales);
  if (has_sums) all.push_back(Part::Sums);
  if (format->splits) all.push_back(Part::Lows);
  return all;
}

int64_t Encoding::span_of(Part part) const {
  if (part == Part::Words || part == Part::Lows) return format->elements_in_word();
  return part == Part::SubScales ? group() : block;
}

Types Encoding::types(const Shape& shape, DType plain, DType scales) const {
  const DType words = format->is_packed() ? format->word() : plain;
  const std::array dtypes{words, scales, DType::I8, DType::I16, words};
  return mapped(parts(), [&](Part part) {
    const Shape entries = with(shape, std::ssize(shape) - 1, shape.back() / span_of(part));
    return TensorType{dtypes.at(static_cast<size_t>(part)), packed(entries)};
  });
}

Expr Encoded::depth() const {
  return parts_[0].size(encoding_.packing == Packing::Rows ? -1 : -2) *
         (is_unpacked() ? 1 : format().elements_in_word());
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

Exprs Encoded::entries(const Index& at) const {
  return mapped(encoding_.parts(),
                [&](Part part) { return read(part, in_runs(at, encoding_.span_of(part))); });
}

Expr Encoded::step(const Index& at) const {
  const NumberFormat& f = format();
  if (f.stored_bits == 0) return word(at);
  const Expr packed = word(in_runs(at, f.steps_in_word()));
  const Expr first = at.back() % f.steps_in_word() * f.stored_bits;
  if (!f.is_integer()) return cast(DType::F32, signed_bits(packed, first, f.stored_bits));
  // Each integer is moved to the top of its int16. The high half of a product then both extends its
  // sign and applies its sub-scale.
  const int64_t rest = f.field_bits() - f.stored_bits;
  const auto in_both = [](const Expr& half) { return word_of(DType::I32, {half, half}); };
  const Expr factor =
      encoding_.has_sub_scales() ? sub_scale(in_runs(at, encoding_.group() / f.interleave)) : 1;
  return mul_high(packed << cast(DType::I32, rest - first) & in_both(-(int64_t{1} << rest)),
                  in_both(cast(DType::I32, factor) << f.stored_bits));
}

Expr Encoded::stored_element(const Index& at) const {
  const NumberFormat& f = format();
  if (!f.is_packed()) return word(at);
  const Expr packed = word(is_unpacked() ? at : in_runs(at, f.elements_in_word()));
  const Expr field = at.back() % f.interleave, step = at.back() / f.interleave % f.steps_in_word();
  Expr value = cast(f.is_integer() ? DType::I32 : DType::F32, packed);
  if (!is_unpacked()) {
    value = f.stored_bits == 0
                ? element_of_word(f.element.value_or(DType::I32), packed, field)
                : signed_bits(packed, field * f.field_bits() + step * f.stored_bits, f.stored_bits);
  }
  if (encoding_.block != 0 && f.element == DType::U8) return value - kZeroPoint;
  return f.is_integer() ? value : cast(DType::F32, value);
}

Expr Encoded::sub_scale_of(const Index& at) const {
  return cast(DType::I32,
              encoding_.has_sub_scales() ? sub_scale(in_runs(at, encoding_.group())) : 1);
}

Expr Encoded::element(const Index& at) const {
  return encoding_.has_sub_scales() ? stored_element(at) * sub_scale_of(at) : stored_element(at);
}

// The sub-scale and the scale are multiplied first, so that their product can be hoisted out of the
// loop over a group.
Expr Encoded::number(const Index& at) const {
  if (encoding_.block == 0) return element(at);
  return cast(DType::F32, stored_element(at)) *
         (cast(DType::F32, sub_scale_of(at)) * widen(scale(in_runs(at, encoding_.block))));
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
