#include "runtime/kv_cache/block_allocator.h"

#include <utility>

#include "base/error.h"

namespace flambeau {

const BlockAllocator::Sequence& BlockAllocator::at(int64_t id) const {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) throw InputError(cat("the cache has no sequence ", id));
  return found->second;
}

int64_t BlockAllocator::add() {
  sequences_.emplace(next_id_, Sequence());
  return next_id_++;
}

int64_t BlockAllocator::fork(int64_t id) {
  Sequence child = at(id);
  child.pages.resize(pages_for(child.length) - child.dropped);
  child.next = child.snapshots = {};
  for (const int64_t page : child.pages) retain(page);
  sequences_.emplace(next_id_, std::move(child));
  return next_id_++;
}

void BlockAllocator::remove(int64_t id) {
  release(joined(at(id).pages, at(id).next));
  sequences_.erase(id);
}

void BlockAllocator::check_roll_back(int64_t id, int64_t tokens) const {
  const Sequence& sequence = at(id);
  if (tokens < 0 || tokens > sequence.length) {
    throw InputError(
        cat("cannot roll back ", tokens, " tokens: sequence ", id, " has ", sequence.length));
  }
  const int64_t length = sequence.length - tokens;
  if (holds_states_ && length > 0 && tokens > 0) {
    throw InputError("a recurrent state cannot be rolled back; fork the sequence beforehand");
  }
  if (length > 0 && first_seen_page(length) < sequence.dropped) {
    throw InputError(cat("cannot roll back ", tokens, " tokens: the window of sequence ", id,
                         " has moved on, and the tokens before them are gone"));
  }
}

void BlockAllocator::roll_back(int64_t id, int64_t tokens) {
  check_roll_back(id, tokens);
  Sequence& sequence = change(id);
  const int64_t length = sequence.length - tokens;
  if (length == 0) sequence.dropped = 0;
  const int64_t kept = pages_for(length) - sequence.dropped;
  release(part(sequence.pages, kept));
  sequence.pages.resize(kept);
  sequence.length = length;
}

void BlockAllocator::lengthen(int64_t id, int64_t tokens) {
  Sequence& sequence = change(id);
  if (holds_states_) {
    release(std::exchange(sequence.pages, std::exchange(sequence.next, {})));
    sequence.dropped = sequence.length / kPageTokens;
    sequence.snapshots.clear();
  }
  sequence.length += tokens;
}

void BlockAllocator::drop_unseen(int64_t id) {
  Sequence& sequence = change(id);
  const int64_t count = first_seen_page(sequence.length) - sequence.dropped;
  if (count == 0) return;
  release(part(sequence.pages, 0, count));
  sequence.pages = part(sequence.pages, count);
  sequence.dropped += count;
}

std::optional<BlockAllocator::PageCopy> BlockAllocator::make_room(int64_t id, int64_t tokens) {
  Sequence& sequence = change(id);
  std::optional<PageCopy> copy;
  if (holds_states_) {
    make_room_for_states(sequence, tokens);
    return copy;
  }
  if (shares_last_page(sequence)) {
    int64_t& last = sequence.pages[sequence.length / kPageTokens - sequence.dropped];
    copy = {last, take_page()};
    release({std::exchange(last, copy->to)});
  }
  while (sequence.dropped + std::ssize(sequence.pages) < pages_for(sequence.length + tokens)) {
    sequence.pages.push_back(take_page());
  }
  return copy;
}

void BlockAllocator::make_room_for_states(Sequence& sequence, int64_t tokens) {
  release(std::exchange(sequence.next, {}));  // Those of a step that failed.
  const int64_t end = pages_for(sequence.length + tokens);
  for (int64_t page = sequence.length / kPageTokens; page < end; ++page) {
    const bool is_written = page + 1 == end || contains(sequence.snapshots, page);
    sequence.next.push_back(is_written ? take_page() : kNoPage);
  }
}

bool BlockAllocator::shares_last_page(const Sequence& sequence) const {
  return sequence.length % kPageTokens != 0 &&
         users_[sequence.pages[sequence.length / kPageTokens - sequence.dropped]] > 1;
}

int64_t BlockAllocator::pages_to_add(int64_t id, int64_t tokens) const {
  const Sequence& sequence = at(id);
  if (holds_states_) return 1 + std::ssize(sequence.snapshots);
  return pages_for(sequence.length + tokens) - pages_for(sequence.length) +
         (shares_last_page(sequence) ? 1 : 0);
}

void BlockAllocator::attach(int64_t id, int64_t page) {
  Sequence& sequence = change(id);
  invariant(sequence.length == (sequence.dropped + std::ssize(sequence.pages)) * kPageTokens);
  retain(page);
  sequence.pages.push_back(page);
  sequence.length += kPageTokens;
}

void BlockAllocator::skip_page(int64_t id) {
  Sequence& sequence = change(id);
  release(std::exchange(sequence.pages, {}));
  sequence.length += kPageTokens;
  sequence.dropped = sequence.length / kPageTokens;
}

int64_t BlockAllocator::first_seen_page(int64_t position) const {
  return window_ == 0 ? 0 : std::max<int64_t>(position - window_ + 1, 0) / kPageTokens;
}

int64_t BlockAllocator::take_page() {
  if (free_pages() == 0) {
    throw InputError(cat("the cache is out of pages: it has ", pages_, ", of ", kPageTokens,
                         " tokens each; remove a sequence, or make a larger cache"));
  }
  if (free_.empty()) {
    users_.push_back(1);
    return std::ssize(users_) - 1;
  }
  const int64_t page = free_.back();
  free_.pop_back();
  users_[page] = 1;
  return page;
}

void BlockAllocator::retain(int64_t page) {
  if (page != kNoPage) ++users_[page];
}

void BlockAllocator::release(const Ints& pages) {
  for (const int64_t page : pages) {
    if (page != kNoPage && --users_[page] == 0) free_.push_back(page);
  }
}

}  // namespace flambeau
