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
  int (*get_attribute)(int*, int attribute, int device) = library["cuDeviceGetAttribute"];
  int (*create_pool)(void**, const void* properties) = library["cuMemPoolCreate"];
  int (*trim_pool)(void*, size_t kept_bytes) = library["cuMemPoolTrimTo"];
  int (*set_pool_attribute)(void*, int, void*) = library["cuMemPoolSetAttribute"];
  int (*allocate)(void**, size_t, void* pool, void* stream) = library["cuMemAllocFromPoolAsync"];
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
  int (*synchronise_all)() = library["cuCtxSynchronize"];

  /// The first device's primary context, which PyTorch uses too.
  void* context = open_first_device();
  /// Our own, since the default pool's settings are the whole process's.
  void* pool = make_pool();

 private:
  void* open_first_device() const;
  void* make_pool() const;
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
