#include "graph/ops/lowered/rotation.h"

#include <bit>
#include <numeric>

#include "graph/ops/lowered/encoding.h"

namespace flambeau {
namespace {

/// The distances between the two elements of a butterfly, in each stage of the fast transform.
Ints butterfly_strides(Rotation rotation, int64_t block) {
  const int64_t count = mixed_count(rotation, block);
  const int64_t first = rotation == Rotation::Coarse ? block / count : 1;
  Ints strides;
  for (int64_t step = 1; step < count; step *= 2) strides.push_back(first * step);
  return strides;
}

/// Element `k` after one stage: the sum of a pair for its first element, and else the difference.
Expr butterfly(const std::function<Expr(const Expr&)>& x, const Expr& k, int64_t stride) {
  const Expr is_second = k / stride % 2;
  return fma(x(k), select(eq(is_second, 0), cast(DType::F32, 1), -1),
             x(k + stride - 2 * stride * is_second));
}

/// What element `k` is multiplied by, beside the butterflies.
Expr factor_of(Rotation rotation, int64_t block, const Expr& k) {
  constexpr int64_t kSigns = 0x6A09E667F3BCC908;  // The fraction of the square root of two.
  const int64_t count = mixed_count(rotation, block);
  const Expr size = cast(DType::F32, 1.0 / static_cast<double>(count));
  if (rotation != Rotation::Fine) return size;
  return select(eq(cast(DType::I64, kSigns) >> cast(DType::I64, k % count) & 1, 0), size, -size);
}

/// All the stages at once, in registers.
void rotate_coarsely(Writer& w, const BlockWalk& walk, int64_t block) {
  const int64_t count = mixed_count(Rotation::Coarse, block), length = block / count;
  walk.for_places(length, [&](const Expr& k) {
    const Exprs places =
        mapped(sequence(0, count), [&](int64_t p) { return walk.values[p * length + k]; });
    Exprs pieces = mapped(places, [&](const Expr& x) {
      return w.let("piece", x * factor_of(Rotation::Coarse, block, k));
    });
    for (int64_t stride = 1; stride < count; stride *= 2) {
      pieces = mapped(sequence(0, count), [&](int64_t p) {
        return butterfly([&](const Expr& i) { return pieces[constant(i)]; }, p, stride);
      });
    }
    for (const int64_t p : sequence(0, count)) w.store(places[p], pieces[p]);
  });
}

}  // namespace

int64_t mixed_count(Rotation rotation, int64_t block) {
  constexpr uint64_t kCoarselyMixed = 8;
  if (rotation == Rotation::Fine) return std::gcd(block, kFinelyMixed);
  const uint64_t pieces = rotation == Rotation::None ? 1 : block / kPanelWidth;
  return static_cast<int64_t>(std::min(std::bit_floor(pieces), kCoarselyMixed));
}

void rotate(Writer& w, BlockWalk& walk, Rotation rotation, int64_t block) {
  if (mixed_count(rotation, block) == 1) return;
  if (rotation == Rotation::Coarse) return rotate_coarsely(w, walk, block);
  walk.for_places(block, [&](const Expr& k) {
    w.store(walk.values[k], walk.values[k] * factor_of(rotation, block, k));
  });
  for (const int64_t stride : butterfly_strides(rotation, block)) {
    walk.for_places(block, [&](const Expr& k) {
      w.store(walk.spare[k], butterfly([&](const Expr& i) { return walk.values[i]; }, k, stride));
    });
    std::swap(walk.values, walk.spare);
  }
}

Tensor rotated_back(const Tensor& x, Rotation rotation, int64_t block) {
  const int64_t last = x.rank() - 1;
  Tensor mixed = x;
  for (const int64_t stride : butterfly_strides(rotation, block)) {
    mixed = compute(x.shape(), [&](const Index& i) {
      return butterfly([&](const Expr& k) { return mixed(with(i, last, k)); }, i[last], stride);
    });
  }
  return compute(x.shape(),
                 [&](const Index& i) { return mixed(i) * factor_of(rotation, block, i[last]); });
}

}  // namespace flambeau
