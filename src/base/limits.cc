#include "base/limits.h"

#include "base/error.h"

namespace flambeau {

void Limit::refuse() const {
  throw FormatError(cat("the limit of ", most, " ", what, " is passed"));
}

void check_json_nesting(std::string_view text) {
  int64_t depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      for (++i; i < text.size() && text[i] != '"';) i += text[i] == '\\' ? 2 : 1;
    } else if (text[i] == ']' || text[i] == '}') {
      --depth;
    } else if (text[i] == '[' || text[i] == '{') {
      kJsonNesting.check(++depth);
    }
  }
}

}  // namespace flambeau
