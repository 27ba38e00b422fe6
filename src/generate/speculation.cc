#include "generate/speculation.h"

#include <tuple>

namespace flambeau {

Ints draft_from_ngrams(const Ints& tokens, int64_t most) {
  // Prose repeats pairs of tokens by chance, and a wrong draft costs time.
  constexpr int64_t kChanceMatch = 2;
  const int64_t size = std::ssize(tokens), enough = most + kChanceMatch;
  int64_t longest = 0, next = 0;
  for (int64_t end = size - 1; end > 0 && longest < enough; --end) {
    int64_t length = 0;
    while (length < std::min(end, enough) &&
           tokens[end - 1 - length] == tokens[size - 1 - length]) {
      ++length;
    }
    if (length > longest) std::tie(longest, next) = std::pair(length, end);
  }
  Ints draft;
  for (; std::ssize(draft) < longest - kChanceMatch; ++next) {
    draft.push_back(next < size ? tokens[next] : draft[next - size]);
  }
  return draft;
}

}  // namespace flambeau
