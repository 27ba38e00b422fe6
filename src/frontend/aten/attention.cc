// Scaled dot-product attention.
#include <cmath>

#include "frontend/aten/families.h"
#include "frontend/aten/support/promotion.h"

namespace flambeau::aten {
namespace {

Tensor additive(const Tensor& mask, DType dtype) {
  if (mask.dtype() != DType::Bool) return cast(dtype, mask);
  return transform(mask,
                   [&](const Expr& allowed) { return select(allowed, cast(dtype, 0), -INFINITY); });
}

Results scaled_dot_product_attention(Builder& b, Args& args) {
  if (args.real("dropout_p", 0) != 0) refuse_training("dropout");
  const Tensors given{args.tensor("query"), args.tensor("key"), args.tensor("value")};
  const int64_t rank = std::max({given[0].rank(), given[1].rank(), given[2].rank()});
  const Tensors in =
      mapped(given, [&](const Tensor& x) { return at_least(std::max<int64_t>(rank, 3), x); });
  const Shape batch = broadcast_shape(
      b, mapped(in, [](const Tensor& x) { return part(x.shape(), 0, x.rank() - 3); }));
  const Expr key_heads = broadcast_shape(b, {{in[1].size(-3)}, {in[2].size(-3)}})[0];
  const Expr heads = args.flag("enable_gqa")
                         ? in[0].size(-3)
                         : broadcast_shape(b, {{in[0].size(-3)}, {key_heads}})[0];
  const auto four_axes = [&](const Tensor& x, const Shape& rest) {
    return reshape(broadcast_to(b, x, joined(batch, rest)), joined({element_count(batch)}, rest));
  };
  const auto by_position = [&](const Tensor& x, const Expr& count) {
    return transpose(four_axes(x, {count, x.size(-2), x.size(-1)}), 1, 2);
  };
  Tensors operands{by_position(in[0], heads), by_position(in[1], key_heads),
                   by_position(in[2], key_heads)};
  if (const std::optional<Tensor> mask = args.optional_tensor("attn_mask")) {
    operands.push_back(four_axes(additive(*mask, widened(in[0].dtype())),
                                 {heads, in[0].size(-2), in[1].size(-2)}));
  }
  const Expr scale =
      cast(DType::F64, args.number("scale", 1 / sqrt(cast(DType::F64, in[0].size(-1)))));
  const Tensor y = transpose(b.emit(Attention{scale, args.flag("is_causal")}, operands), 1, 2);
  const Shape shape = joined(batch, part(y.shape(), 1));
  return cast(in[0].dtype(), reshape(y, part(shape, std::ssize(shape) - rank)));
}

}  // namespace

Converters attention() {
  return {{"scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu",
           scaled_dot_product_attention}};
}

}  // namespace flambeau::aten
