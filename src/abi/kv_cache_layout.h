// How the paged KV cache and generated code share keys and values. Stored artifacts depend on it.
//
// pool         [pages, 2, kv_heads, kPageTokens * head_dim], for one layer. A page has the keys of
//              each KV head as [head_dim, kPageTokens], and then the values of each as
//              [kPageTokens, head_dim].
// block table  [sequences, max pages]: the index in the pool of each page of a sequence.
// token table  [tokens, 2]: each new token's row of the block table, and the position of the last
//              key that it attends to, counted from that row's first token.
// query tiles  [tiles, 2]: the first token and the count of each tile, which is at most
//              kQueryTileTokens consecutive tokens of one sequence.
#pragma once

#include <cstdint>

namespace flambeau {

inline constexpr int64_t kPageTokens = 16;
inline constexpr int64_t kQueryTileTokens = 16;

inline constexpr const char *kCacheType = "flambeau.PagedCache", *kStepType = "flambeau.CacheStep";

}  // namespace flambeau
