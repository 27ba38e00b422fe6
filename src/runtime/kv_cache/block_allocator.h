// The block table of one group of layers: which pages hold which sequences. It owns no memory, so
// a copy can be changed to try a step that may run out of pages.
//
// In a group of recurrent layers, a page holds the state after the page's last token. The next
// token needs only the last page, as with a very short sliding window. So a step writes only that
// page, and any others that are wanted as snapshots. The pages between them are kNoPage.
#pragma once

#include <map>
#include <optional>

#include "abi/kv_cache_layout.h"
#include "base/containers.h"

namespace flambeau {

inline int64_t pages_for(int64_t tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

class BlockAllocator {
 public:
  struct Sequence {
    int64_t length = 0;
    int64_t dropped = 0;  ///< Leading pages freed because they left the sliding window.
    Ints pages = {};      ///< The remaining pages, perhaps more than the length needs.
    /// For states: the pages that the step writes, from that of its first token on.
    Ints next = {};
    Ints snapshots = {};  ///< For states: the indices of the pages to write as well as the last.
  };
  struct PageCopy {
    int64_t from, to;
  };

  /// A token attends to `window` tokens, itself included; zero means all.
  BlockAllocator(int64_t pages, int64_t window, bool holds_states = false)
      : pages_(pages), window_(holds_states ? 2 : window), holds_states_(holds_states) {}

  /// Each throws an InputError, and changes nothing, if its sequence is unknown.
  const Sequence& at(int64_t id) const;
  int64_t add();
  int64_t fork(int64_t id);
  void remove(int64_t id);
  void check_roll_back(int64_t id, int64_t tokens) const;
  void roll_back(int64_t id, int64_t tokens);
  void lengthen(int64_t id, int64_t tokens);
  void set_snapshots(int64_t id, Ints pages) { change(id).snapshots = std::move(pages); }

  /// Frees the pages that have left the sequence's sliding window.
  void drop_unseen(int64_t id);
  /// Gives the sequence unshared pages for `tokens` more tokens. If its last page was shared,
  /// returns the copy to make (copy-on-write). It may throw halfway, so call it on a copy of the
  /// allocator.
  std::optional<PageCopy> make_room(int64_t id, int64_t tokens);
  /// The most pages that `make_room` would take.
  int64_t pages_to_add(int64_t id, int64_t tokens) const;

  /// Pages are reference-counted, so that the prefix cache can hold full pages too.
  void retain(int64_t page);
  void release(const Ints& pages);
  int64_t users(int64_t page) const { return users_[page]; }
  /// Appends a shared full page to a sequence whose length is a multiple of the page size.
  void attach(int64_t id, int64_t page);
  /// Lengthens the sequence by a page that is already outside the window, and frees earlier pages.
  void skip_page(int64_t id);
  int64_t first_seen_page(int64_t position) const;

  int64_t window() const { return window_; }
  bool holds_states() const { return holds_states_; }
  int64_t free_pages() const { return pages_ - std::ssize(users_) + std::ssize(free_); }

 private:
  Sequence& change(int64_t id) { return const_cast<Sequence&>(at(id)); }
  int64_t take_page();
  void make_room_for_states(Sequence& sequence, int64_t tokens);
  bool shares_last_page(const Sequence& sequence) const;

  int64_t pages_, window_, next_id_ = 0;
  bool holds_states_;
  std::map<int64_t, Sequence> sequences_;
  Ints users_;  ///< The reference count of each page that has ever been allocated.
  Ints free_;   ///< A stack, so that few distinct pages are ever touched.
};

}  // namespace flambeau
