// The paged KV cache: the keys and values of many sequences, in pages that forks share.
#pragma once

#include <atomic>
#include <deque>

#include "abi/kv_cache_layout.h"
#include "runtime/kv_cache/block_allocator.h"
#include "runtime/memory.h"

namespace flambeau {

/// Layers whose keys have one shape and one sliding window, or recurrent layers whose states have
/// one size. They share a block table.
struct CacheGroup {
  Ints layers;
  int64_t kv_heads, head_dim;
  int64_t window;  ///< How many tokens each attends to, itself included; zero means all.
  DType dtype;
  int64_t pages = 0;
  /// If not zero, the layers are recurrent, and a page holds a state of this many floats.
  int64_t state_elements = 0;

  bool holds_states() const { return state_elements != 0; }
  /// The size of one page, summed over the group's layers.
  int64_t page_bytes() const {
    if (holds_states()) return checked_bytes(DType::F32, {std::ssize(layers), state_elements});
    return checked_bytes(
        dtype, {std::ssize(layers), 2, kv_heads, kPageTokens, token_elements(dtype, head_dim)});
  }
};
using CacheGroups = std::vector<CacheGroup>;

class PagedCache : public FlambeauObject {
 public:
  static constexpr const char* kType = kCacheType;

  /// Together, the groups must list each layer exactly once, numbered from zero.
  explicit PagedCache(CacheGroups groups);
  /// A cache of one group.
  static ObjectRef make(int64_t layers, CacheGroup each);

  /// Exclusive access to the cache. It never waits: it throws an InputError if the cache is in use.
  class Lock {
   public:
    explicit Lock(ObjectRef cache);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() { cache_.is_locked_.clear(); }

    // A sequence has the same id in every group. An InputError changes no group.
    int64_t add() const;
    int64_t fork(int64_t id) const;
    void remove(int64_t id) const;
    void roll_back(int64_t id, int64_t tokens) const;
    int64_t length(int64_t id) const { return allocators()[0].at(id).length; }
    /// The minimum over the groups of keys and values, if there are any.
    int64_t free_pages() const;

    const CacheGroups& groups() const { return cache_.groups_; }
    /// One for each group.
    std::vector<BlockAllocator>& allocators() const { return cache_.allocators_; }
    int64_t layer_count() const { return std::ssize(cache_.group_of_); }
    const CacheGroup& group_of(int64_t layer) const { return groups()[cache_.group_of_[layer]]; }

    /// Allocates the pools, which then stay on the first device that uses them.
    void use_on(Device& device) const;
    bool is_on_host() const { return cache_.device_->is_host(); }
    void* pool(int64_t layer) const { return cache_.pools_.at(layer).data(); }
    void copy_page(const CacheGroup& group, BlockAllocator::PageCopy copy) const;

   private:
    ObjectRef reference_;
    PagedCache& cache_;
  };

 private:
  CacheGroups groups_;
  Ints group_of_;  ///< For each layer.
  std::vector<BlockAllocator> allocators_;
  Device* device_ = nullptr;
  std::vector<Allocation> pools_;  ///< One for each layer.
  std::atomic_flag is_locked_;
};

/// New tokens for some sequences. The sequences grow only on `commit`, so a call that fails before
/// then leaves them as they were.
class CacheStep : public FlambeauObject {
 public:
  static constexpr const char* kType = kStepType;

  /// `counts` must add up to `tokens`.
  CacheStep(ObjectRef cache, Ints sequences, Ints counts, int64_t tokens, Device& device);

  /// Each new token's position in its sequence.
  TensorView positions() { return {positions_.data(), DType::I64, {std::ssize(positions_)}}; }
  // The tables of abi/kv_cache_layout.h. They last as long as the step.
  TensorView query_tiles() {
    return {query_tiles_.data(), DType::I64, {std::ssize(query_tiles_) / 2, 2}};
  }
  /// The block table and the token table.
  using Tables = std::pair<TensorView, TensorView>;
  Tables own_tables(int64_t group);
  /// For cross-attention: each sequence's new tokens attend to all of its source, in group 0.
  Tables tables_of_sources(const Ints& sources);
  /// The runs and the saves of a group of recurrent layers.
  Tables state_tables(int64_t group);

  /// The pool of a layer whose sliding window is `window`, and whose new keys have the given shape:
  /// [tokens, kv_heads, head_dim].
  TensorView open(int64_t layer, int64_t window, DType dtype, const Ints& shape);
  TensorView open_states(int64_t layer, int64_t elements);
  /// Says that the new keys and values, or the new states, are in the pool.
  void close(int64_t layer, const TensorView& pool);
  void commit();

 private:
  const BlockAllocator& allocator_of(int64_t group) const;
  const CacheGroup& group_to_write(int64_t layer) const;
  void make_room();
  void find_query_tiles();
  Tables tables(const BlockAllocator& allocator, const Ints& seen, bool causal);

  PagedCache::Lock cache_;
  Ints sequences_, counts_;
  Ints positions_, query_tiles_;
  std::deque<Ints> tables_;
  std::vector<bool> written_;  ///< For each layer.
};

}  // namespace flambeau
