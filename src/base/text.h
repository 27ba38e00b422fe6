// Building strings for messages and printed IR.
#pragma once

#include <sstream>
#include <string>
#include <string_view>

namespace flambeau {

/// Concatenates anything that can be written to a stream.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return std::move(out).str();
}

template <class Range, class Show>
std::string join(const Range& items, std::string_view separator, Show show) {
  std::ostringstream out;
  std::string_view pending;
  for (const auto& item : items) {
    out << pending << show(item);
    pending = separator;
  }
  return std::move(out).str();
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  return join(items, separator, [](const auto& item) { return item; });
}

/// `text` with each "{}" replaced by the next of `values`.
template <class Range>
std::string fill_in(std::string text, const Range& values) {
  size_t from = 0;
  for (const auto& value : values) {
    from = text.find("{}", from);
    if (from == std::string::npos) break;
    text.replace(from, 2, cat(value));
  }
  return text;
}

}  // namespace flambeau
