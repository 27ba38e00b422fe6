#include "runtime/devices/cuda_graph.h"

#include <array>

#include "runtime/devices/cuda_driver.h"

namespace flambeau {
namespace {

/// CUDA_KERNEL_NODE_PARAMS_v2.
struct KernelNode {
  void* function;
  std::array<unsigned, 3> blocks, threads;
  unsigned shared_bytes = 0;
  void** arguments;
  std::array<void*, 3> rest{};
};

/// CUDA_MEMCPY3D, for one row of the device's memory.
struct CopyNode {
  struct Side {
    std::array<size_t, 4> position;
    int memory_type = 2;  // CU_MEMORYTYPE_DEVICE
    const void* on_host = nullptr;
    const void* on_device;
    std::array<size_t, 4> rest{};
  };
  Side from, to;
  std::array<size_t, 3> extent;
};

/// Each node depends on the one before it.
class GraphBuilder : public Queue {
 public:
  GraphBuilder() { cu_.check(cu_.create_graph(&graph_, 0), "make a graph"); }
  ~GraphBuilder() override { cu_.destroy_graph(graph_); }

  void launch(const KernelCall& call) override {
    const auto threads = static_cast<unsigned>(call.block_threads);
    for_each_grid(call, [&](unsigned blocks, std::span<void*> arguments) {
      const KernelNode node{.function = call.kernel,
                            .blocks = {blocks, 1, 1},
                            .threads = {threads, 1, 1},
                            .arguments = arguments.data()};
      append(cu_.add_kernel_node, &node);
    });
  }

  void copy(void* to, int64_t to_offset, const void* from, int64_t from_offset,
            int64_t bytes) override {
    if (bytes <= 0) return;
    const CopyNode node{.from = {.on_device = static_cast<const char*>(from) + from_offset},
                        .to = {.on_device = static_cast<char*>(to) + to_offset},
                        .extent = {static_cast<size_t>(bytes), 1, 1}};
    append(cu_.add_copy_node, &node, cu_.context);
  }

  void* instantiate() const {
    void* instance = nullptr;
    cu_.check(cu_.instantiate(&instance, graph_, 0), "prepare a graph");
    return instance;
  }

 private:
  void append(auto* add_node, auto... description) {
    void* const before = last_;
    const size_t dependencies = before == nullptr ? 0 : 1;
    cu_.check(add_node(&last_, graph_, &before, dependencies, description...), "add to a graph");
  }

  const CudaDriver& cu_ = CudaDriver::get();
  void* graph_ = nullptr;
  void* last_ = nullptr;
};

}  // namespace

Recording record_cuda_graph(const Work& work) {
  const CudaDriver& cu = CudaDriver::get();
  const InCudaContext context;
  GraphBuilder builder;
  work(builder);
  const std::shared_ptr<void> instance(builder.instantiate(), [&cu](void* unused) {
    const InCudaContext current(cu);
    cu.destroy_instance(unused);  // The driver lets its launches finish.
  });
  return [&cu, instance](void* stream) {
    const InCudaContext current(cu);
    cu.check(cu.launch_instance(instance.get(), stream), "launch a graph");
  };
}

}  // namespace flambeau
