// The first NVIDIA GPU, with one Device for each stream that it is used on.
#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "base/containers.h"
#include "base/error.h"
#include "runtime/devices/cuda_graph.h"
#include "runtime/devices/cuda_staging.h"
#include "runtime/devices/device.h"

namespace flambeau {
namespace {

constexpr int kOutOfMemory = 2;
/// The error codes for: an invalid image, no binary for this GPU, invalid PTX, no JIT compiler, PTX
/// that is too new, and an invalid source.
constexpr std::array kUnsuitableImage{200, 209, 218, 221, 222, 300};

/// A larger upload waits for the stream, since staging it would copy it twice.
constexpr int64_t kMostStagedBytes = StagingBuffer::kBytes * StagingBuffer::kBuffersInPool / 4;

Device& device_on(void* stream);

class CudaProgram : public Program {
 public:
  explicit CudaProgram(void* module) : module_(module) {}
  ~CudaProgram() override {
    const InCudaContext context(cu_);
    cu_.unload_module(module_);
  }

  void* find(const char* name) override {
    const InCudaContext context;
    void* function = nullptr;
    cu_.check(cu_.find_function(&function, module_, name), "find a kernel");
    return function;
  }

 private:
  const CudaDriver& cu_ = CudaDriver::get();
  void* module_;
};

class Cuda : public Device {
 public:
  explicit Cuda(void* stream) : Device(Backend::Cuda), stream_(stream) {}

  std::string name() const override {
    std::array<char, 256> text{};
    cu_.check(cu_.get_name(text.data(), text.size(), 0), "describe its device");
    return text.data();
  }

  int64_t free_bytes() const override {
    const InCudaContext context;
    size_t free = 0, all = 0;
    cu_.check(cu_.get_memory(&free, &all), "describe its memory");
    return static_cast<int64_t>(free);
  }

  void* allocate(int64_t bytes) override {
    const InCudaContext context;
    void* memory = nullptr;
    const int status = cu_.allocate(&memory, bytes, cu_.pool, stream_);
    if (status == kOutOfMemory) return nullptr;
    cu_.check(status, "allocate memory");  // An earlier kernel's fault may show here.
    return memory;
  }
  void release(void* memory) noexcept override {
    const InCudaContext context(cu_);
    cu_.release(memory, stream_);
  }

  void upload(void* to, const void* from, int64_t bytes) override {
    const InCudaContext context;
    if (bytes > kMostStagedBytes) {
      cu_.check(cu_.upload(to, from, bytes, stream_), "copy to the device");
      return synchronise();  // The driver reads pinned memory asynchronously.
    }
    for (int64_t done = 0; done < bytes; done += StagingBuffer::kBytes) {
      const StagingBuffer buffer(stream_);
      const int64_t piece = std::min(bytes - done, StagingBuffer::kBytes);
      std::memcpy(buffer.data(), static_cast<const char*>(from) + done, piece);
      cu_.check(cu_.upload(static_cast<char*>(to) + done, buffer.data(), piece, stream_),
                "copy to the device");
    }
  }
  void download(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0) download_all({{{to, from, bytes}}});
  }
  // A copy to pageable memory blocks, so small copies are staged and the others come last.
  void download_all(std::span<const Download> downloads) override {
    const InCudaContext context;
    const StagingBuffer buffer(stream_);
    const auto start = [&](void* to, const Download& each) {
      if (each.bytes <= 0) return;
      cu_.check(cu_.download(to, each.from, each.bytes, stream_), "copy from the device");
    };
    std::vector<Download> staged, direct;
    int64_t used = 0;
    for (const Download& each : downloads) {
      if (each.bytes <= 0 || used + each.bytes > StagingBuffer::kBytes) {
        direct.push_back(each);
        continue;
      }
      start(buffer.data() + used, each);
      staged.push_back({each.to, buffer.data() + used, each.bytes});
      used += each.bytes;
    }
    for (const Download& each : direct) start(each.to, each);
    synchronise();
    for (const auto& [to, from, bytes] : staged) std::memcpy(to, from, bytes);
  }
  void copy(void* to, int64_t to_offset, const void* from, int64_t from_offset,
            int64_t bytes) override {
    if (bytes <= 0) return;
    const InCudaContext context;
    cu_.check(cu_.copy(static_cast<char*>(to) + to_offset,
                       static_cast<const char*>(from) + from_offset, bytes, stream_),
              "copy on the device");
  }

  std::unique_ptr<Program> load(std::span<const std::string_view> images) override {
    const InCudaContext context;
    // Drivers differ in how they refuse another GPU's image, so no failure ends the search.
    int status = 0, other_failure = 0;
    for (const std::string_view image : images) {
      void* module = nullptr;
      status = cu_.load_module(&module, std::string(image).c_str());  // Null-terminates PTX.
      if (status == 0) return std::make_unique<CudaProgram>(module);
      if (!contains(kUnsuitableImage, status)) other_failure = status;
    }
    cu_.check(other_failure, "load the model's code");
    throw UnsupportedError(
        cat("this GPU and its driver cannot run the model's code (CUDA error ", status,
            "): it needs sm_80 or later, and a driver as new as the toolkit that compiled it"));
  }

  void launch(const KernelCall& call) override {
    const InCudaContext context;
    for_each_grid(call, [&](unsigned blocks, std::span<void*> arguments) {
      cu_.check(cu_.launch(call.kernel, blocks, 1, 1, call.block_threads, 1, 1, 0, stream_,
                           arguments.data(), nullptr),
                "launch a kernel");
    });
  }

  double time(const KernelCall& call) override {
    const InCudaContext context;
    const CudaEvent start(/*keeps_time=*/true), end(/*keeps_time=*/true);
    start.record(stream_);
    launch(call);
    end.record(stream_);
    end.synchronise();
    float milliseconds = 0;
    cu_.check(cu_.time_events(&milliseconds, start.get(), end.get()), "time a kernel");
    return milliseconds / 1e3;
  }

  void synchronise() override {
    const InCudaContext context;
    cu_.check(cu_.synchronise(stream_), "finish its work");
  }

  void drain() noexcept override {
    const InCudaContext context(cu_);
    cu_.synchronise(stream_);
    cu_.trim_pool(cu_.pool, 0);
  }

  Device& on_stream(void* stream) override {
    const InCudaContext context;
    int status = 0;
    cu_.check(cu_.is_capturing(stream, &status), "use the stream");
    if (status != 0) {
      throw UnsupportedError(
          "a model cannot be called while its stream is being captured, as by torch.cuda.graph; "
          "it replays CUDA graphs of its own");
    }
    return stream == stream_ ? *this : device_on(stream);
  }
  void* stream() const override { return stream_; }

  void follow(Device& other) override {
    const InCudaContext context;
    const CudaEvent event;
    event.record(other.stream());
    cu_.check(cu_.wait_for_event(stream_, event.get(), 0), "order two streams");
  }

  bool records() const override { return true; }
  Recording record(const Work& work) override { return record_cuda_graph(work); }

 private:
  const CudaDriver& cu_ = CudaDriver::get();
  void* stream_;
};

Device& device_on(void* stream) {
  static std::mutex mutex;
  static auto& devices = *new std::map<void*, Cuda>;
  const std::scoped_lock lock(mutex);
  return devices.try_emplace(stream, stream).first->second;
}

}  // namespace

Device& cuda_device() { return device_on(nullptr); }

}  // namespace flambeau
