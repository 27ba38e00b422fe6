// An OpenCL 1.2 device, with one queue for the process.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <array>
#include <mutex>

#include "base/error.h"
#include "base/shared_library.h"
#include "runtime/devices/device.h"

namespace flambeau {
namespace {

struct Driver {
  SharedLibrary library{{"libOpenCL.so.1"}, "a model for opencl needs an OpenCL driver"};

  decltype(clGetPlatformIDs)* get_platforms = library["clGetPlatformIDs"];
  decltype(clGetDeviceIDs)* get_devices = library["clGetDeviceIDs"];
  decltype(clGetDeviceInfo)* get_device_info = library["clGetDeviceInfo"];
  decltype(clCreateContext)* create_context = library["clCreateContext"];
  decltype(clCreateCommandQueue)* create_queue = library["clCreateCommandQueue"];
  decltype(clCreateBuffer)* create_buffer = library["clCreateBuffer"];
  decltype(clReleaseMemObject)* release_buffer = library["clReleaseMemObject"];
  decltype(clEnqueueWriteBuffer)* write_buffer = library["clEnqueueWriteBuffer"];
  decltype(clEnqueueReadBuffer)* read_buffer = library["clEnqueueReadBuffer"];
  decltype(clEnqueueCopyBuffer)* copy_buffer = library["clEnqueueCopyBuffer"];
  decltype(clCreateProgramWithSource)* create_program = library["clCreateProgramWithSource"];
  decltype(clBuildProgram)* build_program = library["clBuildProgram"];
  decltype(clGetProgramBuildInfo)* get_build_info = library["clGetProgramBuildInfo"];
  decltype(clReleaseProgram)* release_program = library["clReleaseProgram"];
  decltype(clCreateKernel)* create_kernel = library["clCreateKernel"];
  decltype(clReleaseKernel)* release_kernel = library["clReleaseKernel"];
  decltype(clSetKernelArg)* set_argument = library["clSetKernelArg"];
  decltype(clEnqueueNDRangeKernel)* enqueue = library["clEnqueueNDRangeKernel"];
  decltype(clFinish)* finish = library["clFinish"];
};

void check(cl_int status, const char* action) {
  if (status != CL_SUCCESS) throw Error(cat("OpenCL failed to ", action, ", with error ", status));
}

class OpenClProgram : public Program {
 public:
  OpenClProgram(const Driver& cl, cl_program program) : cl_(cl), program_(program) {}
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
  const Driver& cl_;
  cl_program program_;
  std::vector<cl_kernel> kernels_;
};

class OpenCl : public Device {
 public:
  OpenCl() : Device(Backend::OpenCl), device_(choose_device()) {
    cl_int status = CL_SUCCESS;
    context_ = cl_.create_context(nullptr, 1, &device_, nullptr, nullptr, &status);
    check(status, "make a context");
    queue_ = cl_.create_queue(context_, device_, 0, &status);
    check(status, "make a queue");
  }

  std::string name() const override { return "opencl"; }

  void* allocate(int64_t bytes) override {
    return cl_.create_buffer(context_, CL_MEM_READ_WRITE, bytes, nullptr, nullptr);
  }
  void release(void* memory) noexcept override { cl_.release_buffer(buffer(memory)); }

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
    const char* source = images[0].data();
    const size_t size = images[0].size();
    cl_int status = CL_SUCCESS;
    cl_program program = cl_.create_program(context_, 1, &source, &size, &status);
    check(status, "read the model's code");
    auto loaded = std::make_unique<OpenClProgram>(cl_, program);
    const bool divides_exactly =
        (features(device_, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0;
    const char* options = divides_exactly ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w";
    if (cl_.build_program(program, 1, &device_, options, nullptr, nullptr) != CL_SUCCESS) {
      throw Error("the OpenCL driver cannot compile the model's code:\n" + build_log(program));
    }
    return loaded;
  }

  void launch(const KernelCall& call) override {
    const std::scoped_lock lock(arguments_mutex_);
    auto* kernel = static_cast<cl_kernel>(call.kernel);
    cl_uint position = 0;
    const auto pass = [&](const void* value) {
      check(cl_.set_argument(kernel, position++, sizeof(int64_t), value), "pass an argument");
    };
    for (int64_t first = 0; first < call.tasks; first += call.workers, position = 0) {
      for (void* const& memory : call.buffers) pass(static_cast<const void*>(&memory));
      for (const int64_t& scalar : call.scalars) pass(&scalar);
      pass(static_cast<const void*>(&call.scratch));
      pass(&first);
      const size_t block = call.block_threads,
                   all = block * std::min(call.workers, call.tasks - first);
      check(cl_.enqueue(queue_, kernel, 1, nullptr, &all, &block, 0, nullptr, nullptr),
            "launch a kernel");
    }
  }
  void synchronise() override { check(cl_.finish(queue_), "finish its work"); }

 private:
  static cl_mem buffer(const void* handle) {
    return static_cast<cl_mem>(const_cast<void*>(handle));
  }

  cl_bitfield features(cl_device_id device, cl_device_info which) const {
    cl_bitfield bits = 0;
    cl_.get_device_info(device, which, sizeof bits, &bits, nullptr);
    return bits;
  }

  /// The first GPU, or else the first device. Long sums need float64.
  cl_device_id choose_device() const {
    constexpr cl_uint kMost = 16;
    std::vector<cl_platform_id> platforms(kMost);
    cl_uint count = 0;
    if (cl_.get_platforms(kMost, platforms.data(), &count) != CL_SUCCESS) count = 0;
    platforms.resize(std::min(count, kMost));
    for (const cl_device_type type :
         std::array<cl_device_type, 2>{CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ALL}) {
      for (cl_platform_id platform : platforms) {
        std::vector<cl_device_id> devices(kMost);
        if (cl_.get_devices(platform, type, kMost, devices.data(), &count) != CL_SUCCESS) continue;
        devices.resize(std::min(count, kMost));
        for (cl_device_id device : devices) {
          if (features(device, CL_DEVICE_DOUBLE_FP_CONFIG) != 0) return device;
        }
      }
    }
    throw UnsupportedError(
        "there is no OpenCL device with float64; install a driver for your GPU, or PoCL");
  }

  std::string build_log(cl_program program) const {
    size_t size = 0;
    cl_.get_build_info(program, device_, CL_PROGRAM_BUILD_LOG, 0, nullptr, &size);
    std::string log(size, ' ');
    cl_.get_build_info(program, device_, CL_PROGRAM_BUILD_LOG, size, log.data(), nullptr);
    return log;
  }

  Driver cl_;
  cl_device_id device_;
  cl_context context_ = nullptr;
  cl_command_queue queue_ = nullptr;
  std::mutex arguments_mutex_;  ///< A kernel holds its arguments until it is in the queue.
};

}  // namespace

Device& opencl_device() {
  static Device& device = *new OpenCl;
  return device;
}

}  // namespace flambeau
