// Lowers a step over the paged KV cache: built-in calls keep the block table, and a scatter appends
// the new keys and values in place. A PagedAttention then takes the pool and the tables.
// Recurrent layers update their own pools in the same way.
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
  /// queries' type. `ahead` says how many later tokens each one sees too.
  Value attend(Builder& b, const PagedAttention& op, Tensors in,
               const std::optional<Tensor>& ahead) const;

  /// [tokens, heads, length]: the product of each query with the first `length` keys of its
  /// sequence. Those after the query's own token are arbitrary. `in` is as for `attend`.
  static Tensor products(Builder& b, const Tensors& in, const Expr& length);

  /// Each row of `x`, of [tokens, width], after the `count` rows before it in its sequence:
  /// [tokens, count + 1, width]. The layer's state is the last `count` rows, and starts as zeros.
  Value history(Builder& b, int64_t layer, const Tensors& tables, const Tensor& x,
                int64_t count) const;
  /// `in` has the operands of a Recurrence, from the queries on.
  Value recur(Builder& b, int64_t layer, const Tensors& tables, const Tensors& in) const;

  /// The tables of one group of recurrent layers.
  Tensors state_tables(Builder& b, int64_t group) const;
  /// The tables for self-attention in one group of the cache's layers: each token sees those before
  /// it.
  Tensors own_tables(Builder& b, int64_t group) const;
  /// The tables for cross-attention: each token sees all of its sequence's entry in `sources`.
  Tensors tables_of_sources(Builder& b, const Tensor& sources) const;

 private:
  Value open_states(Builder& b, int64_t layer, const Expr& elements) const;
  void close(Builder& b, int64_t layer, const Value& pool) const;

  builtin::BeginStep<InGraph> begin_;
};

/// Commits each cache step that the function begins. The commits come last, so that nothing can
/// fail after them.
void commit_cache_steps(Function& function);

}  // namespace flambeau
