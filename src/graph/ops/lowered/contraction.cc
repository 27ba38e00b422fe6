#include "graph/ops/lowered/contraction.h"

#include <numeric>

#include "graph/ops/matmul.h"
#include "loops/views.h"

namespace flambeau {
namespace {

DType result_type(const Encoding& right, DType left_words) {
  if (right.format->is_integer() && right.block == 0) return DType::I32;
  return right.format->element ? DType::F32 : widened(left_words);
}

void require_matching(const Encoding& left, const Encoding& right) {
  const NumberFormat &a = *left.format, &b = *right.format;
  left.check();
  right.check();
  const bool formats_match = b.is_integer() ? a.is_integer() && a.interleave == b.interleave &&
                                                  a.codes == nullptr && b.element != DType::U8
                                            : &a == (b.codes == nullptr ? &b : Encoding().format);
  require(formats_match, "cannot multiply ", a.name, " by ", b.name);
  require(left.packing == Packing::Rows, "the left operand must be in rows");
  require(left.block == right.block &&
              right.block % std::max(kPanelWidth, b.elements_in_round()) == 0 &&
              (right.block == 0 || b.is_integer() || b.codes != nullptr),
          "blocks are for integers, and must be the same multiple of 16 on both sides");
  require(!left.has_sums && right.has_sums == (left.block != 0 && a.element == DType::U8),
          "sums are for what multiplies blocks of unsigned bytes");
  require(left.has_totals == right.has_zeros && !left.has_zeros && !right.has_totals &&
              left.super_block == 0,
          "the right operand may have super-blocks and zeros, and zeros need totals on the left");
}

}  // namespace

TensorType Contraction::infer(Operands& in) const {
  require_matching(left, right);
  require(columns.type() == DType::Index && !refuted(columns >= 0), columns, " is not a size");
  const int64_t count = left.part_count() + right.part_count() + (grouped ? 1 : 0);
  in.require_count(count, count);
  require_matrices(in[0]);
  const TensorType& ends = in[count - 1];
  require(!grouped || (in[0].rank() == 2 && ends.rank() == 1 && ends.dtype == DType::I64),
          "expected one matrix on the left, and int64 ends of its groups");
  const NumberFormat &a = *left.format, &b = *right.format;
  const Shape& shape = in[0].shape;
  const int64_t last = in[0].rank() - 1;
  const Expr& depth = shape[last];
  in.assume(eq(depth % right.unit(), 0), "expected whole blocks and words, got ", in[0]);
  const DType plain = a.element.value_or(in[0].dtype);
  require(b.codes == nullptr || b.is_integer() || widened(plain) == DType::F32,
          "expected floats on the left, got ", in[0]);
  const auto types = [&](const Encoding& side, const Shape& lines, int64_t first) {
    const bool is_narrow = side.block != 0 && is_half(in[first + 1].dtype);
    return side.types(with(lines, std::ssize(lines) - 1, depth),
                      factor_beside(plain, in[first].dtype),
                      is_narrow ? in[first + 1].dtype : DType::F32);
  };
  Types expected =
      joined(types(left, shape, 0),
             types(right, joined(grouped ? ends.shape : Shape(), with(shape, last - 1, columns)),
                   left.part_count()));
  // The left's elements are unpacked.
  if (a.is_packed()) std::fill_n(expected.begin(), a.pieces().size(), TensorType{plain, shape});
  for (const int64_t i : sequence(0, std::ssize(expected))) {
    in.assume_type(i, i < left.part_count() ? "left operand" : "right operand", expected[i]);
  }
  return {result_type(right, in[0].dtype), with(shape, last, columns)};
}

Tensor Contraction::define(const Tensors& in) const {
  const Factors x(*this, in);
  const int64_t last = std::ssize(x.batch) + 1;
  const Tensor products = compute(joined(x.batch, {x.left.lines(), columns}), [&](const Index& i) {
    const auto in_left = [&](const Expr& k) { return with(i, last, k); };
    const auto in_right = [&](const Expr& k) { return joined(without(i, last - 1), {k}); };
    const auto sum = [&](const Expr& first, const Expr& count) {
      return reduce_over(Combiner::Sum, {count}, [&](const Index& k) {
        const Exprs terms = mapped(x.products(), [&](const Factors& each) {
          return widen(each.left.element(in_left(first + k[0]))) *
                 widen(each.right.element(in_right(first + k[0])));
        });
        return std::accumulate(terms.begin() + 1, terms.end(), terms[0]);
      });
    };
    if (x.block() == 0) return sum(0, x.left.depth());
    return reduce_over(Combiner::Sum, {x.left.depth() / x.block()}, [&](const Index& block) {
      return x.scaled(sum(block[0] * x.block(), x.block()), x.of_left_block(in_left(block[0])),
                      in_right(block[0]));
    });
  });
  return x.ends ? GroupedMatmul::pick_groups(products, *x.ends) : products;
}

// Panels exist to be read sequentially from memory, so inlining the packing would gain nothing.
Access Contraction::access(int64_t operand) const {
  const bool is_words = operand >= left.part_count() &&
                        operand < left.part_count() + std::ssize(right.format->pieces());
  return is_words && right.packing == Packing::Panels ? Access::Stored : Access::Hot;
}

Cost Contraction::cost(const Tensors& in) const {
  const Factors x(*this, in);
  const Expr matrices = element_count(x.batch);
  Cost cost = cost_of(2 * (grouped ? 1 : matrices) * x.left.lines() * x.left.depth() * columns, in);
  for (int64_t i = left.part_count(); grouped && i + 1 < std::ssize(in); ++i) {
    cost.reads[i] = element_count(part(in[i].shape(), 1)) * min(matrices, x.left.lines());
  }
  cost.multiplies = x.dot().value_or(DotTypes{DType::F32, DType::F32}).right;
  return cost;
}

Factors::Factors(const Contraction& op, const Tensors& in)
    : ends(op.grouped ? std::optional(in.back()) : std::nullopt),
      batch(ends ? ends->shape() : part(in[0].shape(), 0, in[0].rank() - 2)),
      left(op.left,
           mapped(part(in, 0, op.left.part_count()),
                  [&](const Tensor& x) { return ends ? expand(x, joined(batch, x.shape())) : x; }),
           in[0].size(-2)),
      right(op.right, part(in, op.left.part_count(), std::ssize(in) - (ends ? 1 : 0)), op.columns),
      result(result_type(op.right, in[0].dtype())) {}

std::vector<Factors> Factors::products() const {
  return mapped(pieces(), [&](const PieceProduct& each) {
    Factors product = *this;
    product.left = left.piece(each.left);
    product.right = right.piece(each.right);
    return product;
  });
}

Expr Factors::start_of_sum(const Index& at) const {
  return right.encoding().has_sums ? cast(DType::I32, right.read(Part::Sums, at)) * -kZeroPoint : 0;
}

Exprs Factors::of_left_block(const Index& at) const {
  if (!left.encoding().has_totals) return {left.scale(at)};
  return {left.scale(at), left.read(Part::Totals, at)};
}

Expr Factors::scaled(const Expr& sum, const Exprs& of_left, const Index& at) const {
  const Expr product = cast(DType::F32, sum) * (of_left[0] * right.scale(at));
  return right.encoding().has_zeros ? fma(-of_left[1], right.offset(at), product) : product;
}

std::optional<DotTypes> Factors::dot() const {
  const std::optional<DType> ours = left.format().element, theirs = right.format().element;
  if (!ours || !theirs || right.format().interleave == 1) return std::nullopt;
  return DotTypes{*ours, *theirs, right.format().form};
}

}  // namespace flambeau
