// The CPU as a device. Its work is done by the time that each call returns.
#include <sys/mman.h>

#include <cstring>

#include "base/arithmetic.h"
#include "base/containers.h"
#include "base/resources.h"
#include "runtime/devices/device.h"
#include "runtime/devices/executor.h"
#include "runtime/devices/library.h"

namespace flambeau {
namespace {

constexpr size_t kCacheLine = 64, kHugePage = size_t{2} << 20;

void run_tasks(const void* context, int thread, int64_t begin, int64_t end) {
  const auto& call = *static_cast<const KernelCall*>(context);
  const KernelArguments arguments{call.buffers.data(), call.scalars.data(),
                                  static_cast<char*>(call.scratch) + thread * call.scratch_bytes,
                                  math_table()};
  reinterpret_cast<KernelFunction>(call.kernel)(&arguments, call.first_task + begin,
                                                call.first_task + end);
}

class Host : public Device {
 public:
  Host() : Device(Backend::Cpu) {}

  std::string name() const override { return "cpu"; }

  int64_t free_bytes() const override { return usable_memory(); }

  void* allocate(int64_t bytes) override {
    const size_t size = round_up(bytes, kCacheLine);
    void* memory = std::aligned_alloc(kCacheLine, size);
    // Whole huge pages inside a large buffer spare it page faults and TLB misses.
    const auto address = reinterpret_cast<uintptr_t>(memory);
    const size_t skipped = round_up(address, kHugePage) - address;
    if (memory != nullptr && size >= skipped + kHugePage) {
      madvise(static_cast<char*>(memory) + skipped, (size - skipped) / kHugePage * kHugePage,
              MADV_HUGEPAGE);
    }
    return memory;
  }
  void release(void* memory) noexcept override { std::free(memory); }

  void upload(void* to, const void* from, int64_t bytes) override { copy(to, 0, from, 0, bytes); }
  void download(void* to, const void* from, int64_t bytes) override { copy(to, 0, from, 0, bytes); }
  void copy(void* to, int64_t to_offset, const void* from, int64_t from_offset,
            int64_t bytes) override {
    if (bytes <= 0) return;
    std::memcpy(static_cast<char*>(to) + to_offset, static_cast<const char*>(from) + from_offset,
                bytes);
  }

  std::unique_ptr<Program> load(std::span<const std::string_view> images) override {
    return std::make_unique<Library>(images[0]);
  }

  void launch(const KernelCall& call) override {
    if (call.workers == 1) return run_tasks(&call, 0, 0, call.tasks);
    run_in_parallel({run_tasks, &call, call.tasks, static_cast<int>(call.workers)});
  }
  void synchronise() override {}
};

}  // namespace

Device& host_device() {
  static Device& device = *new Host;
  return device;
}

}  // namespace flambeau
