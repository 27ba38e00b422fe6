// How the paged KV cache and generated code share keys and values. Stored artifacts depend on it.
//
// pool         [pages, 2, heads, kPageTokens * width], for one layer. A page has each head's keys
//              as [width, kPageTokens], and then its values, as [kPageTokens, width].
// block table  [sequences, most pages]: where in the pool each page of a sequence lies.
// tokens       [tokens, 2]: each new token's row of the block table, and the position of the last
//              key that it sees, from that row's first token.
// runs         [runs, 2]: the first token and the count of each run of at most kRunTokens
//              neighbours in one sequence.
#pragma once

#include <cstdint>

namespace flambeau {

inline constexpr int64_t kPageTokens = 16;
inline constexpr int64_t kRunTokens = 16;

inline constexpr const char *kCacheType = "flambeau.PagedCache", *kStepType = "flambeau.CacheStep";

}  // namespace flambeau
