// The memory that a call reads and writes.
#pragma once

#include <memory>

#include "base/containers.h"
#include "base/dtype.h"
#include "runtime/devices/device.h"
#include "runtime/object.h"

namespace flambeau {

/// Memory of a device, aligned to a cache line.
class Allocation {
 public:
  void* data() const { return data_.get(); }
  Backend backend() const { return data_.get_deleter().device->backend(); }
  /// Growing loses the contents. Afterwards the data is not null, even for zero bytes. `device` may
  /// differ from that of the previous call only in its stream.
  void reserve(int64_t bytes, Device& device = host_device()) {
    data_.get_deleter().device = &device;
    if (!holds(bytes)) grow(bytes);
  }
  bool holds(int64_t bytes) const { return data_ != nullptr && bytes <= capacity_; }

 private:
  void grow(int64_t bytes);

  struct Release {
    Device* device;
    void operator()(void* data) const { device->release(data); }
  };
  std::unique_ptr<void, Release> data_;
  int64_t capacity_ = 0;
};

/// Throws an InputError if a size is negative, or the total is beyond 64 bits.
int64_t checked_bytes(DType dtype, const Ints& shape);

/// A caller's tensor, or else an object.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::F32;
  Ints shape;
  Ints strides = {};  ///< In elements. Empty for row-major.
  bool read_only = false;
  ObjectRef object = {};
  bool on_device = false;  ///< In a GPU's memory.

  int64_t count() const;
  int64_t bytes() const { return count() * size_of(dtype); }
  /// In bytes from `data`: where its lowest element starts, and where its highest ends.
  std::pair<int64_t, int64_t> reach() const;
  int64_t stride(size_t axis) const;
  bool is_row_major() const;
  /// Whether two elements may share an address.
  bool overlaps_itself() const;
  /// Whether the two may share any byte. Views that only interleave do not count.
  bool overlaps(const TensorView& other) const;

  /// Axis `i` of the result is axis `order[i]` of this view.
  TensorView permuted(const Ints& order) const;

  /// Both sides are in host memory, and do not overlap.
  void copy_to(void* row_major, int threads = 1) const;
  void copy_from(void* row_major, int threads) const;
};

/// A row-major result, which the caller owns.
struct OutputTensor {
  Allocation memory;
  DType dtype = DType::F32;
  Ints shape;
  ObjectRef object = {};  ///< If set, the result is this object and not a tensor.

  TensorView view() const { return {memory.data(), dtype, shape}; }
  std::string_view bytes() const {
    return {static_cast<const char*>(memory.data()), static_cast<size_t>(view().bytes())};
  }
};

}  // namespace flambeau
