// Counts, shares and evicts the pages of the KV cache, for the batcher.
//
// Each group of layers has its own pages and its own prefix cache. A prompt reuses a prefix only as
// far as every group still has the pages that the next token attends to. A group with a sliding
// window frees the pages that leave the window, unless a later prompt is likely to resume there.
// A group of recurrent layers keeps snapshots of their states at such places.
#pragma once

#include <deque>

#include "generate/decoder.h"
#include "generate/prefix_cache.h"

namespace flambeau {

/// A page here spans all layers. While no request runs, each page is free or holds a cached prefix.
struct CacheStatistics {
  int64_t pages = 0, free_pages = 0, prefix_pages = 0;
};

/// Only one thread may use it at a time, except for the functions that only read its sizes.
class CacheManager {
 public:
  /// A running request's part of the cache.
  struct Lease {
    int64_t sequence = -1, source_sequence = -1;
    PrefixCache::Cursor root{0};
    std::vector<PrefixCache::Cursor> cursors = {};  ///< For each group, past the last full page.
    /// For each group, the pages to free once they leave the window: (index in the sequence, key).
    std::vector<std::deque<std::pair<int64_t, PrefixCache::Key>>> passing = {};
    int64_t shared_pages = 0;  ///< How many leading pages match those of an earlier request.
    Ints forks = {};           ///< The sequences of its beams.
  };
  /// What decides how many pages a request holds at once.
  struct Demand {
    int64_t tokens, chunk, source_tokens;
    int64_t forks = 0, forked_tokens = 0;  ///< The last so many of the tokens differ in each fork.
  };

  /// If `bytes` is zero, chooses a size that suits the model and the device.
  CacheManager(const Decoder& decoder, int64_t bytes);

  const ObjectRef& cache() const { return cache_; }
  /// Why the demand cannot be met even alone, or an empty string if it can.
  std::string shortfall(const Demand& demand) const;
  bool holds_all(std::span<const Demand> demands) const;
  /// The longest prefill chunk with which every sliding window still fits in its group's pages.
  int64_t longest_chunk() const;
  /// The most tokens that one sequence can have, beside an encoder input of this length.
  int64_t longest_sequence(int64_t source_tokens) const;

  /// Only leases with the same root share pages. Also makes room for the encoder's input, if any.
  Lease open(const PrefixCache::Cursor& root, int64_t source_tokens);
  void close(const Lease& lease, const Ints& tokens);
  int64_t length(const Lease& lease) const { return allocators_[0].at(lease.sequence).length; }
  void roll_back(const Lease& lease, int64_t tokens);
  /// Replaces the lease's forks with forks of those at these positions, or at first of its
  /// sequence.
  void branch(Lease& lease, const Ints& parents);
  bool has_states() const { return std::ranges::any_of(groups_, &CacheGroup::holds_states); }

  /// The key of the next page of `tokens`, if the lease could take that from the prefix cache.
  std::optional<PrefixCache::Key> reusable_page(const Lease& lease, const Ints& tokens) const;
  /// Extends the sequence with the cached prefix of `tokens`. Returns the number of tokens added.
  int64_t reuse_prefix(Lease& lease, const Ints& tokens);
  /// Chooses the snapshots for a step that adds `count` tokens to the sequence.
  void plan_snapshots(const Lease& lease, int64_t count, int64_t prompt_tokens);
  /// Evicts cached prefixes until each group has the pages for this step. Snapshots that would
  /// still not fit are given up.
  void make_room(std::span<const Decoder::Row> rows);
  /// After a step, adds the sequence's full pages to the prefix cache.
  void keep_full_pages(Lease& lease, const Ints& tokens, int64_t prompt_tokens);

  CacheStatistics statistics() const;

 private:
  bool shares_prefixes_;
  CacheGroups groups_;
  ObjectRef cache_;
  std::span<BlockAllocator> allocators_;
  std::deque<PrefixCache> prefixes_;
};

}  // namespace flambeau
