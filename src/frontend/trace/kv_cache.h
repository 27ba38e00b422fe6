// Lowers a step over the paged KV cache: built-in calls keep the block table, and a scatter appends
// the new keys and values in place. A PagedAttention then takes the pool and the tables.
#pragma once

#include "graph/builder.h"
#include "graph/calls.h"

namespace flambeau {

/// The built-in calls for one step that adds new tokens to the paged cache.
class CacheStepCalls {
 public:
  CacheStepCalls(Builder& b, const Tensor& cache, const Tensor& sequences, const Tensor& counts,
                 const Expr& tokens);

  const Value& positions() const { return begin_.positions; }
  /// Stores a layer's new keys and values, of [tokens, kv_heads, head_dim], as `page_dtype`, and
  /// returns the layer's pool. Attention over that pool must not see more than `window` tokens.
  Value append(Builder& b, int64_t layer, const Tensors& tables, const Tensor& key,
               const Tensor& value, int64_t window, DType page_dtype) const;

  /// `in` has the float queries, the pool, its tables, and any bias and sinks. The result has the
  /// queries' type.
  Value attend(Builder& b, const PagedAttention& op, Tensors in) const;

  /// The tables for self-attention in one group of the cache's layers: each token sees those before
  /// it.
  Tensors own_tables(Builder& b, int64_t group) const;
  /// The tables for cross-attention: each token sees all of its sequence's entry in `sources`.
  Tensors tables_of_sources(Builder& b, const Tensor& sources) const;

 private:
  builtin::BeginStep<InGraph> begin_;
};

/// Commits each cache step that the function begins. The commits come last, so that nothing can
/// fail after them.
void commit_cache_steps(Function& function);

}  // namespace flambeau
