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
  for (const int64_t page : child.pages) ++users_[page];
  sequences_.emplace(next_id_, std::move(child));
  return next_id_++;
}

void BlockAllocator::remove(int64_t id) {
  release(at(id).pages);
  sequences_.erase(id);
}

void BlockAllocator::check_roll_back(int64_t id, int64_t tokens) const {
  const Sequence& sequence = at(id);
  if (tokens < 0 || tokens > sequence.length) {
    throw InputError(
        cat("cannot roll back ", tokens, " tokens: sequence ", id, " has ", sequence.length));
  }
  const int64_t length = sequence.length - tokens;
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
  if (sequence.length % kPageTokens != 0) {
    int64_t& last = sequence.pages[sequence.length / kPageTokens - sequence.dropped];
    if (users_[last] > 1) {
      copy = {last, take_page()};
      release({std::exchange(last, copy->to)});
    }
  }
  while (sequence.dropped + std::ssize(sequence.pages) < pages_for(sequence.length + tokens)) {
    sequence.pages.push_back(take_page());
  }
  return copy;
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

void BlockAllocator::release(const Ints& pages) {
  for (const int64_t page : pages) {
    if (--users_[page] == 0) free_.push_back(page);
  }
}

}  // namespace flambeau
