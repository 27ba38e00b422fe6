// The part of NVIDIA's driver API that the runtime uses. It is declared here so that the runtime
// builds without the toolkit.
#pragma once

#include <cstddef>

#include "base/shared_library.h"

namespace flambeau {

/// Each function gives zero, or the number of an error. Handles and addresses are `void*`.
struct CudaDriver {
  static const CudaDriver& get();

  void check(int status, const char* action) const;

  SharedLibrary library{{"libcuda.so.1"}, "a model for cuda needs NVIDIA's driver"};

  int (*error_string)(int, const char**) = library["cuGetErrorString"];
  int (*init)(unsigned) = library["cuInit"];
  int (*get_device)(int*, int ordinal) = library["cuDeviceGet"];
  int (*retain_context)(void**, int device) = library["cuDevicePrimaryCtxRetain"];
  int (*push_context)(void*) = library["cuCtxPushCurrent_v2"];
  int (*pop_context)(void**) = library["cuCtxPopCurrent_v2"];
  int (*default_pool)(void**, int device) = library["cuDeviceGetDefaultMemPool"];
  int (*set_pool_attribute)(void*, int, void*) = library["cuMemPoolSetAttribute"];
  int (*allocate)(void**, size_t, void* stream) = library["cuMemAllocAsync"];
  int (*release)(void*, void* stream) = library["cuMemFreeAsync"];
  int (*upload)(void*, const void*, size_t, void* stream) = library["cuMemcpyHtoDAsync_v2"];
  int (*download)(void*, const void*, size_t, void* stream) = library["cuMemcpyDtoHAsync_v2"];
  int (*copy)(void*, const void*, size_t, void* stream) = library["cuMemcpyDtoDAsync_v2"];
  int (*load_module)(void**, const void* image) = library["cuModuleLoadData"];
  int (*unload_module)(void*) = library["cuModuleUnload"];
  int (*find_function)(void**, void* module, const char*) = library["cuModuleGetFunction"];
  int (*launch)(void*, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                unsigned shared_bytes, void* stream, void** arguments,
                void**) = library["cuLaunchKernel"];
  int (*synchronise)(void* stream) = library["cuStreamSynchronize"];

  /// The first device's primary context, which PyTorch uses too.
  void* context = open_first_device();

 private:
  void* open_first_device() const;
};

/// Makes that context the thread's own, and then puts the caller's back.
class InCudaContext {
 public:
  explicit InCudaContext(const CudaDriver& driver = CudaDriver::get()) : driver_(driver) {
    driver_.push_context(driver_.context);
  }
  InCudaContext(const InCudaContext&) = delete;
  InCudaContext& operator=(const InCudaContext&) = delete;
  ~InCudaContext() {
    void* ours = nullptr;
    driver_.pop_context(&ours);
  }

 private:
  const CudaDriver& driver_;
};

}  // namespace flambeau
