#include "runtime/devices/cuda_staging.h"

#include <deque>
#include <mutex>

namespace flambeau {

struct StagingBuffer::Pool {
  static Pool& get() {
    static Pool& pool = *new Pool;
    return pool;
  }

  /// Takes the buffer that has been idle for longest, since its copies are most likely done.
  std::unique_ptr<Buffer> take(const CudaDriver& cu) {
    const std::scoped_lock lock(mutex);
    if (idle.empty()) {
      void* memory = nullptr;
      cu.check(cu.allocate_pinned(&memory, kBuffersInPool * kBytes, 0), "pin memory of the host");
      for (int64_t i = 0; i < kBuffersInPool; ++i) {
        idle.emplace_back(std::make_unique<Buffer>())->data =
            static_cast<char*>(memory) + i * kBytes;
      }
    }
    std::unique_ptr<Buffer> oldest = std::move(idle.front());
    idle.pop_front();
    return oldest;
  }

  std::mutex mutex;
  std::deque<std::unique_ptr<Buffer>> idle;
};

StagingBuffer::StagingBuffer(void* stream) : stream_(stream), buffer_(Pool::get().take(cu_)) {
  buffer_->last_use.synchronise();
}

StagingBuffer::~StagingBuffer() {
  cu_.record_event(buffer_->last_use.get(), stream_);
  Pool& pool = Pool::get();
  const std::scoped_lock lock(pool.mutex);
  pool.idle.push_back(std::move(buffer_));
}

}  // namespace flambeau
