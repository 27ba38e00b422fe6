#include "graph/ops/lowered/codes.h"

#include "base/error.h"
#include "expr/dot.h"

namespace flambeau {
namespace {

constexpr auto kCodes = std::to_array<Codes>({
    {"i4", 4},
    {"i5", 5},
    {"i6", 6},
    {"i8", 8},
    {"u4", 4, Codes::kUnsigned},
    {"u5", 5, Codes::kUnsigned},
    // The levels with the least squared error for a normal distribution (Lloyd-Max). No two add up
    // to more than 128, as DotForm::SmallPairs requires.
    {"normal4",
     4,
     Codes::kTable,
     {-64, -49, -38, -30, -22, -15, -9, -3, 3, 9, 15, 22, 30, 38, 49, 64}},
    // GGUF's IQ4_NL and IQ4_XS.
    {"iq4",
     4,
     Codes::kTable,
     {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}},
    // Twice the values of the four-bit floats (E2M1) of MXFP4.
    {"fp4", 4, Codes::kTable, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}},
    {"fp8", 8, Codes::kFloat8},
});

/// The one of `results` whose place is that of the level nearest to `x`.
Expr by_nearest(const Ints& levels, const Expr& x, const Ints& results) {
  invariant(std::ranges::is_sorted(levels));
  Expr chosen = cast(x.type(), results[0]);
  for (size_t i = 1; i < levels.size(); ++i) {
    chosen = select(x > static_cast<double>(levels[i - 1] + levels[i]) / 2, results[i], chosen);
  }
  return chosen;
}

}  // namespace

std::span<const Codes> all_codes() { return kCodes; }

Ints Codes::levels() const {
  const int64_t count = int64_t{1} << bits;
  return mapped(sequence(0, count), [&](int64_t code) -> int64_t {
    if (meaning == kTable) return table.at(code);
    return meaning == kUnsigned || code < count / 2 ? code : code - count;
  });
}

int64_t Codes::largest_magnitude() const {
  return std::ranges::max(mapped(levels(), [](int64_t level) { return std::abs(level); }));
}

bool Codes::fits(std::optional<DType> element, DotForm form) const {
  if (element == DType::F32) return true;
  return meaning != kFloat8 && (element == DType::I16 || element == DType::I8) &&
         (form != DotForm::SmallPairs || 2 * largest_magnitude() <= 128);
}

Expr Codes::level(const Expr& code) const {
  const Expr as_signed = code << (32 - bits) >> (32 - bits), own = code & ((1 << bits) - 1);
  switch (meaning) {
    case kSigned: return as_signed;
    case kUnsigned: return own;
    case kTable: return element_of_word(DType::I8, lookup(own, levels()), 0);
    case kFloat8: break;
  }
  // The sign fills the top two bits, and the second of them is cleared.
  return widen(bitcast(DType::F16, cast(DType::I16, cast(DType::I8, code)) << 7 & ~0x4000));
}

Expr Codes::levels_in_bytes(const Expr& low, const Expr& top) const {
  if (top_bits() == 0) return bits == 8 || meaning == kUnsigned ? low : lookup(low, levels());
  if (meaning == kUnsigned) return low | top << low_bits();
  return low | lookup(top, mapped(sequence(0, int64_t{1} << top_bits()),
                                  [&](int64_t code) { return levels()[code << low_bits()]; }));
}

Expr Codes::nearest_level(const Expr& x) const {
  const Ints all = levels();
  if (meaning == kTable) return by_nearest(all, x, all);
  return clamp(round(x), std::ranges::min(all), std::ranges::max(all));
}

Expr Codes::nearest_code(const Expr& x) const {
  return cast(DType::I32, meaning == kTable ? by_nearest(levels(), x, sequence(0, 1 << bits))
                                            : nearest_level(x));
}

}  // namespace flambeau
