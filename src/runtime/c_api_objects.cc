// The C API of objects and the paged cache.
#include "runtime/c_api.h"
#include "runtime/paged_cache.h"

using flambeau::attempt;
using flambeau::non_null;
using flambeau::ObjectRef;
using flambeau::PageBooks;
using flambeau::PagedCache;

namespace {

template <class Action>
FlambeauStatus with_books(FlambeauObject* cache, Action action) {
  return attempt([&] { action(PagedCache::Claim(ObjectRef(non_null(cache, "cache"))).books()); });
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
  return with_books(cache, [&](PageBooks& books) {
    int64_t& result = *non_null(sequence, "sequence");
    result = books.add();
  });
}

FlambeauStatus flambeau_cache_fork(FlambeauObject* cache, int64_t parent, int64_t* sequence) {
  return with_books(cache, [&](PageBooks& books) {
    int64_t& result = *non_null(sequence, "sequence");
    result = books.fork(parent);
  });
}

FlambeauStatus flambeau_cache_remove(FlambeauObject* cache, int64_t sequence) {
  return with_books(cache, [&](PageBooks& books) { books.remove(sequence); });
}

FlambeauStatus flambeau_cache_roll_back(FlambeauObject* cache, int64_t sequence, int64_t tokens) {
  return with_books(cache, [&](PageBooks& books) { books.roll_back(sequence, tokens); });
}

FlambeauStatus flambeau_cache_length(FlambeauObject* cache, int64_t sequence, int64_t* tokens) {
  return with_books(
      cache, [&](PageBooks& books) { *non_null(tokens, "tokens") = books.at(sequence).length; });
}

FlambeauStatus flambeau_cache_free_pages(FlambeauObject* cache, int64_t* pages) {
  return with_books(cache,
                    [&](PageBooks& books) { *non_null(pages, "pages") = books.free_pages(); });
}
