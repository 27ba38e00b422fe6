#include "generate/cache_manager.h"

#include <bit>

#include "generate/speculation.h"

namespace flambeau {
namespace {

using Demand = CacheManager::Demand;

/// A sliding-window group keeps this many leading pages cached, since they often hold a system
/// prompt.
constexpr int64_t kKeptFirstPages = 512 / kPageTokens;

int64_t pages_needed(const CacheGroup& group, const Demand& demand) {
  if (group.holds_states()) return 2 * (1 + demand.forks);  // Before a step, and after it.
  int64_t pages = pages_for(demand.tokens);
  if (group.window != 0) {
    const int64_t step = std::max(std::min(demand.chunk, demand.tokens), kCheapTokens);
    pages = std::min(pages, pages_for(group.window + step) + 1);
  }
  return pages + demand.forks * std::min(pages, pages_for(demand.forked_tokens) + 1) +
         pages_for(demand.source_tokens);
}

/// Whether to keep the recurrent state after a page of a prompt. It serves the same prompt again,
/// the next turn of a chat, a prompt that parts from this one where an earlier one did, or an edit.
bool wants_snapshot(const CacheManager::Lease& lease, int64_t page, int64_t prompt_tokens) {
  // A chat template may end a prompt with a few tokens that it leaves out of later turns.
  constexpr int64_t kPassingTokens = 8;
  constexpr int64_t kLeastInterval = 128 / kPageTokens, kMostForEdits = 8;
  const int64_t end = page + 1, last = (prompt_tokens - 1) / kPageTokens;
  const auto interval =
      static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(last / kMostForEdits, kLeastInterval)));
  return end <= last && (end >= (prompt_tokens - kPassingTokens) / kPageTokens ||
                         end == lease.shared_pages || end % interval == 0);
}

template <class Term>
int64_t sum_over(const auto& items, Term term) {
  return std::transform_reduce(items.begin(), items.end(), int64_t{0}, std::plus(), term);
}

int64_t page_bytes_of(const CacheGroups& groups) {
  return std::max<int64_t>(sum_over(groups, std::mem_fn(&CacheGroup::page_bytes)), 1);
}

/// The states of a full batch, before and after a step, and as many snapshots as it has replies.
constexpr int64_t kUsualStates = int64_t{3} * 32;

/// By default, the cache holds two sequences of the model's context length, and the usual number of
/// states. Some of the device's memory is always left for the activations.
int64_t cache_bytes(const Decoder& decoder, int64_t page_bytes, int64_t state_bytes,
                    int64_t wanted) {
  constexpr int64_t kLeastBytes = int64_t{256} << 20, kMostBytes = int64_t{8} << 30;
  const Model& model = decoder.model();
  const Device& device = model.resident().device();
  int64_t free = device.free_bytes();
  if (device.is_host() && model.file().is_mapped) free -= std::ssize(model.file().view);
  const int64_t room = wanted == 0 ? free / 2 : free / 10 * 9;
  if (wanted == 0) {
    const stored::GenerationT& settings = decoder.settings();
    const int64_t pages = 2 * (pages_for(settings.context) + pages_for(settings.source_positions));
    wanted = std::clamp(pages * page_bytes + kUsualStates * state_bytes, kLeastBytes, kMostBytes);
  }
  const int64_t least = page_bytes + 2 * state_bytes;
  if (wanted < least) {
    throw InputError(cat("a cache of ", wanted, " bytes is too small: one page takes ", least));
  }
  require(room >= least, "out of memory: the weights leave no room for a KV cache; use ",
          "quantize, or raise the limit on memory");
  return std::min(wanted, room);
}

/// Divides the cache among the groups. Beside keys and values, recurrent states get at most half.
/// If there are full-attention layers, sliding-window ones get at most a third of the rest, or what
/// one sequence needs if that is more, so the others can hold a long context.
CacheGroups groups_within(const Decoder& decoder, int64_t wanted) {
  CacheGroups groups = cache_groups_of(decoder.settings());
  const auto bytes_of = [&](const auto& holds) {
    return sum_over(groups, [&](const CacheGroup& x) { return holds(x) ? x.page_bytes() : 0; });
  };
  const int64_t state = bytes_of(std::mem_fn(&CacheGroup::holds_states)),
                sliding = bytes_of([](const CacheGroup& group) { return group.window != 0; }),
                full = page_bytes_of(groups) - state - sliding;
  int64_t bytes = cache_bytes(decoder, full + sliding, state, wanted);
  int64_t states = state == 0 ? 0 : bytes / state;
  if (full + sliding > 0 && state > 0) {
    states = std::max<int64_t>(std::min(states / 2, std::max(kUsualStates, states / 16)), 2);
  }
  bytes -= states * state;
  int64_t left = bytes;
  for (CacheGroup& group : groups) {
    if (group.window == 0) continue;
    const int64_t even = bytes / (full + sliding);
    const int64_t for_one = pages_needed(group, {INT32_MAX, kPageTokens, 0});
    group.pages = full == 0 ? even : std::min(even, std::max(bytes / 3 / sliding, for_one));
    left -= group.pages * group.page_bytes();
  }
  for (CacheGroup& group : groups) {
    if (group.holds_states()) {
      group.pages = states;
    } else if (group.window == 0) {
      group.pages = left / std::max<int64_t>(full, 1);
    }
  }
  return groups;
}

