#include "runtime/memory.h"

#include <map>

#include "base/error.h"

namespace flambeau {

void Allocation::grow(int64_t bytes) {
  constexpr int64_t kLeastBytes = 8;
  data_.reset();
  capacity_ = std::max(bytes, kLeastBytes);
  Device& device = *data_.get_deleter().device;
  data_.reset(device.allocate(capacity_));
  require(data_ != nullptr, "out of memory: cannot allocate ", bytes, " bytes",
          device.is_host() ? "" : " on the device");
}

int64_t checked_bytes(DType dtype, const Ints& shape) {
  int64_t bytes = size_of(dtype);  // Empty axes count as 1, so that the strides fit too.
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) {
      throw InputError(cat("[", join(shape), "] is not a shape"));
    }
  }
  return contains(shape, 0) ? 0 : bytes;
}

int64_t TensorView::count() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::pair<int64_t, int64_t> TensorView::reach() const {
  int64_t first = 0, end = size_of(dtype);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t span = (shape[axis] - 1) * stride(axis) * size_of(dtype);
    (span < 0 ? first : end) += span;
  }
  return {first, end};
}

int64_t TensorView::stride(size_t axis) const {
  if (!strides.empty()) return strides[axis];
  return std::accumulate(shape.begin() + static_cast<int64_t>(axis) + 1, shape.end(), int64_t{1},
                         std::multiplies());
}

bool TensorView::is_row_major() const {
  int64_t expected = 1;
  for (size_t axis = strides.size(); axis-- > 0; expected *= shape[axis]) {
    if (shape[axis] != 1 && strides[axis] != expected) return count() == 0;
  }
  return true;
}

bool TensorView::overlaps_itself() const {
  if (is_row_major()) return false;
  Ints axes = sequence(0, std::ssize(shape));
  std::ranges::sort(axes, {}, [&](int64_t axis) { return std::abs(strides[axis]); });
  int64_t reach = 0;
  for (const int64_t axis : axes) {
    if (shape[axis] > 1 && std::abs(strides[axis]) <= reach) return true;
    reach += (shape[axis] - 1) * std::abs(strides[axis]);
  }
  return false;
}

bool TensorView::overlaps(const TensorView& other) const {
  if (count() == 0 || other.count() == 0) return false;
  const intptr_t apart = reinterpret_cast<intptr_t>(other.data) - reinterpret_cast<intptr_t>(data);
  const auto ours = reach(), theirs = other.reach();
  if (ours.first >= theirs.second + apart || theirs.first + apart >= ours.second) return false;
  // They may interleave, as the chunks of one tensor do. They share a byte if `apart` is a sum of
  // multiples of the strides, each multiple within its axis's range.
  struct Multiples {
    int64_t least = 0, most = 0;
  };
  std::map<int64_t, Multiples, std::greater<>> terms{
      {1, {1 - size_of(other.dtype), size_of(dtype) - 1}}};
  for (const TensorView* view : {this, &other}) {
    for (size_t axis = 0; axis < view->shape.size(); ++axis) {
      const int64_t step = view->stride(axis) * size_of(view->dtype) * (view == this ? 1 : -1);
      if (step > 0) terms[step].most += view->shape[axis] - 1;
      if (step < 0) terms[-step].least -= view->shape[axis] - 1;
    }
  }
  int tries_left = 10'000;  // After that, assume that they overlap.
  const auto can_make = [&](const auto& self, auto term, int64_t wanted) -> bool {
    if (term == terms.end()) return wanted == 0;
    int64_t least = 0, most = 0;  // The range of the remaining terms' sum.
    for (auto rest = std::next(term); rest != terms.end(); ++rest) {
      least += rest->first * rest->second.least;
      most += rest->first * rest->second.most;
    }
    const auto& [step, range] = *term;
    for (int64_t n = std::max(range.least, (wanted - most) / step);
         n <= range.most && n * step <= wanted - least; ++n) {
      if (--tries_left < 0 || self(self, std::next(term), wanted - n * step)) return true;
    }
    return false;
  };
  return can_make(can_make, terms.begin(), apart);
}

TensorView TensorView::permuted(const Ints& order) const {
  TensorView view = *this;
  view.shape = picked(shape, order);
  view.strides = mapped(order, [&](int64_t axis) { return stride(axis); });
  return view;
}

}  // namespace flambeau
