#include "expr/dot.h"

#include "base/error.h"

namespace flambeau {
namespace {

bool is_byte(DType type) { return type == DType::U8 || type == DType::I8; }

Expr imitate_mul_high(const Expr& e) {
  return word_of(DType::I32, mapped(sequence(0, 2), [&](int64_t k) {
                   const Expr a = element_of_word(DType::I16, e.arg(0), k);
                   return a * element_of_word(DType::I16, e.arg(1), k) >> 16;
                 }));
}

Expr imitate_lookup(const Expr& e) {
  return word_of(e.type(), mapped(sequence(0, size_of(e.type())), [&](int64_t k) {
                   const Expr entry = e.arg(0) >> 8 * k & 15;
                   const Expr four = select(entry < 8, select(entry < 4, e.arg(1), e.arg(2)),
                                            select(entry < 12, e.arg(3), e.arg(4)));
                   return four >> (entry & 3) * 8;
                 }));
}

}  // namespace

// The node's value holds the form and the two types, in a byte each.
Expr dot(DotTypes types, const Exprs& left, const Expr& right, const Expr& sum) {
  const bool is_pair = types.form == DotForm::Plain && types.left == types.right &&
                       (types.left == DType::I16 || types.left == DType::BF16);
  require(is_pair || (is_byte(types.left) && is_byte(types.right)), "dot cannot multiply ",
          types.left, " by ", types.right);
  const Exprs words = joined(left, {right});
  require(std::ssize(left) == types.rows() && sum.type() == types.sum() &&
              std::ranges::all_of(words, [&](const Expr& x) { return x.type() == types.word(); }),
          "dot takes ", types.rows() + 1, " words of ", types.word(), ", and a sum of ",
          types.sum());
  return Expr(ExprNode{.kind = Kind::Dot,
                       .type = sum.type(),
                       .args = joined(words, {sum}),
                       .value = static_cast<int64_t>(types.form) << 16 |
                                static_cast<int64_t>(types.left) << 8 |
                                static_cast<int64_t>(types.right)});
}

DotTypes types_of_dot(const Expr& e) {
  return {static_cast<DType>(e->value >> 8 & 0xFF), static_cast<DType>(e->value & 0xFF),
          static_cast<DotForm>(e->value >> 16)};
}

Expr lookup(const Expr& word, Ints table) {
  table.resize(16);
  return make(Kind::Lookup, joined({word}, mapped(sequence(0, 4), [&](int64_t i) {
                                     const Ints four = part(table, 4 * i, 4 * i + 4);
                                     return cast(word.type(),
                                                 word_of(DType::I32, {four.begin(), four.end()}));
                                   })));
}

Expr word_at(DType type, const Expr& element) {
  require(element.kind() == Kind::Load && element.args().size() == 2 &&
              (type == DType::I32 || type == DType::I64),
          "a word is an int32 or an int64, and begins at an element of flat memory");
  return Expr(ExprNode{.kind = Kind::Word, .type = type, .args = {element}});
}

Expr word_of(DType type, const Exprs& elements) {
  const int64_t bits = 8 * size_of(type) / std::ssize(elements);
  Expr word = cast(type, 0);
  for (const int64_t k : sequence(0, std::ssize(elements))) {
    const Expr& x = elements[k];
    const Expr integer = x.type() == DType::BF16 ? bitcast(DType::I16, x) : x;
    word = word | (cast(type, integer) & ((int64_t{1} << bits) - 1)) << k * bits;
  }
  return word;
}

Expr element_of_word(DType type, const Expr& word, const Expr& position) {
  const Expr bits = word >> cast(word.type(), position * 8 * size_of(type));
  return type == DType::BF16 ? bitcast(DType::F32, bits << 16) : cast(DType::I32, cast(type, bits));
}

Expr imitate(const Expr& e) {
  if (e.kind() == Kind::MulHigh) return imitate_mul_high(e);
  if (e.kind() == Kind::Lookup) return imitate_lookup(e);
  const DotTypes types = types_of_dot(e);
  const Expr &right = e.arg(types.rows()), &sums = e.args().back();
  // The highest element comes first, as it does in x86's instruction for bfloat16.
  const auto add_row = [&](int64_t row, Expr sum) {
    for (int64_t k = types.elements() - 1; k >= 0; --k) {
      const Expr product =
          element_of_word(types.left, e.arg(row), k) * element_of_word(types.right, right, k);
      sum = combine(Combiner::Sum, sum, product);
    }
    return sum;
  };
  if (types.rows() == 1) return add_row(0, sums);
  return word_of(types.sum(), mapped(sequence(0, types.rows()), [&](int64_t row) {
                   return add_row(row, element_of_word(DType::I32, sums, row));
                 }));
}

Expr dot_by_shorts(const Expr& e) {
  const DotTypes types = types_of_dot(e);
  const auto widened_bytes = [](DType type, const Expr& word, int64_t first) {
    if (type == DType::U8) return word >> 8 * first & 0x00FF00FF;
    return mul_high(word << 8 * (1 - first) & ~0x00FF00FF, 0x01000100);
  };
  Expr sum = e.arg(2);
  for (const int64_t first : {0, 1}) {
    sum = dot({DType::I16, DType::I16}, {widened_bytes(types.left, e.arg(0), first)},
              widened_bytes(types.right, e.arg(1), first), sum);
  }
  return sum;
}

}  // namespace flambeau