/// The longest chunk that lets a group hold a sequence of any length, or zero if there is none.
int64_t chunk_for_any_length(const CacheGroup& group) {
  const int64_t room = (group.pages - 1) * kPageTokens - group.window;
  return group.window != 0 && room >= kCheapTokens ? room : 0;
}

}  // namespace

// An encoder-decoder's keys and values also depend on the encoder's input, so it shares no
// prefixes.
CacheManager::CacheManager(const Decoder& decoder, int64_t bytes)
    : shares_prefixes_(!decoder.has_encoder()),
      groups_(groups_within(decoder, bytes)),
      cache_(ObjectRef::make<PagedCache>(groups_)),
      allocators_(PagedCache::Lock(cache_).allocators()),  // Nothing else has this cache.
      prefixes_(allocators_.begin(), allocators_.end()) {}

std::string CacheManager::shortfall(const Demand& demand) const {
  for (const CacheGroup& group : groups_) {
    if (pages_needed(group, demand) <= group.pages) continue;
    return cat("it needs ", pages_needed(group, demand), " pages of ", group.page_bytes(),
               " bytes, and the cache has ", group.pages);
  }
  return "";
}

// A shared page is counted once for each request, so everything else in the cache can be evicted.
bool CacheManager::holds_all(std::span<const Demand> demands) const {
  return std::ranges::all_of(groups_, [&](const CacheGroup& group) {
    return sum_over(demands, std::bind_front(pages_needed, std::cref(group))) <= group.pages;
  });
}

int64_t CacheManager::longest_chunk() const {
  int64_t longest = INT64_MAX;
  for (const CacheGroup& group : groups_) {
    if (const int64_t chunk = chunk_for_any_length(group)) longest = std::min(longest, chunk);
  }
  return longest;
}

int64_t CacheManager::longest_sequence(int64_t source_tokens) const {
  int64_t longest = INT32_MAX;
  for (const CacheGroup& group : groups_) {
    if (group.holds_states() || chunk_for_any_length(group) != 0) continue;
    longest = std::min(longest, (group.pages - pages_for(source_tokens)) * kPageTokens);
  }
  return longest;
}

CacheManager::Lease CacheManager::open(const PrefixCache::Cursor& root, int64_t source_tokens) {
  const PagedCache::Lock cache(cache_);
  Lease lease{cache.add(), source_tokens > 0 ? cache.add() : -1, root, {groups_.size(), root}};
  lease.passing.resize(groups_.size());
  for (PrefixCache& prefixes : prefixes_) prefixes.evict_until_free(pages_for(source_tokens));
  return lease;
}

void CacheManager::close(const Lease& lease, const Ints& tokens) {
  for (PrefixCache& prefixes : prefixes_) prefixes.touch(lease.root, tokens);
  for (const int64_t id : joined(lease.forks, {lease.sequence, lease.source_sequence})) {
    if (id >= 0) PagedCache::Lock(cache_).remove(id);
  }
}

void CacheManager::roll_back(const Lease& lease, int64_t tokens) {
  PagedCache::Lock(cache_).roll_back(lease.sequence, tokens);
}

void CacheManager::branch(Lease& lease, const Ints& parents) {
  const PagedCache::Lock cache(cache_);
  Ints children = mapped(parents, [&](int64_t parent) {
    const int64_t id = lease.forks.empty() ? lease.sequence : lease.forks.at(parent);
    for (BlockAllocator& allocator : allocators_) allocator.drop_unseen(id);
    return cache.fork(id);
  });
  for (const int64_t id : std::exchange(lease.forks, std::move(children))) cache.remove(id);
}

// The last token is always computed, for its logits.
std::optional<PrefixCache::Key> CacheManager::reusable_page(const Lease& lease,
                                                            const Ints& tokens) const {
  const bool is_next = length(lease) == lease.cursors[0].pages * kPageTokens;
  if (!shares_prefixes_ || !is_next || length(lease) + kPageTokens >= std::ssize(tokens)) {
    return std::nullopt;
  }
  return PrefixCache::next_key(lease.cursors[0], tokens);
}

