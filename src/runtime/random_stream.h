// The source of a session's random seeds. The kernels generate the numbers themselves.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

namespace flambeau {

struct RandomStream {
  std::optional<uint64_t> seed = std::nullopt;
  uint64_t draws = 0;

  /// The seed and the count of earlier draws. Without a seed both come from the system, so that
  /// copies of a session, as after a fork, do not repeat each other.
  std::array<uint64_t, 2> next();
};

}  // namespace flambeau
