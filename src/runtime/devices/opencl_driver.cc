#include "runtime/devices/opencl_driver.h"

#include <array>
#include <cstdlib>

#include "base/containers.h"
#include "base/error.h"

namespace flambeau {
namespace {

/// The largest work-group that our kernels may use.
constexpr uint64_t kNeededThreads = 256;

OpenClDevice describe_device(const OpenClDriver& cl, cl_device_id id) {
  const auto number = [&](cl_device_info which) {
    uint64_t answer = 0;
    cl.get_device_info(id, which, sizeof answer, &answer, nullptr);
    return answer;
  };
  std::array<char, 1024> name{};
  cl.get_device_info(id, CL_DEVICE_NAME, name.size() - 1, name.data(), nullptr);
  return {.id = id,
          .name = name.data(),
          .is_gpu = (number(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU) != 0,
          .has_float64 = number(CL_DEVICE_DOUBLE_FP_CONFIG) != 0,
          .divides_exactly =
              (number(CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0,
          .most_threads = number(CL_DEVICE_MAX_WORK_GROUP_SIZE),
          .most_argument_bytes = number(CL_DEVICE_MAX_PARAMETER_SIZE),
          .largest_buffer = number(CL_DEVICE_MAX_MEM_ALLOC_SIZE),
          .memory_bytes = number(CL_DEVICE_GLOBAL_MEM_SIZE)};
}

/// The GPUs come first.
std::vector<OpenClDevice> all_devices(const OpenClDriver& cl) {
  constexpr cl_uint kMost = 64;
  std::vector<OpenClDevice> gpus, others;
  std::vector<cl_platform_id> platforms(kMost);
  cl_uint count = 0;
  if (cl.get_platforms(kMost, platforms.data(), &count) != CL_SUCCESS) count = 0;
  platforms.resize(std::min(count, kMost));
  for (cl_platform_id platform : platforms) {
    std::vector<cl_device_id> ids(kMost);
    if (cl.get_devices(platform, CL_DEVICE_TYPE_ALL, kMost, ids.data(), &count) != CL_SUCCESS) {
      continue;
    }
    for (cl_uint i = 0; i < std::min(count, kMost); ++i) {
      OpenClDevice device = describe_device(cl, ids[i]);
      (device.is_gpu ? gpus : others).push_back(std::move(device));
    }
  }
  return joined(gpus, others);
}

}  // namespace

OpenClDevice choose_opencl_device(const OpenClDriver& cl) {
  const std::vector<OpenClDevice> all = all_devices(cl);
  if (all.empty()) {
    throw UnsupportedError("there is no OpenCL device; install a driver for your GPU, or PoCL");
  }
  const char* setting = std::getenv("FLAMBEAU_OPENCL_DEVICE");
  const std::string wanted = setting == nullptr || *setting == '\0' ? "0" : setting;
  const bool is_number = wanted.find_first_not_of("0123456789") == std::string::npos;
  const Ints numbers = sequence(0, std::ssize(all));
  const std::string advice =
      cat("; set FLAMBEAU_OPENCL_DEVICE to the number, or a part of the name, of one of these:\n",
          join(numbers, "\n", [&](int64_t i) { return cat("  ", i, "  ", all[i].name); }));
  const auto found = std::ranges::find_if(numbers, [&](int64_t i) {
    return is_number ? cat(i) == wanted : all[i].name.find(wanted) != std::string::npos;
  });
  if (found == numbers.end()) {
    throw UnsupportedError(cat("there is no OpenCL device '", wanted, "'", advice));
  }
  const OpenClDevice& chosen = all[*found];
  if (chosen.most_threads < kNeededThreads) {
    throw UnsupportedError(cat(chosen.name, " takes groups of ", chosen.most_threads,
                               " threads, and models need ", kNeededThreads, advice));
  }
  return chosen;
}

}  // namespace flambeau
