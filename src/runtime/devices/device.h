// The interface between the VM and a CPU or GPU.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/target.h"

namespace flambeau {

/// Loaded code.
class Program {
 public:
  Program() = default;
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  virtual ~Program() = default;

  /// Valid while this object lives. Throws if there is none of that name.
  virtual void* find(const char* name) = 0;
};

struct KernelCall {
  void* kernel;
  std::span<void* const> buffers;
  std::span<const int64_t> scalars;
  int64_t tasks;
  /// How many tasks may run at once. Each has `scratch_bytes` of `scratch`.
  int64_t workers;
  void* scratch;
  int64_t scratch_bytes;
  int block_threads;
  int64_t first_task = 0;  ///< Nonzero only on the host.
};

/// For a GPU: calls `launch(blocks, arguments)` for each grid that the call needs. It is given the
/// address of each argument, in the order of abi/kernel.h.
void for_each_grid(const KernelCall& call,
                   const std::function<void(unsigned, std::span<void*>)>& launch);

struct Download {
  void* to;
  const void* from;
  int64_t bytes;
};

/// Takes work in order: a device runs it, and a CUDA graph records it.
class Queue {
 public:
  Queue() = default;
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  virtual ~Queue() = default;

  virtual void launch(const KernelCall& call) = 0;
  virtual void copy(void* to, int64_t to_offset, const void* from, int64_t from_offset,
                    int64_t bytes) = 0;
};

using Work = std::function<void(Queue&)>;
/// Recorded work, such as a CUDA graph. Calling it enqueues all of that work on a stream.
using Recording = std::function<void(void* stream)>;

/// A processor with an in-order work queue. Any thread may use it, and it lasts as long as the
/// process. Only host memory can be dereferenced; on other devices a `void*` is a handle.
class Device : public Queue {
 public:
  Backend backend() const { return backend_; }
  bool is_host() const { return backend_ == Backend::Cpu; }
  /// For people to read.
  virtual std::string name() const = 0;
  virtual bool has_float64() const { return true; }

  /// About how much more it can allocate.
  virtual int64_t free_bytes() const = 0;
  /// `allocate` returns null if memory runs out. Work already queued may still use released memory.
  virtual void* allocate(int64_t bytes) = 0;
  virtual void release(void* memory) noexcept = 0;

  /// These three have finished with the host's memory when they return.
  virtual void upload(void* to, const void* from, int64_t bytes) = 0;
  virtual void download(void* to, const void* from, int64_t bytes) = 0;
  virtual void download_all(std::span<const Download> downloads) {
    for (const auto& [to, from, bytes] : downloads) download(to, from, bytes);
  }

  /// Loads the first of the images that suits the processor.
  virtual std::unique_ptr<Program> load(std::span<const std::string_view> images) = 0;
  /// Launches a kernel alone, and returns the seconds that it took.
  virtual double time(const KernelCall& call);
  virtual void synchronise() = 0;
  /// Waits for this queue, and returns released memory to the system.
  virtual void drain() noexcept {}

  /// The same processor, with a CUDA stream for its queue.
  virtual Device& on_stream(void* /*stream*/) { return *this; }
  virtual void* stream() const { return nullptr; }
  /// Makes later work here wait for what `other` has queued so far. The host does not wait.
  virtual void follow(Device& /*other*/) {}

  /// Whether `record` may be called.
  virtual bool records() const { return false; }
  /// Records the work without running it.
  virtual Recording record(const Work& /*work*/) { return {}; }

 protected:
  explicit Device(Backend backend) : backend_(backend) {}

 private:
  Backend backend_;
};

/// The last two throw an UnsupportedError if there is no driver, or no device.
Device& host_device();
Device& cuda_device();
Device& opencl_device();

}  // namespace flambeau
