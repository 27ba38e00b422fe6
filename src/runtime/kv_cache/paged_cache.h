// The keys and values of many sequences, in pages that forks share.
#pragma once

#include <atomic>
#include <deque>

#include "abi/kv_cache_layout.h"
#include "runtime/kv_cache/block_allocator.h"
#include "runtime/memory.h"

namespace flambeau {

class PagedCache : public FlambeauObject {
 public:
  static constexpr const char* kType = kCacheType;

  struct Settings {
    int64_t layers, heads, width, pages, window;
    DType dtype;
  };

  explicit PagedCache(const Settings& settings);

  /// The right to use the cache, which one holder has at a time. Throws an InputError if it is
  /// taken.
  class Lock {
   public:
    explicit Lock(ObjectRef cache);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() { cache_.is_locked_.clear(); }

    const Settings& settings() const { return cache_.settings_; }
    BlockAllocator& allocator() const { return cache_.allocator_; }
    /// Gives the pools their memory, which stays on the first device that uses them.
    void use_on(Device& device) const;
    bool is_on_host() const { return cache_.device_->is_host(); }
    void* pool(int64_t layer) const { return cache_.pools_.at(layer).data(); }
    void copy_page(int64_t to, int64_t from) const;

   private:
    ObjectRef reference_;
    PagedCache& cache_;
  };

 private:
  Settings settings_;
  BlockAllocator allocator_;
  int64_t page_bytes_;
  Device* device_ = nullptr;
  std::vector<Allocation> pools_;  ///< One for each layer.
  std::atomic_flag is_locked_;
};

/// New tokens for some sequences. These grow only on `commit`, so a call that fails before it
/// leaves them as they were.
class CacheStep : public FlambeauObject {
 public:
  static constexpr const char* kType = kStepType;

  /// `counts` must add up to `tokens`.
  CacheStep(ObjectRef cache, Ints sequences, Ints counts, int64_t tokens, Device& device);

  /// Each new token's position in its sequence.
  TensorView positions() { return {positions_.data(), DType::I64, {std::ssize(positions_)}}; }
  // The tables of abi/kv_cache_layout.h. They last as long as the step.
  TensorView runs() { return {runs_.data(), DType::I64, {std::ssize(runs_) / 2, 2}}; }
  /// The block table and the table of tokens.
  using Tables = std::pair<TensorView, TensorView>;
  Tables own_tables() { return tables(sequences_, /*causal=*/true); }
  /// With these, each sequence's new tokens see the whole of its source.
  Tables tables_of_sources(const Ints& sources);

  /// The pool of a layer that sees `window` tokens, and whose new keys are [tokens, heads, width].
  TensorView open(int64_t layer, int64_t window, DType dtype, const Ints& shape);
  /// Says that the new keys and values are in the pool.
  void close(int64_t layer, const TensorView& pool);
  void commit();

 private:
  void make_room();
  void find_runs();
  Tables tables(const Ints& seen, bool causal);

  PagedCache::Lock cache_;
  Ints sequences_, counts_;
  Ints positions_, runs_;
  std::deque<Ints> tables_;
  std::vector<bool> written_;  ///< For each layer.
};

}  // namespace flambeau
