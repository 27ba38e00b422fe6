// vmap: turns the nodes that were built for one example into nodes for the whole batch.
#pragma once

#include "frontend/aten/support/shapes.h"

namespace flambeau::aten {

/// Covers the nodes that are added to the builder between construction and `finish`.
class BatchedRegion {
 public:
  /// Unless `draws_differ`, all the examples get the same random numbers.
  BatchedRegion(Builder& b, const Expr& count, bool draws_differ);

  /// The current example of `x`, whose batch axis is `axis`.
  Tensor one_of(const Tensor& x, int64_t axis) const;
  /// Gives each result for all the examples, along a new first axis.
  Tensors finish(const Tensors& results) const;

 private:
  Builder& b_;
  int64_t start_;
  Expr count_, example_;  ///< `example_` is a symbol for the index in the batch.
  bool draws_differ_;
};

}  // namespace flambeau::aten
