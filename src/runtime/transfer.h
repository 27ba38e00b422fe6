// Copies a caller's tensors, with any strides and in any memory, to and from a device.
#pragma once

#include "runtime/memory.h"

namespace flambeau {

/// Whether kernels on `device` can use the tensor where it is.
bool can_borrow(const TensorView& tensor, const Device& device);

/// `row_major` is in the device's memory. The tensor may be on the host or on the device.
struct Transfer {
  Device& device;
  int threads;
  void* copier;  ///< If null, a non-contiguous device tensor is copied through the host.

  void copy_in(const TensorView& tensor, void* row_major) const;
  void copy_out(const TensorView& tensor, void* row_major) const;
};

/// A copy in the host's memory.
Allocation download(Device& device, const void* memory, int64_t bytes);

}  // namespace flambeau
