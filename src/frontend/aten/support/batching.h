// vmap: what is built for one example is turned into nodes that do them all.
#pragma once

#include "frontend/aten/support/shapes.h"

namespace flambeau::aten {

/// It covers the nodes that the builder gets between its making and `finish`.
class BatchedRegion {
 public:
  /// Unless `draws_differ`, all the examples get the same random numbers.
  BatchedRegion(Builder& b, const Expr& count, bool draws_differ);

  /// One example, of those that lie along `axis`.
  Tensor one_of(const Tensor& x, int64_t axis) const;
  /// Gives each result for all the examples, along a new first axis.
  Tensors finish(const Tensors& results) const;

 private:
  Builder& b_;
  int64_t start_;
  Expr count_, example_;  ///< The second is a symbol for the number of the example.
  bool draws_differ_;
};

}  // namespace flambeau::aten
