// The device's memory is the host's. Each allocation ends at a page that cannot be touched.
#include "memory.h"

#include <sys/mman.h>

#include <bit>
#include <cstring>
#include <map>
#include <utility>

#include "emulator.h"
#include "streams.h"

namespace emulator {
namespace {

constexpr size_t kPage = 4096, kAlignment = 16;

struct Block {
  size_t bytes;
  bool is_owned = false;  ///< By now, in the order of the streams.
};

struct Memory {
  std::map<char*, Block, std::less<>> blocks;
  /// A stream may have what it has freed again at once.
  std::multimap<std::pair<CUstream, size_t>, char*> freed;
  std::map<const char*, size_t, std::less<>> pinned;
  uint64_t release_threshold = 0;
};

Memory& memory() {
  static Memory& all = *new Memory;
  return all;
}

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
char* address(CUdeviceptr pointer) { return std::bit_cast<char*>(pointer); }

char* new_block(size_t bytes) {
  const size_t pages = round_up(bytes, kPage);
  void* mapped =
      mmap(nullptr, pages + kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  char* end = static_cast<char*>(mapped) + pages;
  mprotect(end, kPage, PROT_NONE);
  memory().blocks.emplace(end - bytes, Block{bytes});
  return end - bytes;
}

bool is_pinned(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  const auto after = memory().pinned.upper_bound(byte);
  return after != memory().pinned.begin() &&
         byte < std::prev(after)->first + std::prev(after)->second;
}

std::function<void()> copying(void* to, const void* from, size_t bytes) {
  return [=] {
    touch(from);
    std::memcpy(to, from, bytes);
  };
}

}  // namespace

uint64_t release_threshold() { return memory().release_threshold; }

void touch(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  const auto after = memory().blocks.upper_bound(byte);
  if (after == memory().blocks.begin()) return;
  const auto& [start, block] = *std::prev(after);
  if (byte < start + block.bytes && !block.is_owned) std::memset(start, 0xFF, block.bytes);
}

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuMemGetInfo(size_t* free, size_t* all) {
  *free = *all = log().free_bytes;
  return in_context();
}
CUresult cuMemPoolCreate(CUmemoryPool*, const CUmemPoolProps* given) {
  static_assert(sizeof *given == 88);
  const bool is_plain = given->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
                        given->handleTypes == CU_MEM_HANDLE_TYPE_NONE &&
                        given->location.type == CU_MEM_LOCATION_TYPE_DEVICE && given->maxSize == 0;
  return is_plain ? in_context() : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void* value) {
  if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return CUDA_ERROR_INVALID_VALUE;
  memory().release_threshold = *static_cast<const cuuint64_t*>(value);
  return CUDA_SUCCESS;
}
CUresult cuMemPoolTrimTo(CUmemoryPool, size_t) {
  const auto held = lock();
  wait_for_all();
  for (const auto& [place, start] : std::exchange(memory().freed, {})) {
    const size_t pages = round_up(place.second, kPage);
    munmap(start + place.second - pages, pages + kPage);
    memory().blocks.erase(start);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* pointer, size_t asked, CUmemoryPool,
                                 CUstream stream) {
  const auto held = lock();
  if (const int status = log().status_of_allocating) return static_cast<CUresult>(status);
  const size_t bytes = round_up(asked, kAlignment);
  const auto used = memory().freed.extract({stream, bytes});
  char* start = used ? used.mapped() : new_block(bytes);
  if (start == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
  *pointer = std::bit_cast<CUdeviceptr>(start);
  log().live.insert(start);
  const auto own = [start] {
    touch(start);
    memory().blocks.at(start).is_owned = true;
  };
  return enqueue(stream, own, /*eager=*/true);
}
CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
  const auto held = lock();
  if (log().frees_on_default_stream) stream = nullptr;
  Block& block = memory().blocks.at(address(pointer));
  log().live.erase(address(pointer));
  memory().freed.emplace(std::pair(stream, block.bytes), address(pointer));
  return enqueue(stream, [&block] { block.is_owned = false; }, /*eager=*/true);
}
CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
  const auto held = lock();
  auto* start = new char[bytes];
  memory().pinned.emplace(start, bytes);
  *pointer = start;
  return in_context();
}

// A copy to or from ordinary memory waits for the stream, as the driver's may.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  const auto held = lock();
  log().uploaded += static_cast<int64_t>(bytes);
  const CUresult status = enqueue(stream, copying(address(to), from, bytes));
  return is_pinned(from) ? status : cuStreamSynchronize(stream);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  const auto held = lock();
  log().downloaded += static_cast<int64_t>(bytes);
  const CUresult status = enqueue(stream, copying(to, address(from), bytes));
  return is_pinned(to) ? status : cuStreamSynchronize(stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  const auto held = lock();
  return enqueue(stream, copying(address(to), address(from), bytes));
}
CUresult cuGraphAddMemcpyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                              size_t count, const CUDA_MEMCPY3D* given, CUcontext) {
  const auto held = lock();
  const CUDA_MEMCPY3D& p = *given;
  const bool is_one_row = p.srcMemoryType == CU_MEMORYTYPE_DEVICE &&
                          p.dstMemoryType == CU_MEMORYTYPE_DEVICE && p.Height * p.Depth == 1;
  if (!is_one_row) return CUDA_ERROR_INVALID_VALUE;
  return add_node(node, graph, {dependencies, count},
                  copying(address(p.dstDevice), address(p.srcDevice), p.WidthInBytes));
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
