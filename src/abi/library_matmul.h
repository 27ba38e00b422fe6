// The built-in function that multiplies matrices in cuBLASLt. Stored artifacts depend on it.
//
// It takes [batch..., M, K], then [batch..., K, N] or its transpose, and perhaps a bias [N]. Its
// one number says whether the second is transposed, and its text names the compute type.
#pragma once

#include <cstdint>
#include <string_view>

namespace flambeau {

inline constexpr const char* kLibraryMatmul = "flambeau.cublas.matmul";

/// What a contraction rounds its operands to. Sums are never narrower than float32.
enum class Compute : uint8_t { Full, Tf32, Bf16 };

constexpr std::string_view spelling(Compute compute) {
  if (compute == Compute::Full) return "full";
  return compute == Compute::Tf32 ? "tf32" : "bf16";
}

}  // namespace flambeau
