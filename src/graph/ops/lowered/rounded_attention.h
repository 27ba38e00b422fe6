// Attention whose two products may be computed in bfloat16.
#pragma once

#include "graph/ops/attention.h"
#include "graph/ops/lowered/encoding.h"

namespace flambeau {

// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): operators are never polymorphic.

/// Dense attention, whose queries and values have static widths. Only AMX makes use of the format:
/// any other target computes it as a plain Attention.
struct RoundedAttention : Attention {
  const NumberFormat* format = &number_format("bf16x2");

  static constexpr std::string_view name = "rounded_attention";
  static auto fields() {
    return std::tuple_cat(Attention::fields(),
                          std::tuple{Field{"format", &RoundedAttention::format}});
  }
  bool operator==(const RoundedAttention&) const = default;

  TensorType infer(Operands& in) const {
    TensorType result = Attention::infer(in);
    require(format->element == DType::BF16 && result.dtype == DType::F32 &&
                in[kQuery].shape[3].as_int() && result.shape[3].as_int(),
            "expected a format of bfloat16, a float32 result and static widths");
    return result;
  }
};

// NOLINTEND(bugprone-derived-method-shadowing-base-method)

void write_tiled(const RoundedAttention& op, const Tiling& tiling);

}  // namespace flambeau
