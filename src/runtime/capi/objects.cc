// The C API of objects and the paged cache.
#include "runtime/capi/c_api.h"
#include "runtime/kv_cache/paged_cache.h"

using flambeau::attempt;
using flambeau::non_null;
using flambeau::ObjectRef;
using flambeau::PagedCache;

namespace {

using Cache = const PagedCache::Lock&;

template <class Action>
FlambeauStatus with_lock(FlambeauObject* cache, Action action) {
  return attempt([&] { action(PagedCache::Lock(ObjectRef(non_null(cache, "cache")))); });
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
    result = PagedCache::make(s.layers, {{}, s.heads, s.width, s.window, dtype, s.pages}).release();
  });
}

FlambeauStatus flambeau_cache_add(FlambeauObject* cache, int64_t* sequence) {
  return with_lock(cache, [&](Cache locked) {
    int64_t& result = *non_null(sequence, "sequence");
    result = locked.add();
  });
}

FlambeauStatus flambeau_cache_fork(FlambeauObject* cache, int64_t parent, int64_t* sequence) {
  return with_lock(cache, [&](Cache locked) {
    int64_t& result = *non_null(sequence, "sequence");
    result = locked.fork(parent);
  });
}

FlambeauStatus flambeau_cache_remove(FlambeauObject* cache, int64_t sequence) {
  return with_lock(cache, [&](Cache locked) { locked.remove(sequence); });
}

FlambeauStatus flambeau_cache_roll_back(FlambeauObject* cache, int64_t sequence, int64_t tokens) {
  return with_lock(cache, [&](Cache locked) { locked.roll_back(sequence, tokens); });
}

FlambeauStatus flambeau_cache_length(FlambeauObject* cache, int64_t sequence, int64_t* tokens) {
  return with_lock(cache,
                   [&](Cache locked) { *non_null(tokens, "tokens") = locked.length(sequence); });
}

FlambeauStatus flambeau_cache_free_pages(FlambeauObject* cache, int64_t* pages) {
  return with_lock(cache, [&](Cache locked) { *non_null(pages, "pages") = locked.free_pages(); });
}
