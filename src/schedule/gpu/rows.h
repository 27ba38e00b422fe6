// The generator for any formula. The axes that its reductions depend on are its rows, and the rest
// are its columns.
//   a thread group for each row
//     each reduction             a grid-stride loop, and then a block reduction
//     for each column            a grid-stride loop
#pragma once

#include "schedule/axes.h"
#include "schedule/gpu/thread_group.h"

namespace flambeau::gpu {

class Rows {
 public:
  /// `destination` says, from an element's index, what its store will need to know.
  Rows(const Tensor& value, const std::function<Exprs(const Index&)>& destination);

  Expr blocks() const { return layout_.blocks(extents_of(rows_)); }

  using Store = std::function<void(const Exprs& destination, const Expr& element)>;
  void write(Writer& w, const ThreadId& id, const Store& store) const;

 private:
  Exprs rows_, columns_;
  Exprs exprs_;  ///< The destination, and then the element.
  GroupShape layout_;
};

}  // namespace flambeau::gpu
