#include "runtime/devices/cuda_driver.h"

#include <array>
#include <cstdint>

#include "base/error.h"

namespace flambeau {
namespace {

constexpr int kReleaseThreshold = 4;        // CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
constexpr int kMemoryPoolsSupported = 115;  // CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
constexpr unsigned kDisableTiming = 2;      // CU_EVENT_DISABLE_TIMING

/// CUmemPoolProps, for plain memory of the first device.
struct PoolProperties {
  int allocation_type = 1, handle_types = 0, location_type = 1, location = 0;
  std::array<uint64_t, 9> rest{};
};

std::string describe(const CudaDriver& driver, int status) {
  const char* text = nullptr;
  driver.error_string(status, &text);
  return text == nullptr ? cat("error ", status) : text;
}

}  // namespace

const CudaDriver& CudaDriver::get() {
  static const CudaDriver& driver = *new CudaDriver;
  return driver;
}

void CudaDriver::check(int status, const char* action) const {
  if (status != 0) throw Error(cat("CUDA failed to ", action, ": ", describe(*this, status)));
}

void* CudaDriver::open_first_device() const {
  if (const int status = init(0)) {
    throw UnsupportedError("there is no CUDA device to use: " + describe(*this, status));
  }
  int device = 0;
  int has_pools = 0;
  void* primary = nullptr;
  check(get_device(&device, 0), "find a device");
  check(get_attribute(&has_pools, kMemoryPoolsSupported, device), "describe its device");
  if (has_pools == 0) {
    throw UnsupportedError(
        "this CUDA device has no stream-ordered memory pools, which a model needs");
  }
  check(retain_context(&primary, device), "make a context");
  return primary;
}

void* CudaDriver::make_pool() const {
  const InCudaContext current(*this);
  const PoolProperties properties;
  void* made = nullptr;
  check(create_pool(&made, &properties), "make a pool of memory");
  // Never release memory implicitly. The threshold counts the weights too, and beyond it freed
  // outputs would go back to the system at each synchronisation.
  uint64_t kept_bytes = UINT64_MAX;
  check(set_pool_attribute(made, kReleaseThreshold, &kept_bytes), "set up its pool of memory");
  return made;
}

CudaEvent::CudaEvent(bool keeps_time) {
  cu_.check(cu_.create_event(&handle_, keeps_time ? 0 : kDisableTiming), "make an event");
}

}  // namespace flambeau
