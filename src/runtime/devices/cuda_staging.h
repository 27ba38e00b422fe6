// Pinned memory of the host, for small copies. The driver may wait for a stream before it copies
// to or from ordinary memory, and never does for this.
#pragma once

#include <cstdint>
#include <memory>

#include "runtime/devices/cuda_driver.h"

namespace flambeau {

/// One buffer of a pool that the process shares, for copies on one stream. It goes out again only
/// once these are done. It is made and destroyed in the context.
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
