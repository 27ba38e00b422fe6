// Hadamard transforms of the blocks that are quantised. A transform mixes several elements, so it
// spreads an outlier among them. Both operands of a product are rotated, so the product is the
// same.
#pragma once

#include <array>
#include <string_view>

#include "loops/writer.h"

namespace flambeau {

enum class Rotation : uint8_t {
  None,
  /// Mixes up to eight elements, one from each eighth of the block. That moves nothing between the
  /// lanes of a vector, so it costs very little.
  Coarse,
  /// Flips some signs, in a fixed random pattern, and mixes up to 64 neighbours. The results are
  /// then close to normally distributed, whatever the elements were.
  Fine,
};
inline constexpr std::array<std::string_view, 3> kRotationNames{"none", "coarse", "fine"};
inline constexpr int64_t kFinelyMixed = 64;

/// How a block's elements are divided among a vector's lanes, or a GPU's threads.
struct BlockWalk {
  Array values, spare;  ///< Each is room for the block, in float32.
  std::function<void(const Expr& count, const Writer::LoopBody& body)> for_places;
  std::function<Expr(const Expr& reduction)> lower;
};

/// How many elements are mixed. A rotation also divides by this number, so that it cannot overflow.
/// The product of two rotated blocks is then this many times too small.
int64_t mixed_count(Rotation rotation, int64_t block);

/// Rotates the walk's values. It may swap the walk's two arrays.
void rotate(Writer& w, BlockWalk& walk, Rotation rotation, int64_t block);
/// Undoes the rotation of each block of the last axis, apart from its division by `mixed_count`.
Tensor rotated_back(const Tensor& x, Rotation rotation, int64_t block);

}  // namespace flambeau
