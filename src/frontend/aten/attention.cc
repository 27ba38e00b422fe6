// Scaled dot-product attention, and the fused layers that PyTorch builds on it.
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

/// Unfused attention, which stores its weights. Returns the result, and the weights as
/// [batch, head, query, key].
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
  Tensor weights = convert_as(op.has_formula() ? "softmax" : "_safe_softmax", b,
                              {{"self", {scores}}, {"dim", {Expr(3)}}})
                       .tensor();
  if (dropout != 0) weights = drop_out(b, weights, dropout, weights.shape())[0];
  return {transpose(matmul(b, weights, widen(for_each_head(in[Attention::kValue]))), 1, 2),
          weights};
}

/// `groups_heads` is the default of `enable_gqa`: PyTorch's fused kernels allow GQA without it.
Convert dot_product_attention(bool groups_heads) {
  return [=](Builder& b, Args& args) {
    args.ignore("compute_log_sumexp", "return_debug_mask");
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
    if (const std::optional<Tensor> mask =
            args.optional_tensor(args.either({"attn_bias", "attn_mask"}))) {
      operands.push_back(four_axes(additive(*mask, widened(in[0].dtype())),
                                   {heads, in[0].size(-2), in[1].size(-2)}));
    }
    const Attention op{
        cast(DType::F64, args.number("scale", 1 / sqrt(cast(DType::F64, max(in[0].size(-1), 1))))),
        args.flag("is_causal")};
    const double dropout = args.real("dropout_p", 0);
    const Tensor y =
        dropout == 0 ? Tensor(b.emit(op, operands)) : spelled_out(b, op, operands, dropout)[0];
    return as_given(transpose(y, 1, 2));
  };
}

// Flash attention aligns its causal mask to the last key, and the other operators to the first. The
// two agree only if there are as many queries as keys.
Results flash_attention(Builder& b, Args& args) {
  b.assume(
      !args.flag("is_causal") || eq(args.tensor("query").size(-2), args.tensor("key").size(-2)),
      "expected as many queries as keys for causal flash attention");
  return dot_product_attention(true)(b, args);
}

Tensor dense(Builder& b, Args& args, const Tensor& x, const char* weight, const char* bias) {
  return cast(x.dtype(), linear(b, x, args.tensor(weight), args.tensor(bias)));
}

/// Returns the result, and the weights of each head. The mask is true for a key that is hidden.
Tensors multi_head(Builder& b, Args& args, const Tensors& given, const Expr& heads) {
  constexpr int64_t kOfPadding = 1;
  const Expr width = args.number("embed_dim");
  Tensors in = mapped(sequence(0, 3), [&](int64_t k) {
    const auto own = [&](const char* name) {
      const Tensor all = args.tensor(name);
      const Shape shape = with(Shape(all.rank(), width), 0, 3 * width);
      return slice(with_shape(b, all, shape), 0, k * width, width);
    };
    const Tensor y =
        cast(given[k].dtype(), linear(b, given[k], own("qkv_weight"), own("qkv_bias")));
    return view_as(b, y, {y.size(0), y.size(1), heads, width / heads});
  });
  Attention op{1 / sqrt(cast(DType::F64, width / heads))};
  const int64_t kind = args.integer("mask_type", 0);
  if (std::optional<Tensor> mask = args.optional_tensor("mask")) {
    if (kind == kOfPadding && mask->rank() == 2) mask = unsqueeze(unsqueeze(*mask, 1), 1);
    in.push_back(broadcast_to(b, cast(DType::Bool, *mask),
                              {in[0].size(0), heads, in[0].size(1), in[1].size(1)}));
    op.formula = select(Attention::placeholder(Attention::kMask, DType::Bool), -INFINITY,
                        Attention::placeholder(0, widened(in[0].dtype())));
  }
  const Tensor y = reshape(cast(in[0].dtype(), b.emit(op, in)), given[0].shape());
  return {dense(b, args, y, "proj_weight", "proj_bias"), spelled_out(b, op, in, 0)[1]};
}

Results multi_head_attention(Builder& b, Args& args) {
  const Tensors given{args.tensor("query"), args.tensor("key"), args.tensor("value")};
  const Tensors results = multi_head(b, args, given, args.number("num_head"));
  const Tensor weights =
      args.flag("average_attn_weights", true) ? squeeze(mean(results[1], {1}), {1}) : results[1];
  if (!args.flag("need_weights", true)) return results[0];
  return Tensors{results[0], cast(given[0].dtype(), weights)};
}

Results encoder_layer(Builder& b, Args& args) {
  const bool norm_first = args.flag("norm_first");
  const auto residual = [&](const Tensor& x, int number,
                            const std::function<Tensor(const Tensor&)>& layer) {
    const auto norm = [&](const Tensor& y) {
      return convert_as("layer_norm", b,
                        {{"input", {y}},
                         {"normalized_shape", {y.size(-1)}},
                         {"weight", {args.tensor(cat("norm_weight_", number))}},
                         {"bias", {args.tensor(cat("norm_bias_", number))}},
                         {"eps", {args.number("eps")}}})
          .tensor();
    };
    const Tensor y = layer(b.emit(norm_first ? norm(x) : x));
    const Tensor sum = convert_as("add", b, {{"self", {y}}, {"other", {x}}}).tensor();
    return b.emit(norm_first ? sum : norm(sum));
  };
  const Tensor attended = residual(args.tensor("src"), 1, [&](const Tensor& x) {
    return multi_head(b, args, {x, x, x}, args.number("num_heads"))[0];
  });
  return residual(attended, 2, [&](const Tensor& x) {
    const Tensor wide = b.emit(dense(b, args, x, "ffn_weight_1", "ffn_bias_1"));
    const Results active =
        convert_as(args.flag("use_gelu") ? "gelu" : "relu", b, {{"self", {wide}}});
    return dense(b, args, b.emit(active.tensor()), "ffn_weight_2", "ffn_bias_2");
  });
}

}  // namespace

Converters attention() {
  return {
      {"scaled_dot_product_attention _scaled_dot_product_attention_math",
       dot_product_attention(false)},
      {"_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention "
       "_scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable",
       dot_product_attention(true)},
      {"_scaled_dot_product_flash_attention", flash_attention},
      {"_native_multi_head_attention", multi_head_attention},
      {"_transformer_encoder_layer_fwd", encoder_layer},
  };
}

}  // namespace flambeau::aten
