// The first NVIDIA GPU, with one Device for each stream that it is used on.
#include <array>
#include <map>
#include <mutex>

#include "base/containers.h"
#include "base/error.h"
#include "runtime/devices/cuda_driver.h"
#include "runtime/devices/device.h"

namespace flambeau {
namespace {

constexpr int kOutOfMemory = 2;
/// An invalid image, none for this GPU, invalid PTX, no compiler for PTX, and PTX that is too new.
constexpr std::array kUnsuitableImage{200, 209, 218, 221, 222};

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

  // The driver stages ordinary memory before it returns, but reads pinned memory later.
  void upload(void* to, const void* from, int64_t bytes) override {
    if (bytes <= 0) return;
    const InCudaContext context;
    cu_.check(cu_.upload(to, from, bytes, stream_), "copy to the device");
    synchronise();
  }
  void download(void* to, const void* from, int64_t bytes) override {
    if (bytes <= 0) return;
    const InCudaContext context;
    cu_.check(cu_.download(to, from, bytes, stream_), "copy from the device");
    synchronise();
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
    int status = 0;
    for (const std::string_view image : images) {
      void* module = nullptr;
      status = cu_.load_module(&module, std::string(image).c_str());  // PTX must end in a zero.
      if (status == 0) return std::make_unique<CudaProgram>(module);
      if (!contains(kUnsuitableImage, status)) cu_.check(status, "load the model's code");
    }
    throw UnsupportedError(
        cat("this GPU and its driver cannot run the model's code (CUDA error ", status,
            "): it needs sm_80 or later, and a driver as new as the toolkit that compiled it"));
  }

  void launch(const KernelCall& call) override {
    int64_t first = 0;
    std::vector<void*> arguments;
    const auto pass = [&](const void* value) { arguments.push_back(const_cast<void*>(value)); };
    for (void* const& memory : call.buffers) pass(static_cast<const void*>(&memory));
    for (const int64_t& scalar : call.scalars) pass(&scalar);
    pass(static_cast<const void*>(&call.scratch));
    pass(&first);
    const InCudaContext context;
    for (; first < call.tasks; first += call.workers) {
      cu_.check(cu_.launch(call.kernel, std::min(call.workers, call.tasks - first), 1, 1,
                           call.block_threads, 1, 1, 0, stream_, arguments.data(), nullptr),
                "launch a kernel");
    }
  }

  void synchronise() override {
    const InCudaContext context;
    cu_.check(cu_.synchronise(stream_), "finish its work");
  }

  void drain() noexcept override {
    const InCudaContext context(cu_);
    cu_.synchronise_all();
    cu_.trim_pool(cu_.pool, 0);
  }

  Device& on_stream(void* stream) override { return stream == stream_ ? *this : device_on(stream); }
  void* stream() const override { return stream_; }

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