int64_t CacheManager::reuse_prefix(Lease& lease, const Ints& tokens) {
  if (!reusable_page(lease, tokens)) return 0;
  const int64_t first = lease.cursors[0].pages;
  std::vector<PrefixCache::Cursor> at = lease.cursors;
  std::vector<Ints> found(groups_.size());
  Ints last_gap(groups_.size(), -1);
  for (int64_t page = first; (page + 1) * kPageTokens < std::ssize(tokens); ++page) {
    bool is_known = true, can_go_on = true;
    for (size_t g = 0; is_known && g < groups_.size(); ++g) {
      const std::optional<int64_t> kept = prefixes_[g].follow(at[g], tokens);
      is_known = kept.has_value();
      if (found[g].emplace_back(kept.value_or(0)) == kNoPage) last_gap[g] = page;
      can_go_on =
          can_go_on && last_gap[g] < allocators_[g].first_seen_page((page + 1) * kPageTokens);
    }
    if (!is_known) break;
    lease.shared_pages = page + 1;
    if (can_go_on) lease.cursors = at;
  }
  const int64_t reused = lease.cursors[0].pages - first;
  for (size_t g = 0; g < groups_.size(); ++g) {
    for (const int64_t page : part(found[g], 0, reused)) {
      page == kNoPage ? allocators_[g].skip_page(lease.sequence)
                      : allocators_[g].attach(lease.sequence, page);
    }
    allocators_[g].drop_unseen(lease.sequence);
  }
  return reused * kPageTokens;
}

void CacheManager::plan_snapshots(const Lease& lease, int64_t count, int64_t prompt_tokens) {
  Ints pages = sequence(length(lease) / kPageTokens, pages_for(length(lease) + count) - 1);
  std::erase_if(pages, [&](int64_t page) { return !wants_snapshot(lease, page, prompt_tokens); });
  for (BlockAllocator& allocator : allocators_) {
    if (shares_prefixes_ && allocator.holds_states()) {
      allocator.set_snapshots(lease.sequence, pages);
    }
  }
}

void CacheManager::make_room(std::span<const Decoder::Row> rows) {
  for (size_t g = 0; g < groups_.size(); ++g) {
    BlockAllocator& allocator = allocators_[g];
    const auto needed = [&] {
      return sum_over(rows, [&](const Decoder::Row& row) {
        return allocator.pages_to_add(row.sequence, std::ssize(row.tokens));
      });
    };
    prefixes_[g].evict_until_free(needed());
    // The earliest go first, since a later one saves more work.
    for (const Decoder::Row& row : rows) {
      const Ints& snapshots = allocator.at(row.sequence).snapshots;
      while (!snapshots.empty() && needed() > allocator.free_pages()) {
        allocator.set_snapshots(row.sequence, part(snapshots, 1));
      }
    }
  }
}

void CacheManager::keep_full_pages(Lease& lease, const Ints& tokens, int64_t prompt_tokens) {
  const int64_t prompt_pages = prompt_tokens / kPageTokens;
  for (size_t g = 0; shares_prefixes_ && g < groups_.size(); ++g) {
    BlockAllocator& allocator = allocators_[g];
    // The next chat turn may replace the prompt's last tokens, so start the window a page earlier.
    const auto is_seen_from = [&](int64_t page, int64_t end) {
      return allocator.first_seen_page((end - 1) * kPageTokens) <= page && page < end;
    };
    const BlockAllocator::Sequence& held = allocator.at(lease.sequence);
    PrefixCache::Cursor& cursor = lease.cursors[g];
    while ((cursor.pages + 1) * kPageTokens <= held.length) {
      const int64_t page = cursor.pages;
      const PrefixCache::Key key = PrefixCache::next_key(cursor, tokens);
      const bool is_new = prefixes_[g].insert(cursor, tokens, held.pages.at(page - held.dropped));
      const bool stays = allocator.holds_states()
                             ? wants_snapshot(lease, page, prompt_tokens)
                             : allocator.window() == 0 ||
                                   page < std::min(kKeptFirstPages, pages_for(prompt_tokens)) ||
                                   is_seen_from(page, prompt_pages) ||
                                   is_seen_from(page, lease.shared_pages);
      if (is_new && !stays) lease.passing[g].emplace_back(page, key);
    }
    allocator.drop_unseen(lease.sequence);
    const int64_t first_seen = allocator.first_seen_page(cursor.pages * kPageTokens);
    for (auto& passing = lease.passing[g]; !passing.empty() && passing.front().first < first_seen;
         passing.pop_front()) {
      prefixes_[g].forget(passing.front().second);
    }
  }
}

CacheStatistics CacheManager::statistics() const {
  int64_t bytes = 0, prefix_bytes = 0, held_bytes = 0;
  for (size_t g = 0; g < groups_.size(); ++g) {
    const int64_t used = groups_[g].pages - allocators_[g].free_pages();
    bytes += groups_[g].pages * groups_[g].page_bytes();
    prefix_bytes += prefixes_[g].pages() * groups_[g].page_bytes();
    held_bytes += used * groups_[g].page_bytes();
  }
  const int64_t page = page_bytes_of(groups_);
  return {bytes / page, bytes / page - held_bytes / page, prefix_bytes / page};
}

}  // namespace flambeau
