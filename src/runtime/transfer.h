// Moves a caller's tensors, with any strides and in any memory, to and from a device's.
#pragma once

#include "runtime/memory.h"

namespace flambeau {

/// Whether kernels on `device` can use the tensor where it is.
bool can_borrow(const TensorView& tensor, const Device& device);

/// `row_major` is the device's memory. The tensor is in the host's, or in the device's too.
struct Transfer {
  Device& device;
  int threads;
  void* copier;  ///< If it is null, a device's tensor that is not row-major goes through the host.

  void copy_in(const TensorView& tensor, void* row_major) const;
  void copy_out(const TensorView& tensor, void* row_major) const;
};

/// A copy in the host's memory.
Allocation download(Device& device, const void* memory, int64_t bytes);

}  // namespace flambeau
