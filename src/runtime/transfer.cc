#include "runtime/transfer.h"

namespace flambeau {
namespace {

/// The tensor, readable by the host: itself, or else a copy of all the memory that it spans.
class Mirror {
 public:
  Mirror(const TensorView& tensor, Device& device) : device_(device), view_(tensor) {
    if (!tensor.on_device) return;
    const auto [first, end] = tensor.reach();
    start_ = static_cast<char*>(tensor.data) + first;
    bytes_ = end - first;
    copy_ = download(device, start_, bytes_);
    view_.data = static_cast<char*>(copy_.data()) - first;
  }

  const TensorView& view() const { return view_; }
  void write_back() const { device_.upload(start_, copy_.data(), bytes_); }

 private:
  Device& device_;
  TensorView view_;
  Allocation copy_;
  char* start_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace

bool can_borrow(const TensorView& tensor, const Device& device) {
  return tensor.on_device != device.is_host() && tensor.is_row_major() && tensor.count() != 0 &&
         reinterpret_cast<uintptr_t>(tensor.data) % size_of(tensor.dtype) == 0;
}

void copy_in(const TensorView& tensor, Device& device, void* row_major, int threads) {
  if (device.is_host() || tensor.count() == 0) return tensor.copy_to(row_major, threads);
  if (!tensor.on_device && tensor.is_row_major()) {
    return device.upload(row_major, tensor.data, tensor.bytes());
  }
  Allocation staged;
  staged.reserve(tensor.bytes());
  Mirror(tensor, device).view().copy_to(staged.data(), threads);
  device.upload(row_major, staged.data(), tensor.bytes());
}

void copy_out(const TensorView& tensor, Device& device, void* row_major, int threads) {
  if (device.is_host() || tensor.count() == 0) return tensor.copy_from(row_major, threads);
  if (tensor.is_row_major()) {
    return tensor.on_device ? device.copy(tensor.data, 0, row_major, 0, tensor.bytes())
                            : device.download(tensor.data, row_major, tensor.bytes());
  }
  const Mirror mirror(tensor, device);
  mirror.view().copy_from(download(device, row_major, tensor.bytes()).data(), threads);
  mirror.write_back();
}

Allocation download(Device& device, const void* memory, int64_t bytes) {
  Allocation copy;
  copy.reserve(bytes);
  device.download(copy.data(), memory, bytes);
  return copy;
}

}  // namespace flambeau
