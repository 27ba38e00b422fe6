#include "runtime/devices/cuda_driver.h"

#include <cstdint>

#include "base/error.h"

namespace flambeau {
namespace {

constexpr int kReleaseThreshold = 4;  // CU_MEMPOOL_ATTR_RELEASE_THRESHOLD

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
  void *primary = nullptr, *pool = nullptr;
  check(get_device(&device, 0), "find a device");
  check(retain_context(&primary, device), "make a context");
  // Otherwise the memory of freed outputs would go back to the system at each wait.
  uint64_t kept_bytes = uint64_t{1} << 30;
  check(default_pool(&pool, device), "find its pool of memory");
  check(set_pool_attribute(pool, kReleaseThreshold, &kept_bytes), "set up its pool of memory");
  return primary;
}

}  // namespace flambeau
