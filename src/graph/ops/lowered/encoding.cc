#include "graph/ops/lowered/encoding.h"

#include "expr/dot.h"
#include "graph/ops/matmul.h"
#include "loops/views.h"

namespace flambeau {
namespace {

// Weights have bfloat16 scales, which are small and have the range of float32.
constexpr auto kNumberFormats = std::to_array<NumberFormat>({
    {.name = "full"},
    {.name = "tf32"},  // Float32 in memory, which a library may round as it reads.
    {.name = "bf16", .element = DType::BF16},
    {.name = "bf16x2", .element = DType::BF16, .interleave = 2},
    {.name = "int16", .element = DType::I16, .interleave = 2, .block = 32, .has_sums = true},
    {.name = "int8",
     .element = DType::I16,
     .interleave = 2,
     .block = 32,
     .scale = DType::BF16,
     .stored_bits = 8,
     .activations = "int16"},
    {.name = "int4",
     .element = DType::I16,
     .interleave = 2,
     .block = 32,
     .scale = DType::BF16,
     .stored_bits = 4,
     .activations = "int16"},
});

}  // namespace

std::span<const NumberFormat> number_formats() { return kNumberFormats; }

const NumberFormat& number_format(std::string_view name) {
  const auto* found = std::ranges::find(kNumberFormats, name, &NumberFormat::name);
  require(found != kNumberFormats.end(), "there is no number format ", name);
  return *found;
}

Tensor NumberFormat::encode(const Tensor& x, int64_t axis) const {
  invariant(!is_quantised());
  const Tensor rounded = cast(element.value_or(x.dtype()), x);
  if (interleave == 1) return rounded;
  const Expr steps = ceil_div(x.size(axis), 2);
  const auto bits = [](const Expr& half) { return cast(DType::I32, bitcast(DType::I16, half)); };
  return compute(with(x.shape(), axis, steps), [&](const Index& i) {
    const Expr second = read_or(x, with(i, axis, i[axis] + steps), 0);
    return (bits(rounded(i)) & 0xFFFF) | bits(cast(rounded.dtype(), second)) << 16;
  });
}

Types Encoding::part_types(const Shape& shape, DType plain) const {
  const int64_t last = std::ssize(shape) - 1;
  const auto packed = [&](const Expr& depth) {
    if (packing != Packing::Panels) {
      return oriented(with(shape, last, depth), packing == Packing::Columns);
    }
    return joined(part(shape, 0, last - 1),
                  {ceil_div(shape[last - 1], kPanelWidth), depth, kPanelWidth});
  };
  const DType words = format->interleave == 1 ? format->element.value_or(plain) : DType::I32;
  Types types{{words, packed(shape[last])}};
  if (!format->is_quantised()) return types;
  const Shape blocks = packed(shape[last] / format->words_in_block());
  types.push_back({format->scale, blocks});
  if (format->has_sums) types.push_back({DType::I32, blocks});
  return types;
}

Expr Encoded::steps() const {
  return parts_[kWords].size(encoding_.packing == Packing::Rows ? -1 : -2) *
         format().steps_in_word();
}

Expr Encoded::line_in_panel(const Expr& panel, const Expr& lane) const {
  const Expr line = panel * kPanelWidth + lane;
  return encoding_.packing == Packing::Panels ? line : min(line, lines_ - 1);
}

Expr Encoded::read(Part which, const Index& at) const {
  const Tensor& x = parts_.at(which);
  if (encoding_.packing != Packing::Panels) {
    return x(oriented(at, encoding_.packing == Packing::Columns));
  }
  const int64_t batch = std::ssize(at) - 2;
  const Expr& line = at[batch];
  return x(joined(part(at, 0, batch), {line / kPanelWidth, at.back(), line % kPanelWidth}));
}

Expr Encoded::step(Index at) const {
  const NumberFormat& f = format();
  if (f.stored_bits == 0) return word(at);
  const Expr shift = at.back() % f.steps_in_word() * f.stored_bits;
  at.back() = at.back() / f.steps_in_word();
  int64_t mask = 0;
  for (int64_t field = 0; field < f.interleave; ++field) {
    mask |= (2 * f.zero_point() - 1) << field * f.field_bits();
  }
  return word(at) >> cast(DType::I32, shift) & mask;
}

Tensor Encoded::decoded() const {
  const NumberFormat& f = format();
  const Tensor& words = parts_[kWords];
  const int64_t batch = words.rank() - (encoding_.packing == Packing::Panels ? 3 : 2);
  const Shape shape = joined(part(words.shape(), 0, batch), {lines_, steps() * f.interleave});
  const Expr run = f.is_quantised() ? f.steps_in_block() : steps();
  return compute(shape, [&](const Index& i) {
    if (!f.element || f.interleave == 1) return word(i);
    const auto along = [&](const Expr& position) { return with(i, batch + 1, position); };
    const Expr& k = i.back();
    const Expr block = k / (run * f.interleave);
    const Expr element =
        element_of_word(*f.element, step(along(block * run + k % run)), k / run % f.interleave);
    if (!f.is_quantised()) return element;
    return cast(DType::F32, element - f.zero_point()) * widen(scale(along(block)));
  });
}

}  // namespace flambeau
