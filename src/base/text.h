// Building strings for messages and printed IR.
#pragma once

#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace flambeau {

template <class T, class... Choices>
concept OneOf = (std::same_as<T, Choices> || ...);

template <class T>
  requires OneOf<std::decay_t<T>, std::string, std::string_view, const char*, char*, char>
void append_text(std::string& out, const T& text) {
  out += text;
}

template <std::integral T>
  requires(sizeof(T) > 1)
void append_text(std::string& out, T number) {
  out += std::to_string(number);
}

/// Concatenates anything that can be written to a stream. It needs none for what `append_text`
/// takes. The runtime keeps to those types, since streams would add 400 KB to a static program.
template <class... Parts>
std::string cat(const Parts&... parts) {
  if constexpr (requires(std::string text) { (append_text(text, parts), ...); }) {
    std::string text;
    (append_text(text, parts), ...);
    return text;
  } else {
    std::ostringstream out;
    (out << ... << parts);
    return std::move(out).str();
  }
}

template <class Range, class Show>
std::string join(const Range& items, std::string_view separator, Show show) {
  std::string text;
  std::string_view pending;
  for (const auto& item : items) {
    text.append(pending).append(cat(show(item)));
    pending = separator;
  }
  return text;
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  return join(items, separator, [](const auto& item) { return item; });
}

/// The pieces between the separators, including the empty ones.
inline std::vector<std::string> split_text(std::string_view text, char separator) {
  std::vector<std::string> pieces(1);
  for (const char c : text) {
    if (c == separator) {
      pieces.emplace_back();
    } else {
      pieces.back() += c;
    }
  }
  return pieces;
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
