// Copying between tensors whose elements lie in different orders. The copy is tiled over two axes:
// the destination's innermost axis and the source's. Both sides then use whole cache lines.
#include <array>
#include <cstring>

#include "runtime/devices/executor.h"
#include "runtime/memory.h"

namespace flambeau {
namespace {

/// `to` and `from` are strides in bytes.
struct CopiedAxis {
  int64_t size = 1, to = 0, from = 0;
};

/// From the destination's longest stride to its shortest, with neighbours merged where both allow.
std::vector<CopiedAxis> axes_of(const TensorView& to, const TensorView& from) {
  const int64_t bytes = size_of(to.dtype);
  std::vector<CopiedAxis> axes, merged(2);
  for (size_t i = 0; i < to.shape.size(); ++i) {
    if (to.shape[i] != 1) {
      axes.push_back({to.shape[i], to.stride(i) * bytes, from.stride(i) * bytes});
    }
  }
  std::ranges::sort(axes, std::greater(), [](const CopiedAxis& a) { return std::abs(a.to); });
  for (const CopiedAxis& a : axes) {
    CopiedAxis& outer = merged.back();
    if (outer.to == a.size * a.to && outer.from == a.size * a.from) {
      outer = {outer.size * a.size, a.to, a.from};
    } else {
      merged.push_back(a);
    }
  }
  return merged;
}

template <int kBytes>
void copy_tile(char* to, const char* from, CopiedAxis down, CopiedAxis across) {
  if (across.size < down.size && across.size * kBytes < 16) std::swap(down, across);
  for (int64_t i = 0; i < down.size; ++i, to += down.to, from += down.from) {
    if (across.to == kBytes && across.from == kBytes) {
      std::memcpy(to, from, across.size * kBytes);
      continue;
    }
    for (int64_t j = 0; j < across.size; ++j) {
      std::memcpy(to + j * across.to, from + j * across.from, kBytes);
    }
  }
}

constexpr int64_t kSide = 64;  ///< Of a square tile, in elements.

/// Rows whose stride is a power of two evict each other from the cache, so the source's tile is
/// first copied, untransposed, to a padded buffer.
template <int kBytes>
void transpose_tile(char* to, const char* from, CopiedAxis down, CopiedAxis across) {
  constexpr int64_t kPitch = (kSide + 16) * kBytes;
  if (down.size > kSide || across.size > kSide) return copy_tile<kBytes>(to, from, down, across);
  std::array<char, kSide * kPitch> tile;  // NOLINT(*-member-init): what is read is written first.
  copy_tile<kBytes>(tile.data(), from, {across.size, kPitch, across.from},
                    {down.size, kBytes, down.from});
  copy_tile<kBytes>(to, tile.data(), {down.size, down.to, kBytes},
                    {across.size, across.to, kPitch});
}

template <int kBytes>
void copy_axes(char* to, const char* from, std::vector<CopiedAxis> axes, int workers) {
  constexpr int64_t kTile = kSide * kSide;
  const CopiedAxis across = axes.back();
  axes.pop_back();
  const auto step = [](const CopiedAxis& a) { return a.from == 0 ? INT64_MAX : std::abs(a.from); };
  const auto nearest = std::ranges::min_element(axes, {}, step);
  const bool transposes = step(*nearest) < std::abs(across.from);
  const auto second = transposes ? nearest : axes.end() - 1;
  const CopiedAxis down = *second;
  axes.erase(second);
  const int64_t width =
      std::min(across.size, transposes ? kTile / std::min(down.size, kSide) : kTile);
  const int64_t height = kTile / width;
  axes.push_back({(down.size + height - 1) / height, height * down.to, height * down.from});
  axes.push_back({(across.size + width - 1) / width, width * across.to, width * across.from});
  int64_t tiles = 1;
  for (const CopiedAxis& a : axes) tiles *= a.size;
  for_each_in_parallel(tiles, workers, [&](int /*worker*/, int64_t tile) {
    const int64_t columns = axes.back().size, left = tile % columns * width;
    const int64_t top = tile / columns % axes.end()[-2].size * height;
    int64_t in_to = 0, in_from = 0;
    for (auto a = axes.rbegin(); a != axes.rend(); tile /= a++->size) {
      in_to += tile % a->size * a->to;
      in_from += tile % a->size * a->from;
    }
    (transposes ? transpose_tile<kBytes>
                : copy_tile<kBytes>)(to + in_to, from + in_from,
                                     {std::min(height, down.size - top), down.to, down.from},
                                     {std::min(width, across.size - left), across.to, across.from});
  });
}

/// The two tensors have the same dtype and shape.
void copy_elements(const TensorView& to, const TensorView& from, int threads) {
  constexpr int64_t kBytesForWorker = 128 << 10;
  if (to.count() == 0) return;
  const int64_t bytes = size_of(to.dtype);
  const auto copy = bytes == 1   ? copy_axes<1>
                    : bytes == 2 ? copy_axes<2>
                    : bytes == 4 ? copy_axes<4>
                    : bytes == 8 ? copy_axes<8>
                                 : copy_axes<16>;
  copy(static_cast<char*>(to.data), static_cast<const char*>(from.data), axes_of(to, from),
       static_cast<int>(std::clamp<int64_t>(to.bytes() / kBytesForWorker, 1, threads)));
}

}  // namespace

void TensorView::copy_to(void* row_major, int threads) const {
  copy_elements({row_major, dtype, shape}, *this, threads);
}

void TensorView::copy_from(void* row_major, int threads) const {
  copy_elements(*this, {row_major, dtype, shape}, threads);
}

}  // namespace flambeau
