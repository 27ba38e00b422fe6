// The built-in function that multiplies matrices in cuBLASLt. Stored artifacts depend on it.
//
// It takes [batch..., M, K], then [batch..., K, N] or its transpose, and perhaps a bias [N]. Its
// one number says whether the second is transposed, and its text names the compute type.
#pragma once

#include <cstdint>
#include <string_view>

namespace flambeau {

inline constexpr const char* kLibraryMatmul = "flambeau.cublas.matmul";

inline constexpr std::string_view kTf32 = "tf32";

}  // namespace flambeau
