// Limits on every input, so that a hostile or damaged one is refused promptly. The manual lists
// them in docs/limits.md.
#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>
#include <utility>

namespace flambeau {

struct Limit {
  int64_t most;
  std::string_view what;

  void check(std::integral auto amount) const {
    if (std::cmp_greater(amount, most)) refuse();
  }
  /// Throws a FormatError that states the limit.
  [[noreturn]] void refuse() const;
};

inline constexpr Limit kTextNesting{400, "levels of nesting"};
inline constexpr Limit kJsonNesting{200, "levels of nesting in JSON"};
inline constexpr Limit kExprDepth{2000, "levels in one expression"};
inline constexpr Limit kTerms{1024, "terms in one size"};
inline constexpr Limit kFactors{64, "factors in one term of a size"};
inline constexpr Limit kAxes{64, "axes of one tensor"};
inline constexpr Limit kItems{1 << 20, "items in one list"};
inline constexpr Limit kElements{int64_t{1} << 48, "elements of one tensor"};
inline constexpr Limit kGraphNodes{1 << 18, "nodes in an ONNX model, with its functions inlined"};
inline constexpr Limit kGraphNesting{32, "levels of nested graphs and functions"};
inline constexpr Limit kSizeTextBytes{1 << 16, "bytes of one size or guard"};
inline constexpr Limit kHeaderBytes{1 << 24, "bytes of a tensor file's header"};
inline constexpr Limit kProgramBytes{1 << 28, "bytes of a program's text"};

/// Call it before parsing: the JSON parser has no depth limit, and our code recurses on its result.
void check_json_nesting(std::string_view text);

}  // namespace flambeau
