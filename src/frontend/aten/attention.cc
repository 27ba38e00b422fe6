// Scaled dot-product attention.
#include <cmath>

#include "frontend/aten/families.h"
#include "frontend/aten/products.h"
#include "frontend/aten/support/noise.h"
#include "frontend/aten/support/promotion.h"

namespace flambeau::aten {
namespace {

Tensor additive(const Tensor& mask, DType dtype) {
  if (mask.dtype() != DType::Bool) return cast(dtype, mask);
  return transform(mask,
                   [&](const Expr& allowed) { return select(allowed, cast(dtype, 0), -INFINITY); });
}

/// Attention with its weights stored: its result, and those as [batch, head, query, key].
Tensors spelled_out(Builder& b, const Attention& op, const Tensors& in, double dropout) {
  const Tensor queries = transpose(in[Attention::kQuery], 1, 2);
  const auto for_each_head = [&](const Tensor& x) {
    return compute({x.size(0), queries.size(1), x.size(1), x.size(3)}, [&](const Index& i) {
      return x({i[0], i[2], Attention::key_head(in, i[1]), i[3]});
    });
  };
  const Tensor products = matmul(b, queries, transposed(for_each_head(in[Attention::kKey])));
  const Tensor scores = b.emit(
      compute(products.shape(), [&](const Index& i) { return op.score(in, i, products(i)); }));
  Tensor weights =
      convert_as("_safe_softmax", b, {{"self", {scores}}, {"dim", {Expr(3)}}}).tensor();
  if (dropout != 0) weights = drop_out(b, weights, dropout, weights.shape())[0];
  return {transpose(matmul(b, weights, widen(for_each_head(in[Attention::kValue]))), 1, 2),
          weights};
}

/// The fused kernels take fewer heads of keys than of queries without being told.
Convert dot_product_attention(bool groups_heads) {
  return [=](Builder& b, Args& args) {
    const Tensors given{args.tensor("query"), args.tensor("key"), args.tensor("value")};
    const int64_t rank = std::max({given[0].rank(), given[1].rank(), given[2].rank()});
    const Tensors in =
        mapped(given, [&](const Tensor& x) { return at_least(std::max<int64_t>(rank, 3), x); });
    const Shape batch = broadcast_shape(
        b, mapped(in, [](const Tensor& x) { return part(x.shape(), 0, x.rank() - 3); }));
    const Expr key_heads = broadcast_shape(b, {{in[1].size(-3)}, {in[2].size(-3)}})[0];
    const Expr heads = args.flag("enable_gqa", groups_heads)
                           ? in[0].size(-3)
                           : broadcast_shape(b, {{in[0].size(-3)}, {key_heads}})[0];
    const auto four_axes = [&](const Tensor& x, const Shape& rest) {
      return reshape(broadcast_to(b, x, joined(batch, rest)), joined({element_count(batch)}, rest));
    };
    const auto by_position = [&](const Tensor& x, const Expr& count) {
      return transpose(four_axes(x, {count, x.size(-2), x.size(-1)}), 1, 2);
    };
    const auto as_given = [&](const Tensor& y) {
      const Shape shape = joined(batch, part(y.shape(), 1));
      return cast(in[0].dtype(), reshape(y, part(shape, std::ssize(shape) - rank)));
    };
    Tensors operands{by_position(in[0], heads), by_position(in[1], key_heads),
                     by_position(in[2], key_heads)};
    if (const std::optional<Tensor> mask = args.optional_tensor("attn_mask")) {
      operands.push_back(four_axes(additive(*mask, widened(in[0].dtype())),
                                   {heads, in[0].size(-2), in[1].size(-2)}));
    }
    const Attention op{
        cast(DType::F64, args.number("scale", 1 / sqrt(cast(DType::F64, in[0].size(-1))))),
        args.flag("is_causal")};
    const double dropout = args.real("dropout_p", 0);
    const Tensor y =
        dropout == 0 ? Tensor(b.emit(op, operands)) : spelled_out(b, op, operands, dropout)[0];
    return as_given(transpose(y, 1, 2));
  };
}

}  // namespace

Converters attention() {
  return {{"scaled_dot_product_attention", dot_product_attention(false)},
          {"_scaled_dot_product_flash_attention_for_cpu", dot_product_attention(true)}};
}

}  // namespace flambeau::aten
