#include "runtime/kv_cache/paged_cache.h"

#include <bit>
#include <set>

namespace flambeau {
namespace {

void check(const CacheGroup& group) {
  const int64_t width =
      group.holds_states() ? group.state_elements : std::min(group.kv_heads, group.head_dim);
  if (std::min({std::ssize(group.layers), width, group.pages}) <= 0 || group.window < 0) {
    throw InputError(
        "a cache's layers, heads, width and pages must each be at least 1, and its window must not "
        "be negative");
  }
  if (group.dtype != DType::I8 && (widened(group.dtype) != DType::F32 || is_float8(group.dtype))) {
    throw InputError(
        cat("a cache holds float32, float16, bfloat16 or int8, not ", long_name(group.dtype)));
  }
  checked_bytes(DType::I16, {group.head_dim});  // So that padding it cannot overflow.
  checked_bytes(DType::U8, {group.pages, group.page_bytes()});
}

int64_t page_bytes_of_layer(const CacheGroup& group) {
  return group.page_bytes() / std::ssize(group.layers);
}

}  // namespace

PagedCache::PagedCache(CacheGroups groups) : FlambeauObject(), groups_(std::move(groups)) {
  std::multimap<int64_t, int64_t> by_layer;
  for (const CacheGroup& group : groups_) {
    check(group);
    for (const int64_t layer : group.layers) by_layer.emplace(layer, std::ssize(allocators_));
    allocators_.emplace_back(group.pages, group.window, group.holds_states());
  }
  for (const auto& [layer, group] : by_layer) {
    if (layer != std::ssize(group_of_)) {
      throw FormatError("a cache's groups must have each layer once");
    }
    group_of_.push_back(group);
  }
}

ObjectRef PagedCache::make(int64_t layers, CacheGroup each) {
  constexpr int64_t kMostLayers = 1 << 16;
  if (layers > kMostLayers) throw InputError(cat("a cache has at most ", kMostLayers, " layers"));
  each.layers = sequence(0, std::max<int64_t>(layers, 0));
  return ObjectRef::make<PagedCache>(CacheGroups{std::move(each)});
}

PagedCache::Lock::Lock(ObjectRef cache)
    : reference_(std::move(cache)), cache_(reference_.as<PagedCache>()) {
  if (cache_.is_locked_.test_and_set()) {
    throw InputError("the cache is in use: it serves one thread at a time, and one step in a call");
  }
}

int64_t PagedCache::Lock::add() const {
  return mapped(sequence(0, std::ssize(groups())),
                [&](int64_t g) { return allocators()[g].add(); })[0];
}

int64_t PagedCache::Lock::fork(int64_t id) const {
  return mapped(sequence(0, std::ssize(groups())),
                [&](int64_t g) { return allocators()[g].fork(id); })[0];
}

void PagedCache::Lock::remove(int64_t id) const {
  for (BlockAllocator& allocator : allocators()) allocator.remove(id);
}

void PagedCache::Lock::roll_back(int64_t id, int64_t tokens) const {
  for (const BlockAllocator& allocator : allocators()) allocator.check_roll_back(id, tokens);
  for (BlockAllocator& allocator : allocators()) allocator.roll_back(id, tokens);
}

int64_t PagedCache::Lock::free_pages() const {
  const auto order = [](const BlockAllocator& x) {
    return std::pair(x.holds_states(), x.free_pages());
  };
  return std::ranges::min_element(allocators(), {}, order)->free_pages();
}

void PagedCache::Lock::use_on(Device& device) const {
  if (Device* last = cache_.device_; last != nullptr && last != &device) {
    if (last->backend() != device.backend()) {
      throw InputError("the cache is in the memory of another device than the model's");
    }
    device.follow(*last);
  }
  cache_.device_ = &device;
  cache_.pools_.resize(layer_count());
  for (int64_t layer = 0; layer < layer_count(); ++layer) {
    const CacheGroup& group = group_of(layer);
    cache_.pools_[layer].reserve(group.pages * page_bytes_of_layer(group), device);
  }
}

void PagedCache::Lock::copy_page(const CacheGroup& group, BlockAllocator::PageCopy copy) const {
  const int64_t bytes = page_bytes_of_layer(group);
  for (const int64_t layer : group.layers) {
    cache_.device_->copy(pool(layer), copy.to * bytes, pool(layer), copy.from * bytes, bytes);
  }
}

CacheStep::CacheStep(ObjectRef cache, Ints sequences, Ints counts, int64_t tokens, Device& device)
    : FlambeauObject(),
      cache_(std::move(cache)),
      sequences_(std::move(sequences)),
      counts_(std::move(counts)),
      written_(cache_.layer_count()) {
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
  find_query_tiles();
}

void CacheStep::make_room() {
  std::vector<BlockAllocator> changed = cache_.allocators();
  std::vector<std::pair<size_t, BlockAllocator::PageCopy>> copies;
  for (size_t group = 0; group < changed.size(); ++group) {
    for (const int64_t id : sequences_) changed[group].drop_unseen(id);
    for (size_t i = 0; i < sequences_.size(); ++i) {
      if (const auto copy = changed[group].make_room(sequences_[i], counts_[i])) {
        copies.emplace_back(group, *copy);
      }
    }
  }
  for (const auto& [group, copy] : copies) cache_.copy_page(cache_.groups()[group], copy);
  std::ranges::move(changed, cache_.allocators().begin());
}

void CacheStep::find_query_tiles() {
  for (size_t row = 0; row < sequences_.size(); ++row) {
    const int64_t length = cache_.length(sequences_[row]);
    for (int64_t i = 0; i < counts_[row]; ++i) {
      if (i % kQueryTileTokens == 0) {
        query_tiles_.insert(query_tiles_.end(),
                            {std::ssize(positions_), std::min(counts_[row] - i, kQueryTileTokens)});
      }
      positions_.push_back(length + i);
    }
  }
}

const BlockAllocator& CacheStep::allocator_of(int64_t group) const {
  if (group < 0 || group >= std::ssize(cache_.groups())) {
    throw InputError(cat("the cache has ", cache_.groups().size(),
                         " groups of layers, and the model reads group ", group));
  }
  return cache_.allocators()[group];
}

CacheStep::Tables CacheStep::own_tables(int64_t group) {
  return tables(allocator_of(group), sequences_, /*causal=*/true);
}

CacheStep::Tables CacheStep::state_tables(int64_t group) {
  const BlockAllocator& allocator = allocator_of(group);
  if (!allocator.holds_states()) {
    throw InputError(cat("group ", group, " of the cache holds no recurrent states"));
  }
  Ints &runs = tables_.emplace_back(), &saves = tables_.emplace_back();
  for (int64_t row = 0; row < std::ssize(sequences_); ++row) {
    const BlockAllocator::Sequence& held = allocator.at(sequences_[row]);
    runs.insert(runs.end(), {std::ssize(saves) / 2, counts_[row],
                             held.length == 0 ? kNoPage : held.pages.back()});
    for (int64_t i = 0; i < counts_[row]; ++i) {
      const int64_t place = held.length % kPageTokens + i;
      const bool ends_page = (place + 1) % kPageTokens == 0 || i + 1 == counts_[row];
      saves.insert(saves.end(), {row, ends_page ? held.next[place / kPageTokens] : kNoPage});
    }
  }
  return {{runs.data(), DType::I64, {std::ssize(sequences_), 3}},
          {saves.data(), DType::I64, {std::ssize(positions_), 2}}};
}

CacheStep::Tables CacheStep::tables_of_sources(const Ints& sources) {
  const auto is_whole = [&](int64_t id) {
    const BlockAllocator::Sequence& source = cache_.allocators()[0].at(id);
    return source.length > 0 && source.dropped == 0;
  };
  if (sources.size() != sequences_.size() || !std::ranges::all_of(sources, is_whole)) {
    throw InputError(cat("expected a source for each of ", sequences_.size(),
                         " sequences, none of them empty or cut by the window; got [",
                         join(sources), "]"));
  }
  return tables(cache_.allocators()[0], sources, /*causal=*/false);
}

CacheStep::Tables CacheStep::tables(const BlockAllocator& allocator, const Ints& seen,
                                    bool causal) {
  int64_t most_pages = 1;
  for (const int64_t id : seen) {
    most_pages = std::max(most_pages, std::ssize(allocator.at(id).pages));
  }
  // Each new table width records a new CUDA graph, so on a GPU the width is a power of two.
  if (!cache_.is_on_host()) most_pages = static_cast<int64_t>(std::bit_ceil<uint64_t>(most_pages));
  Ints &pages = tables_.emplace_back(), &tokens = tables_.emplace_back();
  for (int64_t row = 0; row < std::ssize(seen); ++row) {
    const BlockAllocator::Sequence& sequence = allocator.at(seen[row]);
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

const CacheGroup& CacheStep::group_to_write(int64_t layer) const {
  if (layer < 0 || layer >= cache_.layer_count() || written_[layer]) {
    throw InputError(cat("the cache has ", cache_.layer_count(),
                         " layers, each written once in a step; the model writes layer ", layer));
  }
  return cache_.group_of(layer);
}

TensorView CacheStep::open_states(int64_t layer, int64_t elements) {
  const CacheGroup& group = group_to_write(layer);
  if (!group.holds_states() || elements != group.state_elements) {
    throw InputError(cat("layer ", layer, " of the cache holds no state of ", elements, " floats"));
  }
  return {cache_.pool(layer), DType::F32, {group.pages, elements}};
}

TensorView CacheStep::open(int64_t layer, int64_t window, DType dtype, const Ints& shape) {
  const CacheGroup& s = group_to_write(layer);
  if (s.window != 0 && (window == 0 || window > s.window)) {
    throw InputError(cat("the cache keeps a window of ", s.window, " tokens, but layer ", layer,
                         " sees ", window == 0 ? "all" : cat(window)));
  }
  const Ints expected{std::ssize(positions_), s.kv_heads, s.head_dim};
  if (s.holds_states() || dtype != s.dtype || shape != expected) {
    throw InputError(cat("the cache takes ", long_name(s.dtype), " [", join(expected),
                         "], but the model gives ", long_name(dtype), " [", join(shape), "]"));
  }
  return {cache_.pool(layer),
          s.dtype,
          {s.pages, 2, s.kv_heads, kPageTokens * token_elements(s.dtype, s.head_dim)}};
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
    for (BlockAllocator& allocator : cache_.allocators()) {
      allocator.lengthen(sequences_[i], counts_[i]);
    }
  }
  written_.assign(written_.size(), false);
}

}  // namespace flambeau
