// Counts, shares and evicts the pages of the KV cache, for the batcher.
//
// Each group of layers has its own pages and its own prefix cache. A prompt reuses a prefix only as
// far as every group still has what the next token sees. A group with a sliding window frees the
// pages that leave the window, except where a later prompt is likely to go on from them.
#pragma once

#include <deque>

#include "generate/decoder.h"
#include "generate/prefix_cache.h"

namespace flambeau {

/// In pages of all layers together. While nothing runs, each page is free or holds a prefix.
struct CacheStatistics {
  int64_t pages = 0, free_pages = 0, prefix_pages = 0;
};

/// It serves one thread at a time, except for the functions that only read its sizes.
class CacheManager {
 public:
  /// A running request's part of the cache.
  struct Lease {
    int64_t sequence = -1, source_sequence = -1;
    PrefixCache::Cursor root{0};
    std::vector<PrefixCache::Cursor> cursors = {};  ///< For each group, past the last full page.
    /// For each group, the pages that are to be freed once they leave the window, by their number.
    std::vector<std::deque<std::pair<int64_t, PrefixCache::Key>>> passing = {};
    int64_t shared_pages = 0;  ///< How many of the first pages an earlier request had too.
  };
  /// What decides how many pages a request holds at once.
  struct Demand {
    int64_t tokens, chunk, source_tokens;
  };

  /// With `bytes` of zero, it takes a size that suits the model and the device.
  CacheManager(const Decoder& decoder, int64_t bytes);

  const ObjectRef& cache() const { return cache_; }
  /// Why the demand cannot be met even alone, or nothing if it can.
  std::string shortfall(const Demand& demand) const;
  bool holds_all(std::span<const Demand> demands) const;
  /// The most tokens of one sequence that a step may take, if every window is to fit.
  int64_t longest_chunk() const;
  /// The most tokens that one sequence can have, beside a source of this length.
  int64_t longest_sequence(int64_t source_tokens) const;

  /// Only leases with the same root share pages. A source of any tokens is made room for.
  Lease open(const PrefixCache::Cursor& root, int64_t source_tokens);
  void close(const Lease& lease, const Ints& tokens);
  int64_t length(const Lease& lease) const { return allocators_[0].at(lease.sequence).length; }
  void roll_back(const Lease& lease, int64_t tokens);

  /// The key of the next page of `tokens`, if the lease could take that from the prefix cache.
  std::optional<PrefixCache::Key> reusable_page(const Lease& lease, const Ints& tokens) const;
  /// Lengthens the sequence by what the prefix cache has of `tokens`, and gives by how many.
  int64_t reuse_prefix(Lease& lease, const Ints& tokens);
  /// Frees so many pages in each group, for the next step.
  void make_room(int64_t pages);
  /// After a step, gives its full pages to the prefix cache.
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
