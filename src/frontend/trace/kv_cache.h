// Lowers a step over the paged KV cache: built-in calls keep the block table, a scatter appends the
// new keys and values in place, and a kernel attends.
#pragma once

#include "graph/builder.h"
#include "graph/calls.h"

namespace flambeau {

/// The calls that take new tokens through the paged cache.
class CacheStepCalls {
 public:
  CacheStepCalls(Builder& b, const Tensor& cache, const Tensor& sequences, const Tensor& counts,
                 const Expr& tokens);

  const Value& positions() const { return begin_.positions; }
  /// Each tensor is [tokens, heads, width]. Keys and values are stored as `page_dtype`.
  Value attend(Builder& b, int64_t layer, const Tensors& query_key_value, const PagedAttention& op,
               DType page_dtype) const;

 private:
  builtin::BeginStep<InGraph> begin_;
};

/// Commits each step that the function begins. That comes last, so that nothing can fail after it.
void commit_cache_steps(Function& function);

}  // namespace flambeau
