#include <cuda.h>

#include <bit>
#include <cstdlib>
#include <cstring>

#include "mock.h"

namespace {

thread_local int context_depth = 0;

CUresult in_context() { return context_depth > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }

CUresult on(CUstream stream) {
  mock_log().streams.insert(stream);
  return in_context();
}

void* address(CUdeviceptr pointer) { return std::bit_cast<void*>(pointer); }

}  // namespace

MockLog& mock_log() {
  static MockLog log;
  return log;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the mock refuses";
  return CUDA_SUCCESS;
}
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
// NVRTC asks, to reach the driver's cache.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext*, CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext) {
  ++context_depth;
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext*) {
  --context_depth;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetDefaultMemPool(CUmemoryPool*, CUdevice) { return CUDA_SUCCESS; }
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void*) {
  return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAllocAsync(CUdeviceptr* memory, size_t bytes, CUstream stream) {
  *memory = std::bit_cast<CUdeviceptr>(*mock_log().live.insert(std::calloc(bytes, 1)).first);
  return on(stream);
}
CUresult cuMemFreeAsync(CUdeviceptr memory, CUstream stream) {
  mock_log().live.erase(address(memory));
  std::free(address(memory));
  return on(stream);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  mock_log().uploaded += bytes;
  std::memcpy(address(to), from, bytes);
  return on(stream);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  mock_log().downloaded += bytes;
  std::memcpy(to, address(from), bytes);
  return on(stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  std::memcpy(address(to), address(from), bytes);
  return on(stream);
}

// It is a GPU newer than any that there is a cubin for.
CUresult cuModuleLoadData(CUmodule*, const void* image) {
  if (std::strstr(static_cast<const char*>(image), ".target sm_80") != nullptr) return in_context();
  ++mock_log().refused_images;
  return CUDA_ERROR_NO_BINARY_FOR_GPU;
}
CUresult cuModuleUnload(CUmodule) { return in_context(); }
CUresult cuModuleGetFunction(CUfunction*, CUmodule, const char*) { return in_context(); }
CUresult cuLaunchKernel(CUfunction, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                        unsigned, unsigned, CUstream stream, void** arguments, void**) {
  mock_log().first_arguments.push_back(*static_cast<void**>(arguments[0]));
  return blocks == 0 || threads == 0 || threads > 1024 ? CUDA_ERROR_INVALID_VALUE : on(stream);
}
CUresult cuStreamSynchronize(CUstream stream) { return on(stream); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
