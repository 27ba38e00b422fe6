// How the paged KV cache and generated code share keys and values. Stored artifacts depend on it.
//
// pool         [pages, 2, kv_heads, kPageTokens * head_dim], for one layer. A page has the keys of
//              each KV head as [head_dim, kPageTokens], and then the values of each as
//              [kPageTokens, head_dim].
//              An int8 pool has `token_elements` for head_dim, and holds words of four bytes. The
//              keys are [width / 4, kPageTokens] words, each of four dimensions, and the values
//              [kPageTokens / 4, width] words, each of four tokens. After each come kPageTokens
//              float32 scales. A word has its four in the order 0, 2, 1, 3. The keys are rotated.
// block table  [sequences, max pages]: the index in the pool of each page of a sequence.
// token table  [tokens, 2]: each new token's row of the block table, and the position of the last
//              key that it attends to, counted from that row's first token.
// query tiles  [tiles, 2]: the first token and the count of each tile, which is at most
//              kQueryTileTokens consecutive tokens of one sequence.
//
// A recurrent layer has a state of fixed size in place of keys and values. A step never overwrites
// a state: it writes the new one to another page. In these tables, kNoPage stands for none.
// state pool   float32 [pages, elements], for one layer.
// runs         [sequences, 3]: the first of each sequence's new tokens, their count, and the page
//              of the state before them. A sequence without one starts from zeros.
// saves        [tokens, 2]: each new token's row of the runs, and the page for the state after it.
#pragma once

#include <cstdint>

#include "base/dtype.h"

namespace flambeau {

inline constexpr int64_t kPageTokens = 16;
inline constexpr int64_t kQueryTileTokens = 16;
inline constexpr int64_t kNoPage = -1;

/// An int8 key or value is padded to a multiple of this width, and has a scale of this many bytes.
inline constexpr int64_t kByteCacheWidth = 16, kScaleBytes = 4;

/// The elements of the pool that one token's key or value takes, in one head.
inline int64_t token_elements(DType dtype, int64_t head_dim) {
  if (dtype != DType::I8) return head_dim;
  return (head_dim + kByteCacheWidth - 1) / kByteCacheWidth * kByteCacheWidth + kScaleBytes;
}

inline constexpr const char *kCacheType = "flambeau.PagedCache", *kStepType = "flambeau.CacheStep";

}  // namespace flambeau
