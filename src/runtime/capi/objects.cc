// The C API of objects and the paged cache.
#include "runtime/capi/c_api.h"
#include "runtime/kv_cache/paged_cache.h"

using flambeau::attempt;
using flambeau::BlockAllocator;
using flambeau::non_null;
using flambeau::ObjectRef;
using flambeau::PagedCache;

namespace {

template <class Action>
FlambeauStatus with_allocator(FlambeauObject* cache, Action action) {
  return attempt(
      [&] { action(PagedCache::Lock(ObjectRef(non_null(cache, "cache"))).allocator()); });
}

}  // namespace

void flambeau_object_retain(FlambeauObject* object) { ObjectRef(object).release(); }

void flambeau_object_release(FlambeauObject* object) { ObjectRef::adopt(object); }

FlambeauStatus flambeau_cache_create(const FlambeauCacheSettings* settings,
                                     FlambeauObject** cache) {
  return attempt([&] {
    const FlambeauCacheSettings& s = *non_null(settings, "settings");
    FlambeauObject*& result = *non_null(cache, "cache");
    const auto dtype = s.is_float16 != 0 ? flambeau::DType::F16 : flambeau::DType::F32;
    result = ObjectRef::make<PagedCache>(
                 PagedCache::Settings{s.layers, s.heads, s.width, s.pages, s.window, dtype})
                 .release();
  });
}

FlambeauStatus flambeau_cache_add(FlambeauObject* cache, int64_t* sequence) {
  return with_allocator(cache, [&](BlockAllocator& allocator) {
    int64_t& result = *non_null(sequence, "sequence");
    result = allocator.add();
  });
}

FlambeauStatus flambeau_cache_fork(FlambeauObject* cache, int64_t parent, int64_t* sequence) {
  return with_allocator(cache, [&](BlockAllocator& allocator) {
    int64_t& result = *non_null(sequence, "sequence");
    result = allocator.fork(parent);
  });
}

FlambeauStatus flambeau_cache_remove(FlambeauObject* cache, int64_t sequence) {
  return with_allocator(cache, [&](BlockAllocator& allocator) { allocator.remove(sequence); });
}

FlambeauStatus flambeau_cache_roll_back(FlambeauObject* cache, int64_t sequence, int64_t tokens) {
  return with_allocator(cache,
                        [&](BlockAllocator& allocator) { allocator.roll_back(sequence, tokens); });
}

FlambeauStatus flambeau_cache_length(FlambeauObject* cache, int64_t sequence, int64_t* tokens) {
  return with_allocator(cache, [&](BlockAllocator& allocator) {
    *non_null(tokens, "tokens") = allocator.at(sequence).length;
  });
}

FlambeauStatus flambeau_cache_free_pages(FlambeauObject* cache, int64_t* pages) {
  return with_allocator(cache, [&](BlockAllocator& allocator) {
    *non_null(pages, "pages") = allocator.free_pages();
  });
}
