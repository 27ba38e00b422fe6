// Where a tiled operator's results go.
#pragma once

#include "graph/formulas.h"
#include "loops/writer.h"

namespace flambeau {

/// The nodes that follow a kernel's tiled one, and the stores of the kernel's results.
class Epilogue {
 public:
  /// One element of the tiled node's result.
  struct Element {
    Index at;
    Expr value;
  };

  Epilogue(Writer& w, const Function& body, const Node& anchor, const KernelFormulas& formulas,
           const Arrays& outs);

  /// Zero, unless the kernel ends by quantising. Then it is the length of a block, and the
  /// generator calls `write_block` in place of `operator()`.
  int64_t block() const { return quantiser_ == nullptr ? 0 : quantiser_->block; }

  void operator()(const Index& at, const Expr& element) const;
  /// `element` gives each element by its place in the block. They follow each other in row-major
  /// order, and those past the end of a row are not asked for.
  void write_block(const std::function<Element(const Expr&)>& element) const;

  /// The floats that it reads and writes for one element, as loads.
  Exprs accesses(const Index& at) const;

 private:
  /// What the formulas make of one element, and its row-major offset.
  std::pair<Expr, Expr> offset_and_value(const Element& element) const;

  Writer& w_;
  const Function& body_;
  const Node& anchor_;
  const KernelFormulas& formulas_;
  const Arrays& outs_;
  const Quantise* quantiser_;
};

}  // namespace flambeau
