// Attention with its keys split among tasks, as in flash decoding, so that one query can keep many
// cores busy. Each part of the keys gives a partial softmax, and passes/lower/split_keys.cc merges
// them.
//
// The result has one more axis than the whole operator's, before its last, with an entry for each
// part. An entry holds the weighted sum of that part's values, and then two more elements: the
// highest score, which the weights are relative to, and the sum of the weights.
#pragma once

#include "graph/ops/attention.h"
#include "graph/ops/paged_attention.h"

namespace flambeau {

/// Blocks of a fixed size are dealt to the parts in turn. Which part a key falls in depends on its
/// position alone, so the result has the same bits at any thread count and in any batch.
struct SplitKv {
  /// Whole pages, and whole blocks of the dense generator.
  static constexpr int64_t kBlockKeys = 240;
  static constexpr int64_t kMostParts = 8;
  /// Where an entry's two further elements lie, after the values.
  enum Statistic : uint8_t { kMaximum, kTotal, kStatistics };

  /// The parts that so many keys need.
  static Expr count(const Expr& keys) { return clamp(ceil_div(keys, kBlockKeys), 1, kMostParts); }
  /// How many of the first `keys` keys fall in a part.
  static Expr keys_in(const Expr& part, const Expr& keys);
  /// The position among all keys of a part's key `k`.
  static Expr position(const Expr& part, const Expr& k);
};

// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): operators are never polymorphic.

/// It is never causal.
struct SplitAttention : Attention {
  static constexpr std::string_view name = "split_attention";

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  Cost cost(const Tensors& in) const;
};

/// It has no window. Sinks are left to the merging of the parts.
struct SplitPagedAttention : PagedAttention {
  static constexpr std::string_view name = "split_paged_attention";

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
};

// NOLINTEND(bugprone-derived-method-shadowing-base-method)

void write_tiled(const SplitAttention& op, const Tiling& tiling);
void write_tiled(const SplitPagedAttention& op, const Tiling& tiling);

}  // namespace flambeau
