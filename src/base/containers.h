// Small helpers over standard containers and variants.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "base/limits.h"

namespace flambeau {

using Ints = std::vector<int64_t>;
/// The shapes of some inputs, by name.
using Shapes = std::map<std::string, Ints>;

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

template <class Range, class Function>
auto mapped(const Range& items, Function function) {
  std::vector<std::decay_t<decltype(function(*std::begin(items)))>> result;
  result.reserve(std::size(items));
  for (const auto& item : items) result.push_back(function(item));
  return result;
}

template <class Range, class Item>
bool contains(const Range& items, const Item& item) {
  return std::find(std::begin(items), std::end(items), item) != std::end(items);
}

/// The index of `item`, or the size of `items` if it is not among them.
template <class Range, class Item>
int64_t position_of(const Range& items, const Item& item) {
  return std::find(std::begin(items), std::end(items), item) - std::begin(items);
}

template <class T>
std::vector<T> joined(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// A malformed program can ask for an axis that its tensor lacks, so these helpers check.
inline void require_within(int64_t begin, int64_t end, size_t size) {
  if (begin < 0 || begin > end || std::cmp_greater(end, size)) {
    throw std::out_of_range("an axis or an item is out of range");
  }
}

/// Items [begin, end).
template <class T>
std::vector<T> part(const std::vector<T>& items, int64_t begin, int64_t end) {
  require_within(begin, end, items.size());
  return {items.begin() + begin, items.begin() + end};
}

template <class T>
std::vector<T> part(const std::vector<T>& items, int64_t begin) {
  return part(items, begin, std::ssize(items));
}

template <class T>
std::vector<T> with(std::vector<T> items, int64_t position, std::type_identity_t<T> item) {
  items.at(position) = std::move(item);
  return items;
}

template <class T>
std::vector<T> without(std::vector<T> items, int64_t position) {
  require_within(position, position + 1, items.size());
  items.erase(items.begin() + position);
  return items;
}

template <class T>
std::vector<T> inserted(std::vector<T> items, int64_t position, std::type_identity_t<T> item) {
  require_within(position, position, items.size());
  items.insert(items.begin() + position, std::move(item));
  return items;
}

template <class T>
std::vector<T> picked(const std::vector<T>& items, const Ints& positions) {
  return mapped(positions, [&](int64_t position) { return items.at(position); });
}

/// The integers [begin, end).
inline Ints sequence(int64_t begin, int64_t end) {
  if (end <= begin) return {};
  kItems.check(static_cast<uint64_t>(end) - begin);
  Ints result(end - begin);
  std::iota(result.begin(), result.end(), begin);
  return result;
}

/// The axes, from the longest stride to the shortest. An axis of stride zero keeps its place.
inline Ints order_by_stride(const std::vector<double>& strides) {
  Ints order = sequence(0, std::ssize(strides)), moving = order;
  std::erase_if(moving, [&](int64_t axis) { return strides[axis] == 0; });
  Ints sorted = moving;
  std::ranges::sort(sorted, {}, [&](int64_t axis) { return std::pair(-strides[axis], axis); });
  for (size_t i = 0; i < moving.size(); ++i) order[moving[i]] = sorted[i];
  return order;
}

/// The given percentile of the values, without interpolation.
inline double percentile(std::vector<double> values, int64_t percent) {
  const auto place = values.begin() + (std::ssize(values) - 1) * percent / 100;
  std::ranges::nth_element(values, place);
  return *place;
}

inline Ints inverse_permutation(const Ints& order) {
  return mapped(sequence(0, std::ssize(order)), [&](int64_t i) { return position_of(order, i); });
}

}  // namespace flambeau
