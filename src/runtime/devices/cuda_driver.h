// The part of NVIDIA's driver API that the runtime uses. It is declared here so that the runtime
// builds without the toolkit.
#pragma once

#include <cstddef>

#include "base/shared_library.h"

namespace flambeau {

/// Each function returns zero or an error code. Handles and addresses are `void*`.
struct CudaDriver {
  static const CudaDriver& get();

  void check(int status, const char* action) const;

  SharedLibrary library{{"libcuda.so.1"}, "a model for cuda needs NVIDIA's driver"};

  int (*error_string)(int, const char**) = library["cuGetErrorString"];
  int (*init)(unsigned) = library["cuInit"];
  int (*get_device)(int*, int ordinal) = library["cuDeviceGet"];
  int (*get_name)(char*, int bytes, int device) = library["cuDeviceGetName"];
  int (*retain_context)(void**, int device) = library["cuDevicePrimaryCtxRetain"];
  int (*push_context)(void*) = library["cuCtxPushCurrent_v2"];
  int (*pop_context)(void**) = library["cuCtxPopCurrent_v2"];
  int (*get_attribute)(int*, int attribute, int device) = library["cuDeviceGetAttribute"];
  int (*get_memory)(size_t* free, size_t* all) = library["cuMemGetInfo_v2"];
  int (*create_pool)(void**, const void* properties) = library["cuMemPoolCreate"];
  int (*trim_pool)(void*, size_t kept_bytes) = library["cuMemPoolTrimTo"];
  int (*set_pool_attribute)(void*, int, void*) = library["cuMemPoolSetAttribute"];
  int (*allocate)(void**, size_t, void* pool, void* stream) = library["cuMemAllocFromPoolAsync"];
  int (*release)(void*, void* stream) = library["cuMemFreeAsync"];
  int (*allocate_pinned)(void**, size_t, unsigned flags) = library["cuMemHostAlloc"];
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

  int (*create_event)(void**, unsigned flags) = library["cuEventCreate"];
  int (*destroy_event)(void*) = library["cuEventDestroy_v2"];
  int (*record_event)(void*, void* stream) = library["cuEventRecord"];
  int (*synchronise_event)(void*) = library["cuEventSynchronize"];
  int (*time_events)(float* milliseconds, void* start, void* end) = library["cuEventElapsedTime"];
  int (*wait_for_event)(void* stream, void*, unsigned flags) = library["cuStreamWaitEvent"];

  int (*is_capturing)(void* stream, int* status) = library["cuStreamIsCapturing"];
  int (*create_graph)(void**, unsigned flags) = library["cuGraphCreate"];
  int (*add_kernel_node)(void**, void* graph, void* const* dependencies, size_t count,
                         const void* kernel) = library["cuGraphAddKernelNode_v2"];
  int (*add_copy_node)(void**, void* graph, void* const* dependencies, size_t count,
                       const void* copy, void* context) = library["cuGraphAddMemcpyNode"];
  int (*destroy_graph)(void*) = library["cuGraphDestroy"];
  int (*instantiate)(void**, void* graph,
                     unsigned long long flags) = library["cuGraphInstantiateWithFlags"];
  int (*launch_instance)(void*, void* stream) = library["cuGraphLaunch"];
  int (*destroy_instance)(void*) = library["cuGraphExecDestroy"];

  /// The first device's primary context, which PyTorch uses too.
  void* context = open_first_device();
  /// Our own memory pool, since changing the default pool's settings would affect the whole
  /// process.
  void* pool = make_pool();

 private:
  void* open_first_device() const;
  void* make_pool() const;
};

/// Makes the driver's context current on this thread, and restores the caller's at the end.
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

/// A point in a stream's work. Create, use and destroy it within an InCudaContext.
class CudaEvent {
 public:
  explicit CudaEvent(bool keeps_time = false);
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() { cu_.destroy_event(handle_); }

  void* get() const { return handle_; }
  void record(void* stream) const { cu_.check(cu_.record_event(handle_, stream), "mark a stream"); }
  /// It returns at once if the event was never recorded.
  void synchronise() const { cu_.check(cu_.synchronise_event(handle_), "finish its work"); }

 private:
  const CudaDriver& cu_ = CudaDriver::get();
  void* handle_ = nullptr;
};

}  // namespace flambeau
