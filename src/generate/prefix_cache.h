// Keeps computed full pages for any later sequence with the same prefix. The pages form a tree:
// each is keyed by its parent node and its own tokens.
#pragma once

#include <array>
#include <list>

#include "runtime/kv_cache/block_allocator.h"

namespace flambeau {

class PrefixCache {
 public:
  /// A position in the tree, `pages` pages from the root.
  struct Cursor {
    int64_t node;
    int64_t owner = 0;
    int64_t pages = 0;
  };
  /// The parent node, the owner (a hash of the salt), and the page's tokens.
  using Key = std::array<int64_t, kPageTokens + 2>;

  explicit PrefixCache(BlockAllocator& allocator) : allocator_(allocator) {}

  /// Pages are shared only between equal values of both `family` and `salt`. A family, which is not
  /// negative, stands for one RoPE scaling: equal tokens have equal keys and values only within it.
  static Cursor root(int64_t family, std::string_view salt = {});
  /// The key of the page of `tokens` that follows the cursor. That page must be full.
  static Key next_key(const Cursor& cursor, const Ints& tokens);

  /// If the next page has a node, advances the cursor and returns the page, which is kNoPage
  /// if it is forgotten.
  std::optional<int64_t> follow(Cursor& cursor, const Ints& tokens);
  /// Caches `page` as the next page, unless one is cached already, and advances the cursor. Returns
  /// whether `page` was kept. It may be kNoPage.
  bool insert(Cursor& cursor, const Ints& tokens, int64_t page);
  /// Frees a page but keeps its node, so that the pages after it are still found. A model with a
  /// sliding window can resume from those.
  void forget(const Key& key);
  /// Marks the pages of `tokens` as just used. The last page will be the first of them evicted. Of
  /// recurrent states it will be the last, since it alone is enough to resume from.
  void touch(Cursor cursor, const Ints& tokens);
  /// Evicts the least recently used (LRU) pages that no sequence holds, until `pages` are free.
  /// Also limits the number of nodes whose pages are forgotten.
  void evict_until_free(int64_t pages);

  int64_t pages() const { return std::ssize(by_age_); }

 private:
  struct Node {
    int64_t id, page;
    std::list<Key>::iterator age;
  };

  BlockAllocator& allocator_;
  /// Ids are never reused, so a node whose parent is gone is unreachable, and is evicted in time.
  std::map<Key, Node> nodes_;
  /// The LRU lists, oldest first, of the nodes that have a page and of the others.
  std::list<Key> by_age_, forgotten_;
  int64_t next_id_ = 0;
};

}  // namespace flambeau
