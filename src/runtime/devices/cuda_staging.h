// Pinned host memory, for small copies. The driver may synchronise a stream before it copies to or
// from pageable memory, but never does for pinned memory.
#pragma once

#include <cstdint>
#include <memory>

#include "runtime/devices/cuda_driver.h"

namespace flambeau {

/// One buffer from a process-wide pool, for copies on one stream. It is reused only once those
/// copies are done. Create and destroy it within an InCudaContext.
class StagingBuffer {
 public:
  static constexpr int64_t kBytes = 64 << 10, kBuffersInPool = 64;

  explicit StagingBuffer(void* stream);
  StagingBuffer(const StagingBuffer&) = delete;
  StagingBuffer& operator=(const StagingBuffer&) = delete;
  ~StagingBuffer();

  char* data() const { return buffer_->data; }

 private:
  struct Buffer {
    char* data = nullptr;
    CudaEvent last_use;
  };
  struct Pool;

  const CudaDriver& cu_ = CudaDriver::get();
  void* stream_;
  std::unique_ptr<Buffer> buffer_;
};

}  // namespace flambeau
