#include "runtime/transfer.h"

#include <array>
#include <bit>

#include "abi/kernel.h"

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

/// The two tensors have the same shape, and are in the device's memory.
void copy_on_device(const Transfer& transfer, const TensorView& to, const TensorView& from) {
  const int64_t element = size_of(to.dtype);
  const int64_t word = int64_t{1} << std::countr_zero(reinterpret_cast<uintptr_t>(to.data) |
                                                      reinterpret_cast<uintptr_t>(from.data) |
                                                      element | sizeof(int64_t));
  Ints axes;
  for (size_t i = 0; i < to.shape.size(); ++i) {
    if (to.shape[i] == 1) continue;
    axes.insert(axes.end(), {to.shape[i], to.stride(i) * element, from.stride(i) * element});
  }
  if (element > word || axes.empty()) axes.insert(axes.end(), {element / word, word, word});
  Allocation table;
  const auto table_bytes = static_cast<int64_t>(axes.size() * sizeof(int64_t));
  table.reserve(table_bytes, transfer.device);
  transfer.device.upload(table.data(), axes.data(), table_bytes);
  const int64_t words = to.bytes() / word, blocks = (words + kCopierThreads - 1) / kCopierThreads;
  transfer.device.launch({.kernel = transfer.copier,
                          .buffers = std::array{to.data, from.data, table.data()},
                          .scalars = std::array{std::ssize(axes) / 3, words, word},
                          .tasks = blocks,
                          .workers = blocks,
                          .block_threads = kCopierThreads});
}

}  // namespace

bool can_borrow(const TensorView& tensor, const Device& device) {
  const int64_t alignment = device.is_host() ? size_of(tensor.dtype) : kWidestLoad;
  return tensor.on_device != device.is_host() && tensor.is_row_major() && tensor.count() != 0 &&
         reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0;
}

void Transfer::copy_in(const TensorView& tensor, void* row_major) const {
  if (device.is_host() || tensor.count() == 0) return tensor.copy_to(row_major, threads);
  if (tensor.is_row_major()) {
    return tensor.on_device ? device.copy(row_major, 0, tensor.data, 0, tensor.bytes())
                            : device.upload(row_major, tensor.data, tensor.bytes());
  }
  if (tensor.on_device && copier != nullptr) {
    return copy_on_device(*this, {row_major, tensor.dtype, tensor.shape}, tensor);
  }
  Allocation staged;
  staged.reserve(tensor.bytes());
  Mirror(tensor, device).view().copy_to(staged.data(), threads);
  device.upload(row_major, staged.data(), tensor.bytes());
}

void Transfer::copy_out(const TensorView& tensor, void* row_major) const {
  if (device.is_host() || tensor.count() == 0) return tensor.copy_from(row_major, threads);
  if (tensor.is_row_major()) {
    return tensor.on_device ? device.copy(tensor.data, 0, row_major, 0, tensor.bytes())
                            : device.download(tensor.data, row_major, tensor.bytes());
  }
  if (tensor.on_device && copier != nullptr) {
    return copy_on_device(*this, tensor, {row_major, tensor.dtype, tensor.shape});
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
