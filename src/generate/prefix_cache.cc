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
  if (is_new) node = {next_id_++, kForgotten, by_age_.insert(by_age_.end(), entry->first)};
  const bool is_kept = node.page == kForgotten;
  if (is_kept) {
    allocator_.retain(node.page = page);
    ++pages_;
  }
  cursor = {node.id, cursor.owner, cursor.pages + 1};
  return is_kept;
}

void PrefixCache::forget(const Key& key) {
  const auto found = nodes_.find(key);
  if (found == nodes_.end() || found->second.page == kForgotten) return;
  allocator_.release({std::exchange(found->second.page, kForgotten)});
  --pages_;
}

void PrefixCache::touch(Cursor cursor, const Ints& tokens) {
  auto parent = by_age_.end();
  while ((cursor.pages + 1) * kPageTokens <= std::ssize(tokens)) {
    const Key key = next_key(cursor, tokens);
    if (!follow(cursor, tokens)) return;
    const auto age = nodes_.at(key).age;
    by_age_.splice(parent, by_age_, age);
    parent = age;
  }
}

void PrefixCache::evict_until_free(int64_t pages) {
  constexpr int64_t kMostForgotten = 1 << 16;
  const auto is_full = [&] {
    return allocator_.free_pages() < pages || std::ssize(nodes_) - pages_ > kMostForgotten;
  };
  for (int64_t left = std::ssize(nodes_); left > 0 && is_full(); --left) {
    const auto oldest = nodes_.find(by_age_.front());
    if (const int64_t page = oldest->second.page;
        page != kForgotten && allocator_.users(page) > 1) {
      by_age_.splice(by_age_.end(), by_age_, by_age_.begin());
    } else {
      forget(oldest->first);
      nodes_.erase(oldest);
      by_age_.pop_front();
    }
  }
}

}  // namespace flambeau
