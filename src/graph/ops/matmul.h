// Sums of products. Half operands give a float32 result, so that a bias can be added before the
// one rounding.
#pragma once

#include "abi/library_matmul.h"
#include "graph/ops/rules.h"

namespace flambeau {

/// [batch..., M, K] by [batch..., K, N], or by [batch..., N, K] if transposed.
struct Matmul {
  enum Operand : uint8_t { kLeft, kRight };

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
  static constexpr bool keeps_layout = true;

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
  static Access access(int64_t operand) { return operand == 1 ? Access::Stored : Access::Hot; }
};

void write_tiled(const PackedMatmul& op, const Tiling& tiling);
void write_tiled(const Gemm& op, const Tiling& tiling);

}  // namespace flambeau
