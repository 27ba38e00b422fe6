#include "generate/prefix_cache.h"

#include <utility>

#include "abi/container.h"

namespace flambeau {

PrefixCache::Cursor PrefixCache::root(int64_t family, std::string_view salt) {
  return {-1 - family, static_cast<int64_t>(checksum(salt))};
}

PrefixCache::Key PrefixCache::next_key(const Cursor& cursor, const Ints& tokens) {
  Key key{cursor.node, cursor.owner};
  std::copy_n(tokens.begin() + cursor.pages * kPageTokens, kPageTokens, key.begin() + 2);
  return key;
}

std::optional<int64_t> PrefixCache::follow(Cursor& cursor, const Ints& tokens) {
  const auto found = nodes_.find(next_key(cursor, tokens));
  if (found == nodes_.end()) return std::nullopt;
  cursor = {found->second.id, cursor.owner, cursor.pages + 1};
  return found->second.page;
}

bool PrefixCache::insert(Cursor& cursor, const Ints& tokens, int64_t page) {
  const auto [entry, is_new] = nodes_.try_emplace(next_key(cursor, tokens));
  Node& node = entry->second;
  if (is_new) node = {next_id_++, kNoPage, forgotten_.insert(forgotten_.end(), entry->first)};
  const bool is_kept = node.page == kNoPage && page != kNoPage;
  if (is_kept) {
    allocator_.retain(node.page = page);
    by_age_.splice(by_age_.end(), forgotten_, node.age);
  }
  cursor = {node.id, cursor.owner, cursor.pages + 1};
  return is_kept;
}

void PrefixCache::forget(const Key& key) {
  const auto found = nodes_.find(key);
  if (found == nodes_.end() || found->second.page == kNoPage) return;
  allocator_.release({std::exchange(found->second.page, kNoPage)});
  forgotten_.splice(forgotten_.end(), by_age_, found->second.age);
}

void PrefixCache::touch(Cursor cursor, const Ints& tokens) {
  auto parent = by_age_.end(), forgotten_parent = forgotten_.end();
  while ((cursor.pages + 1) * kPageTokens <= std::ssize(tokens)) {
    const Key key = next_key(cursor, tokens);
    if (!follow(cursor, tokens)) return;
    const Node& node = nodes_.at(key);
    if (node.page == kNoPage) {
      forgotten_.splice(std::exchange(forgotten_parent, node.age), forgotten_, node.age);
    } else {
      by_age_.splice(parent, by_age_, node.age);
      if (!allocator_.holds_states()) parent = node.age;
    }
  }
}

void PrefixCache::evict_until_free(int64_t pages) {
  for (size_t left = by_age_.size(); left > 0 && allocator_.free_pages() < pages; --left) {
    if (allocator_.users(nodes_.at(by_age_.front()).page) > 1) {
      by_age_.splice(by_age_.end(), by_age_, by_age_.begin());
    } else {
      forget(by_age_.front());
    }
  }
  // Without a window, nothing after a forgotten page is of any use.
  const size_t most_forgotten = allocator_.window() == 0 ? 0 : 1 << 16;
  for (; forgotten_.size() > most_forgotten; forgotten_.pop_front()) {
    nodes_.erase(forgotten_.front());
  }
}

}  // namespace flambeau
