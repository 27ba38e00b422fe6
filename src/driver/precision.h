// What contractions may round their operands to, under PyTorch's names.
#pragma once

#include <cstdint>
#include <string>

namespace flambeau {

struct Precision {
  enum class Level : uint8_t { Highest, High, Medium };

  Level matmul = Level::Highest, conv = Level::Highest;

  /// From one level, or a list such as "matmul=high,conv=highest".
  static Precision parse(const std::string& policy);
};

}  // namespace flambeau
