// The choices of the option `quantize`.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace flambeau {

enum class Quantisation : uint8_t { Int16, Int8, Int4, W8A8, W4A8 };
inline constexpr std::array<std::string_view, 5> kQuantisationNames{"int16", "int8", "int4", "w8a8",
                                                                    "w4a8"};

/// These are the ones that can be calibrated.
inline bool has_four_bits(Quantisation quantize) {
  return quantize == Quantisation::Int4 || quantize == Quantisation::W4A8;
}

}  // namespace flambeau
