#include "runtime/paged_cache.h"

#include <cstring>
#include <set>

namespace flambeau {
namespace {

const PagedCache::Settings& checked(const PagedCache::Settings& s) {
  if (std::min({s.layers, s.heads, s.width, s.pages}) <= 0 || s.window < 0) {
    throw InputError(
        "a cache needs at least one layer, head, element of width and page, and a window that is "
        "not negative");
  }
  if (s.dtype != DType::F32 && s.dtype != DType::F16) {
    throw InputError(cat("a cache holds float32 or float16, not ", long_name(s.dtype)));
  }
  checked_bytes(s.dtype, {s.pages, s.layers, 2, s.heads, kPageTokens, s.width});
  return s;
}

}  // namespace

PagedCache::PagedCache(const Settings& settings)
    : FlambeauObject(),
      settings_(checked(settings)),
      books_(settings.pages, settings.window),
      slab_bytes_(2 * settings.heads * kPageTokens * settings.width * size_of(settings.dtype)) {
  pool_.reserve(settings.pages * settings.layers * slab_bytes_);
}

PagedCache::Claim::Claim(ObjectRef cache)
    : reference_(std::move(cache)), cache_(reference_.as<PagedCache>()) {
  if (cache_.is_claimed_.test_and_set()) {
    throw InputError("the cache is in use: it serves one thread at a time, and one step in a call");
  }
}

CacheStep::CacheStep(ObjectRef cache, Ints sequences, Ints counts, int64_t tokens)
    : FlambeauObject(),
      cache_(std::move(cache)),
      sequences_(std::move(sequences)),
      counts_(std::move(counts)),
      appended_(cache_.settings().layers) {
  const auto fits = [&](int64_t count) { return count > 0 && count <= tokens; };
  if (counts_.size() != sequences_.size() || !std::ranges::all_of(counts_, fits) ||
      std::accumulate(counts_.begin(), counts_.end(), int64_t{0}) != tokens) {
    throw InputError(cat("expected a positive count for each of ", sequences_.size(),
                         " sequences, with ", tokens, " tokens in all; got [", join(counts_), "]"));
  }
  if (std::set(sequences_.begin(), sequences_.end()).size() != sequences_.size()) {
    throw InputError(cat("a sequence stands twice in [", join(sequences_), "]"));
  }
  make_room();
  write_tables();
}

void CacheStep::make_room() {
  PageBooks draft = cache_.books();
  for (const int64_t id : sequences_) draft.drop_unseen(id);
  std::vector<PageBooks::PageCopy> copies;
  for (size_t i = 0; i < sequences_.size(); ++i) {
    if (const auto copy = draft.make_room(sequences_[i], counts_[i])) copies.push_back(*copy);
  }
  const int64_t layers = cache_.settings().layers;
  for (const auto& [from, to] : copies) {
    std::memcpy(cache_.slab(to * layers), cache_.slab(from * layers), layers * cache_.slab_bytes());
  }
  cache_.books() = std::move(draft);
}

void CacheStep::write_tables() {
  for (const int64_t id : sequences_) {
    most_pages_ = std::max(most_pages_, std::ssize(cache_.books().at(id).pages));
  }
  for (int64_t row = 0; row < std::ssize(sequences_); ++row) {
    const PageBooks::Sequence& sequence = cache_.books().at(sequences_[row]);
    for (const int64_t page : sequence.pages) pages_.push_back(page * cache_.settings().layers);
    pages_.resize((row + 1) * most_pages_);
    for (int64_t i = 0; i < counts_[row]; ++i) {
      if (i % kBlockTokens == 0) {
        blocks_.insert(blocks_.end(),
                       {std::ssize(positions_), std::min(counts_[row] - i, kBlockTokens)});
      }
      positions_.push_back(sequence.length + i);
      tokens_.insert(tokens_.end(), {row, positions_.back() - sequence.dropped * kPageTokens});
    }
  }
}

std::array<TensorView, 4> CacheStep::tables() {
  return {TensorView{positions_.data(), DType::I64, {std::ssize(positions_)}},
          TensorView{pages_.data(), DType::I64, {std::ssize(sequences_), most_pages_}},
          TensorView{tokens_.data(), DType::I64, {std::ssize(positions_), 2}},
          TensorView{blocks_.data(), DType::I64, {std::ssize(blocks_) / 2, 2}}};
}

TensorView CacheStep::append(int64_t layer, int64_t window, const TensorView& keys,
                             const TensorView& values) {
  const PagedCache::Settings& s = cache_.settings();
  if (layer < 0 || layer >= s.layers || appended_[layer]) {
    throw InputError(cat("the cache has ", s.layers,
                         " layers, each written once in a step; the model writes layer ", layer));
  }
  if (s.window != 0 && (window == 0 || window > s.window)) {
    throw InputError(cat("the cache keeps a window of ", s.window, " tokens, but layer ", layer,
                         " sees ", window == 0 ? "all" : cat(window)));
  }
  const Ints shape{std::ssize(positions_), s.heads, s.width};
  for (const TensorView* x : {&keys, &values}) {
    if (x->dtype == s.dtype && x->shape == shape) continue;
    throw InputError(cat("the cache takes ", long_name(s.dtype), " [", join(shape),
                         "], but the model gives ", long_name(x->dtype), " [", join(x->shape),
                         "]"));
  }
  if (s.dtype == DType::F32) {
    store(layer, static_cast<const float*>(keys.data), static_cast<const float*>(values.data));
  } else {
    store(layer, static_cast<const uint16_t*>(keys.data),
          static_cast<const uint16_t*>(values.data));
  }
  appended_[layer] = true;
  return {
      cache_.slab(layer), s.dtype, {s.pages * s.layers - layer, 2, s.heads, kPageTokens * s.width}};
}

template <class Element>
void CacheStep::store(int64_t layer, const Element* keys, const Element* values) {
  const int64_t heads = cache_.settings().heads, width = cache_.settings().width;
  for (size_t token = 0; token < positions_.size(); ++token) {
    const int64_t row = tokens_[2 * token], position = tokens_[2 * token + 1];
    const int64_t place = position % kPageTokens;
    auto* page = reinterpret_cast<Element*>(
        cache_.slab(pages_[row * most_pages_ + position / kPageTokens] + layer));
    for (int64_t head = 0; head < heads; ++head, page += kPageTokens * width) {
      for (int64_t d = 0; d < width; ++d) page[d * kPageTokens + place] = *keys++;
      std::copy_n(values, width, page + (heads * kPageTokens + place) * width);
      values += width;
    }
  }
}

void CacheStep::commit() {
  if (const int64_t layer = position_of(appended_, false); layer < std::ssize(appended_)) {
    throw InputError(cat("the cache has ", appended_.size(),
                         " layers, but the model does not write layer ", layer));
  }
  for (size_t i = 0; i < sequences_.size(); ++i) cache_.books().lengthen(sequences_[i], counts_[i]);
  appended_.assign(appended_.size(), false);
}

}  // namespace flambeau
