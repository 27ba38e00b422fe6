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
CUresult cuGetErrorString(CUresult status, const char** text) {
  *text = status == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal address" : "the mock refuses";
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
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED ? 1 : 0;
  return CUDA_SUCCESS;
}
CUresult cuMemPoolCreate(CUmemoryPool*, const CUmemPoolProps* given) {
  static_assert(sizeof *given == 88);
  const bool is_plain = given->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
                        given->handleTypes == CU_MEM_HANDLE_TYPE_NONE &&
                        given->location.type == CU_MEM_LOCATION_TYPE_DEVICE && given->maxSize == 0;
  return is_plain ? in_context() : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemPoolTrimTo(CUmemoryPool, size_t) { return CUDA_SUCCESS; }
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void*) {
  return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* memory, size_t bytes, CUmemoryPool, CUstream stream) {
  if (const int status = mock_log().status_of_allocating) return static_cast<CUresult>(status);
  *memory = std::bit_cast<CUdeviceptr>(*mock_log().live.insert(std::calloc(bytes, 1)).first);
  return on(stream);
}
CUresult cuMemFreeAsync(CUdeviceptr memory, CUstream stream) {
  if (mock_log().busy.size() > mock_log().busy.count(stream)) ++mock_log().unordered_frees;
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
  if (const int status = mock_log().status_of_loading) return static_cast<CUresult>(status);
  if (std::strstr(static_cast<const char*>(image), ".target sm_80") != nullptr) return in_context();
  ++mock_log().refused_images;
  return CUDA_ERROR_NO_BINARY_FOR_GPU;
}
CUresult cuModuleUnload(CUmodule) { return in_context(); }
CUresult cuModuleGetFunction(CUfunction*, CUmodule, const char*) { return in_context(); }
CUresult cuLaunchKernel(CUfunction, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                        unsigned, unsigned, CUstream stream, void** arguments, void**) {
  mock_log().busy.insert(stream);
  mock_log().first_arguments.push_back(*static_cast<void**>(arguments[0]));
  return blocks == 0 || threads == 0 || threads > 1024 ? CUDA_ERROR_INVALID_VALUE : on(stream);
}
CUresult cuStreamSynchronize(CUstream stream) {
  mock_log().busy.erase(stream);
  return on(stream);
}
CUresult cuCtxSynchronize() {
  mock_log().busy.clear();
  return in_context();
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
