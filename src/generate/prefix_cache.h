// The full pages that sequences have computed, kept for any later sequence that starts the same
// way. They form a tree: a page is found by the node before it and by its own tokens.
#pragma once

#include <array>
#include <list>

#include "runtime/kv_cache/block_allocator.h"

namespace flambeau {

class PrefixCache {
 public:
  /// A place in the tree, so many pages from its root.
  struct Cursor {
    int64_t node;
    int64_t owner = 0;
    int64_t pages = 0;
  };
  /// The node before a page, its owner, and its tokens.
  using Key = std::array<int64_t, kPageTokens + 2>;

  static constexpr int64_t kForgotten = -1;

  explicit PrefixCache(BlockAllocator& allocator) : allocator_(allocator) {}

  /// Equal tokens have equal keys and values only within one `family`, which is not negative.
  /// Pages are found only under the salt that they were kept under.
  static Cursor root(int64_t family, std::string_view salt = {});
  /// Of the page of `tokens` that follows the cursor, which must be full.
  static Key next_key(const Cursor& cursor, const Ints& tokens);

  /// Gives that page and moves the cursor past it, if it is here. It may be kForgotten.
  std::optional<int64_t> follow(Cursor& cursor, const Ints& tokens);
  /// Keeps `page` as that one, unless there is one already, and moves the cursor past it. Gives
  /// whether it was kept.
  bool insert(Cursor& cursor, const Ints& tokens, int64_t page);
  /// Frees a page but keeps its node, so that the pages after it are still found. A model with a
  /// window can go on from those.
  void forget(const Key& key);
  /// Marks the path of `tokens` as just used. Its last page will be the first of them to go.
  void touch(Cursor cursor, const Ints& tokens);
  /// Evicts the least recently used (LRU) pages that no sequence holds, until so many are free. It
  /// also bounds the nodes whose pages are forgotten.
  void evict_until_free(int64_t pages);

  int64_t pages() const { return pages_; }

 private:
  struct Node {
    int64_t id, page;
    std::list<Key>::iterator age;
  };

  BlockAllocator& allocator_;
  /// An id is never used again, so a node whose parent is gone is never found, and ages away.
  std::map<Key, Node> nodes_;
  std::list<Key> by_age_;  ///< The oldest first.
  int64_t next_id_ = 0, pages_ = 0;
};

}  // namespace flambeau
