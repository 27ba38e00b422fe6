// The device, and its context.
#include <cstdio>

#include "emulator.h"
#include "streams.h"

namespace emulator {
namespace {

thread_local int context_depth = 0;

}  // namespace

Log& log() {
  static Log& all = *new Log;
  return all;
}

CUresult in_context() { return context_depth > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }

extern "C" Counts* emulator_counts() { return &log(); }

}  // namespace emulator

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuGetErrorString(CUresult status, const char** text) {
  *text = status == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal address" : "the emulator refuses";
  return CUDA_SUCCESS;
}
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) {
  *version = 12'080;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetName(char* name, int bytes, CUdevice) {
  std::snprintf(name, bytes, "an emulator on the host");
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED ? 1 : 0;
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext*, CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext) {
  ++emulator::context_depth;
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext*) {
  --emulator::context_depth;
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
