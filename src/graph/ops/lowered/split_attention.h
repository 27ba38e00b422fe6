// Split-KV attention, as in flash decoding: the keys are split among tasks, so that one query can
// keep many cores busy. Each part of the keys gives a partial softmax, and
// passes/lower/split_keys.cc merges them.
//
// The result has one more axis than unsplit attention, before the last, with an entry for each
// part. An entry holds the weighted sum of that part's values, and then two more elements: the
// highest score, which the weights are relative to, and the sum of the weights.
#pragma once

#include "graph/ops/attention.h"
#include "graph/ops/paged_attention.h"

namespace flambeau {

/// Fixed-size blocks of keys are assigned to the parts round-robin. A key's part depends only on
/// its position, so the result has the same bits at any thread count and in any batch.
struct SplitKv {
  /// A multiple of the page size, and of the key block of the dense attention generator.
  static constexpr int64_t kBlockKeys = 240;
  static constexpr int64_t kMostParts = 8;
  /// The positions of an entry's two extra elements, after the values.
  enum Statistic : uint8_t { kMaximum, kTotal, kStatistics };

  /// The number of parts for this many keys.
  static Expr count(const Expr& keys) { return clamp(ceil_div(keys, kBlockKeys), 1, kMostParts); }
  /// How many of the first `keys` keys fall in a part.
  static Expr keys_in(const Expr& part, const Expr& keys);
  /// The position among all keys of a part's key `k`.
  static Expr position(const Expr& part, const Expr& k);
};

// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): operators are never polymorphic.

/// Split-KV dense attention. It is never causal.
struct SplitAttention : Attention {
  static constexpr std::string_view name = "split_attention";

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  Cost cost(const Tensors& in) const;
};

/// Split-KV paged attention. It has no sliding window. Sinks are applied when the parts are merged.
struct SplitPagedAttention : PagedAttention {
  static constexpr std::string_view name = "split_paged_attention";

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
};

// NOLINTEND(bugprone-derived-method-shadowing-base-method)

void write_tiled(const SplitAttention& op, const Tiling& tiling);
void write_tiled(const SplitPagedAttention& op, const Tiling& tiling);

}  // namespace flambeau
