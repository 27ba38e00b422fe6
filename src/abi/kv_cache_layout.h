// How the paged cache and generated code share keys and values. Stored artifacts depend on it.
//
// pool    [slabs, 2, heads, kPageTokens * width], for one layer. A slab is that layer's part of a
//         page: each head's keys as [width, kPageTokens], and then its values, transposed.
// pages   [sequences, most pages]: the slab of each page that a sequence still has.
// tokens  [tokens, 2]: each one's row of `pages`, and its position from that row's first token.
// blocks  [blocks, 2]: the first token and the count of each run of at most kBlockTokens
//         neighbours in one sequence.
#pragma once

#include <cstdint>

namespace flambeau {

inline constexpr int64_t kPageTokens = 16;
inline constexpr int64_t kBlockTokens = 16;

inline constexpr const char *kCacheType = "flambeau.PagedCache", *kStepType = "flambeau.CacheStep";

}  // namespace flambeau
