#include "runtime/kv_cache/paged_cache.h"

#include <bit>
#include <set>

namespace flambeau {
namespace {

PagedCache::Settings checked(const PagedCache::Settings& s) {
  if (std::min({s.layers, s.heads, s.width, s.pages}) <= 0 || s.window < 0) {
    throw InputError(
        "a cache needs at least one layer, head, element of width and page, and a window that is "
        "not negative");
  }
  if (widened(s.dtype) != DType::F32 || is_float8(s.dtype)) {
    throw InputError(cat("a cache holds float32, float16 or bfloat16, not ", long_name(s.dtype)));
  }
  checked_bytes(s.dtype, {s.pages, s.layers, 2, s.heads, kPageTokens, s.width});
  return s;
}

}  // namespace

PagedCache::PagedCache(const Settings& settings)
    : FlambeauObject(),
      settings_(checked(settings)),
      allocator_(settings.pages, settings.window),
      page_bytes_(2 * settings.heads * kPageTokens * settings.width * size_of(settings.dtype)) {}

PagedCache::Lock::Lock(ObjectRef cache)
    : reference_(std::move(cache)), cache_(reference_.as<PagedCache>()) {
  if (cache_.is_locked_.test_and_set()) {
    throw InputError("the cache is in use: it serves one thread at a time, and one step in a call");
  }
}

void PagedCache::Lock::use_on(Device& device) const {
  if (Device* last = cache_.device_; last != nullptr && last != &device) {
    if (last->backend() != device.backend()) {
      throw InputError("the cache is in the memory of another device than the model's");
    }
    device.follow(*last);
  }
  cache_.device_ = &device;
  cache_.pools_.resize(settings().layers);
  for (Allocation& pool : cache_.pools_) {
    pool.reserve(settings().pages * cache_.page_bytes_, device);
  }
}

void PagedCache::Lock::copy_page(int64_t to, int64_t from) const {
  const int64_t bytes = cache_.page_bytes_;
  for (const Allocation& pool : cache_.pools_) {
    cache_.device_->copy(pool.data(), to * bytes, pool.data(), from * bytes, bytes);
  }
}

CacheStep::CacheStep(ObjectRef cache, Ints sequences, Ints counts, int64_t tokens, Device& device)
    : FlambeauObject(),
      cache_(std::move(cache)),
      sequences_(std::move(sequences)),
      counts_(std::move(counts)),
      written_(cache_.settings().layers) {
  const auto fits = [&](int64_t count) { return count > 0 && count <= tokens; };
  if (counts_.size() != sequences_.size() || !std::ranges::all_of(counts_, fits) ||
      std::accumulate(counts_.begin(), counts_.end(), int64_t{0}) != tokens) {
    throw InputError(cat("expected a positive count for each of ", sequences_.size(),
                         " sequences, with ", tokens, " tokens in all; got [", join(counts_), "]"));
  }
  if (std::set(sequences_.begin(), sequences_.end()).size() != sequences_.size()) {
    throw InputError(cat("a sequence stands twice in [", join(sequences_), "]"));
  }
  cache_.use_on(device);
  make_room();
  find_runs();
}

void CacheStep::make_room() {
  BlockAllocator trial = cache_.allocator();
  for (const int64_t id : sequences_) trial.drop_unseen(id);
  std::vector<BlockAllocator::PageCopy> copies;
  for (size_t i = 0; i < sequences_.size(); ++i) {
    if (const auto copy = trial.make_room(sequences_[i], counts_[i])) copies.push_back(*copy);
  }
  for (const auto& [from, to] : copies) cache_.copy_page(to, from);
  cache_.allocator() = std::move(trial);
}

void CacheStep::find_runs() {
  for (size_t row = 0; row < sequences_.size(); ++row) {
    const int64_t length = cache_.allocator().at(sequences_[row]).length;
    for (int64_t i = 0; i < counts_[row]; ++i) {
      if (i % kRunTokens == 0) {
        runs_.insert(runs_.end(), {std::ssize(positions_), std::min(counts_[row] - i, kRunTokens)});
      }
      positions_.push_back(length + i);
    }
  }
}

CacheStep::Tables CacheStep::tables_of_sources(const Ints& sources) {
  const auto is_whole = [&](int64_t id) {
    const BlockAllocator::Sequence& source = cache_.allocator().at(id);
    return source.length > 0 && source.dropped == 0;
  };
  if (sources.size() != sequences_.size() || !std::ranges::all_of(sources, is_whole)) {
    throw InputError(cat("expected a source for each of ", sequences_.size(),
                         " sequences, none of them empty or cut by the window; got [",
                         join(sources), "]"));
  }
  return tables(sources, /*causal=*/false);
}

CacheStep::Tables CacheStep::tables(const Ints& seen, bool causal) {
  int64_t most_pages = 1;
  for (const int64_t id : seen) {
    most_pages = std::max(most_pages, std::ssize(cache_.allocator().at(id).pages));
  }
  // A GPU records its work anew for each width of the table.
  if (!cache_.is_on_host()) most_pages = static_cast<int64_t>(std::bit_ceil<uint64_t>(most_pages));
  Ints &pages = tables_.emplace_back(), &tokens = tables_.emplace_back();
  for (int64_t row = 0; row < std::ssize(seen); ++row) {
    const BlockAllocator::Sequence& sequence = cache_.allocator().at(seen[row]);
    pages = joined(std::move(pages), sequence.pages);
    pages.resize((row + 1) * most_pages);
    const int64_t end = sequence.length - sequence.dropped * kPageTokens;
    for (int64_t i = 0; i < counts_[row]; ++i) {
      tokens.insert(tokens.end(), {row, causal ? end + i : end - 1});
    }
  }
  return {{pages.data(), DType::I64, {std::ssize(seen), most_pages}},
          {tokens.data(), DType::I64, {std::ssize(positions_), 2}}};
}

TensorView CacheStep::open(int64_t layer, int64_t window, DType dtype, const Ints& shape) {
  const PagedCache::Settings& s = cache_.settings();
  if (layer < 0 || layer >= s.layers || written_[layer]) {
    throw InputError(cat("the cache has ", s.layers,
                         " layers, each written once in a step; the model writes layer ", layer));
  }
  if (s.window != 0 && (window == 0 || window > s.window)) {
    throw InputError(cat("the cache keeps a window of ", s.window, " tokens, but layer ", layer,
                         " sees ", window == 0 ? "all" : cat(window)));
  }
  const Ints expected{std::ssize(positions_), s.heads, s.width};
  if (dtype != s.dtype || shape != expected) {
    throw InputError(cat("the cache takes ", long_name(s.dtype), " [", join(expected),
                         "], but the model gives ", long_name(dtype), " [", join(shape), "]"));
  }
  return {cache_.pool(layer), s.dtype, {s.pages, 2, s.heads, kPageTokens * s.width}};
}

void CacheStep::close(int64_t layer, const TensorView& pool) {
  require(pool.data == cache_.pool(layer), "the model wrote to a copy of the cache");
  written_[layer] = true;
}

void CacheStep::commit() {
  if (const int64_t layer = position_of(written_, false); layer < std::ssize(written_)) {
    throw InputError(cat("the cache has ", written_.size(),
                         " layers, but the model does not write layer ", layer));
  }
  for (size_t i = 0; i < sequences_.size(); ++i) {
    cache_.allocator().lengthen(sequences_[i], counts_[i]);
  }
  written_.assign(written_.size(), false);
}

}  // namespace flambeau
