// Sums of products. Half operands give a float32 result, so that a bias can be added before the
// one rounding.
#pragma once

#include "abi/library_matmul.h"
#include "graph/ops/rules.h"

namespace flambeau {

/// [batch..., M, K] by [batch..., K, N], or by [batch..., N, K] if transposed.
struct Matmul {
  bool transposed = false;

  static constexpr std::string_view name = "matmul";
  static auto fields() { return std::tuple{Field{"transposed", &Matmul::transposed}}; }
  bool operator==(const Matmul&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
};

/// A matmul that a GPU computes in tiles. Its operands have been rounded already, unless to TF32,
/// which only a library does.
struct Gemm {
  bool transposed = false;
  Compute compute = Compute::Full;

  static constexpr std::string_view name = "gemm";
  static auto fields() {
    return std::tuple{Field{"transposed", &Gemm::transposed}, Field{"compute", &Gemm::compute}};
  }
  bool operator==(const Gemm&) const = default;

  TensorType infer(Operands& in) const { return Matmul{transposed}.infer(in); }
  Tensor define(const Tensors& in) const { return Matmul{transposed}.define(in); }
};

/// The columns in one panel. It does not depend on the processor, so that one copy of the weights
/// serves every target.
inline constexpr int64_t kPanelWidth = 16;

/// The right operand of a matmul as [batch..., panels, K, kPanelWidth], filled out with zeros.
struct Pack {
  bool transposed = false;

  static constexpr std::string_view name = "pack";
  static auto fields() { return std::tuple{Field{"transposed", &Pack::transposed}}; }
  bool operator==(const Pack&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  /// The operand, of `columns` columns, as a view of the result.
  Tensor unpack(const Tensor& packed, const Expr& columns) const;
};

/// A matmul whose right operand has been packed.
struct PackedMatmul {
  Expr columns;
  /// With Bf16, each element is an int32 that holds two of them.
  Compute compute = Compute::Full;

  static constexpr std::string_view name = "packed_matmul";
  static auto fields() {
    return std::tuple{Field{"columns", &PackedMatmul::columns},
                      Field{"compute", &PackedMatmul::compute}};
  }
  bool operator==(const PackedMatmul&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
};

/// (data [N, C, space...], weight [O, C / groups, window...], [bias [O]]), padded with zeros.
struct Conv {
  Ints strides, padding, dilations;
  int64_t groups = 1;

  static constexpr std::string_view name = "conv";
  static auto fields() {
    return std::tuple{Field{"strides", &Conv::strides}, Field{"padding", &Conv::padding},
                      Field{"dilations", &Conv::dilations}, Field{"groups", &Conv::groups}};
  }
  bool operator==(const Conv&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  Shape result_shape(const Shape& data, const Shape& weight) const;
  /// Where one tap of the window at `position` falls in the padded data.
  Index padded_position(const Index& position, const Index& tap) const;
};

/// (data [N, height, width, C], weight [down, across, C]): one filter for each channel, with the
/// channels last. The window's width is a constant.
struct DepthwiseConv {
  Ints strides, padding, dilations;

  static constexpr std::string_view name = "depthwise_conv";
  static auto fields() {
    return std::tuple{Field{"strides", &DepthwiseConv::strides},
                      Field{"padding", &DepthwiseConv::padding},
                      Field{"dilations", &DepthwiseConv::dilations}};
  }
  bool operator==(const DepthwiseConv&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  Shape result_shape(const Shape& data, const Shape& weight) const;
};

/// (query [B, Q, H, D], key [B, K, G, D], value [B, K, G, E], [mask [B, H, Q, K]]) to [B, Q, H, E].
/// Neighbouring heads share each of the G keys. The mask has the result's type, and is added to
/// the scaled scores. A query that may see no key gives zeros.
struct Attention {
  Expr scale;
  bool causal = false;
  /// Unless it is a constant, the score: a formula over the product a0[] and the elements a3[],
  /// a4[],
  /// ... of further operands of the mask's shape. A query that sees no key then gives NaN.
  Expr formula = 0;

  static constexpr std::string_view name = "attention";
  static auto fields() {
    return std::tuple{Field{"scale", &Attention::scale}, Field{"causal", &Attention::causal},
                      Field{"formula", &Attention::formula}};
  }
  bool operator==(const Attention&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  static Expr placeholder(int64_t position, DType dtype) {
    return load(operand(position, dtype), {});
  }
  bool has_formula() const { return formula.kind() != Kind::Const; }
  /// What the weighted values are divided by, if the weights add up to `total`.
  Expr divisor(const Expr& total) const {
    return has_formula() ? total : select(eq(total, 0), 1, total);
  }
  static Expr key_head(const Tensors& in, const Expr& head);
  /// The score at [batch, head, query, key], from the product of that query and key.
  Expr score(const Tensors& in, const Index& at, const Expr& product) const;
};

}  // namespace flambeau
