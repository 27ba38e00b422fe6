// An OpenCL 1.2 device, with one queue for the process.
#include <atomic>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "runtime/devices/device.h"
#include "runtime/devices/opencl_driver.h"

namespace flambeau {
namespace {

void check(cl_int status, const char* action) {
  if (status != CL_SUCCESS) throw Error(cat("OpenCL failed to ", action, ", with error ", status));
}

class OpenClProgram : public Program {
 public:
  OpenClProgram(const OpenClDriver& cl, cl_program program) : cl_(cl), program_(program) {}
  ~OpenClProgram() override {
    for (cl_kernel kernel : kernels_) cl_.release_kernel(kernel);
    cl_.release_program(program_);
  }

  void* find(const char* name) override {
    cl_int status = CL_SUCCESS;
    cl_kernel kernel = cl_.create_kernel(program_, name, &status);
    check(status, "find a kernel");
    return kernels_.emplace_back(kernel);
  }

 private:
  const OpenClDriver& cl_;
  cl_program program_;
  std::vector<cl_kernel> kernels_;
};

class OpenCl : public Device {
 public:
  OpenCl() : Device(Backend::OpenCl), device_(choose_opencl_device(cl_)) {
    cl_int status = CL_SUCCESS;
    context_ = cl_.create_context(nullptr, 1, &device_.id, nullptr, nullptr, &status);
    check(status, "make a context");
    queue_ = cl_.create_queue(context_, device_.id, 0, &status);
    check(status, "make a queue");
  }

  std::string name() const override { return device_.name; }
  bool has_float64() const override { return device_.has_float64; }

  // OpenCL does not report free memory, so this subtracts only our own buffers from the total.
  int64_t free_bytes() const override {
    const int64_t left = static_cast<int64_t>(device_.memory_bytes) - allocated_bytes_;
    return device_.is_gpu ? left : std::min(left, host_device().free_bytes());
  }

  void* allocate(int64_t bytes) override {
    cl_mem made = cl_.create_buffer(context_, CL_MEM_READ_WRITE, bytes, nullptr, nullptr);
    if (made == nullptr && std::cmp_greater(bytes, device_.largest_buffer)) {
      throw UnsupportedError(cat("a tensor needs ", bytes, " bytes, but one buffer of ",
                                 device_.name, " holds at most ", device_.largest_buffer));
    }
    if (made != nullptr) allocated_bytes_ += bytes;
    return made;
  }
  void release(void* memory) noexcept override {
    size_t bytes = 0;
    cl_.get_buffer_info(buffer(memory), CL_MEM_SIZE, sizeof bytes, &bytes, nullptr);
    allocated_bytes_ -= static_cast<int64_t>(bytes);
    cl_.release_buffer(buffer(memory));
  }

  void upload(void* to, const void* from, int64_t bytes) override {
    if (bytes <= 0) return;
    check(cl_.write_buffer(queue_, buffer(to), CL_TRUE, 0, bytes, from, 0, nullptr, nullptr),
          "copy to the device");
  }
  void download(void* to, const void* from, int64_t bytes) override {
    if (bytes <= 0) return;
    check(cl_.read_buffer(queue_, buffer(from), CL_TRUE, 0, bytes, to, 0, nullptr, nullptr),
          "copy from the device");
  }
  void copy(void* to, int64_t to_offset, const void* from, int64_t from_offset,
            int64_t bytes) override {
    if (bytes <= 0) return;
    check(cl_.copy_buffer(queue_, buffer(from), buffer(to), from_offset, to_offset, bytes, 0,
                          nullptr, nullptr),
          "copy on the device");
  }

  std::unique_ptr<Program> load(std::span<const std::string_view> images) override {
    const size_t which = device_.has_float64 ? 0 : 1;
    if (which == images.size()) {
      throw UnsupportedError(cat(device_.name,
                                 " has no float64, and the model has no code that does without; "
                                 "compile it with this release, and leave out igamma"));
    }
    const char* source = images[which].data();
    const size_t size = images[which].size();
    cl_int status = CL_SUCCESS;
    cl_program program = cl_.create_program(context_, 1, &source, &size, &status);
    check(status, "read the model's code");
    auto loaded = std::make_unique<OpenClProgram>(cl_, program);
    const std::string options =
        cat("-w", device_.divides_exactly ? " -cl-fp32-correctly-rounded-divide-sqrt" : "",
            device_.has_float64 ? "" : " -cl-single-precision-constant");
    if (cl_.build_program(program, 1, &device_.id, options.c_str(), nullptr, nullptr) !=
        CL_SUCCESS) {
      throw Error("the OpenCL driver cannot compile the model's code:\n" + build_log(program));
    }
    return loaded;
  }

  void launch(const KernelCall& call) override {
    const std::scoped_lock lock(arguments_mutex_);
    auto* kernel = static_cast<cl_kernel>(call.kernel);
    for_each_grid(call, [&](unsigned blocks, std::span<void*> arguments) {
      for (cl_uint i = 0; i < arguments.size(); ++i) {
        check(cl_.set_argument(kernel, i, sizeof(int64_t), arguments[i]), "pass an argument");
      }
      const size_t block = call.block_threads, all = block * blocks;
      const cl_int status =
          cl_.enqueue(queue_, kernel, 1, nullptr, &all, &block, 0, nullptr, nullptr);
      // Some drivers accept more arguments than they report, so the limit only explains a failure.
      const uint64_t most = device_.most_argument_bytes / sizeof(int64_t);
      if (status != CL_SUCCESS && arguments.size() > most) {
        throw UnsupportedError(cat("a kernel has ", arguments.size(),
                                   " tensors and sizes for arguments, but ", device_.name,
                                   " takes ", most));
      }
      check(status, "launch a kernel");
    });
  }
  void synchronise() override { check(cl_.finish(queue_), "finish its work"); }

 private:
  static cl_mem buffer(const void* handle) {
    return static_cast<cl_mem>(const_cast<void*>(handle));
  }

  std::string build_log(cl_program program) const {
    size_t size = 0;
    cl_.get_build_info(program, device_.id, CL_PROGRAM_BUILD_LOG, 0, nullptr, &size);
    std::string log(size, ' ');
    cl_.get_build_info(program, device_.id, CL_PROGRAM_BUILD_LOG, size, log.data(), nullptr);
    return log;
  }

  OpenClDriver cl_;
  OpenClDevice device_;
  cl_context context_ = nullptr;
  cl_command_queue queue_ = nullptr;
  std::atomic<int64_t> allocated_bytes_ = 0;
  std::mutex arguments_mutex_;  ///< Held from setting a kernel's arguments until it is enqueued.
};

}  // namespace

Device& opencl_device() {
  static Device& device = *new OpenCl;
  return device;
}

}  // namespace flambeau
