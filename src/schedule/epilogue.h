// Where a tiled operator's results go.
#pragma once

#include "graph/formulas.h"
#include "loops/writer.h"

namespace flambeau {

/// Stores a kernel's results. If there are several, the last node converts or quantises the
/// kernel's *main value*. Each result that this class stores is that value, or a pointwise
/// conversion of it.
class Stores {
 public:
  Stores(Writer& w, const Function& body, const Arrays& outs);

  const Value& main() const { return main_; }
  /// Where the results of the element at a row-major offset go, as loads. Quantised ones are left
  /// out.
  Exprs places(const Expr& offset) const;
  /// Takes one element of the main value, by its row-major offset.
  void operator()(const Expr& offset, const Expr& value) const;

 private:
  Writer& w_;
  const Function& body_;
  const Arrays& outs_;
  Value main_;
};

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

  /// The length of a quantisation block if the kernel ends by quantising, and otherwise zero. If it
  /// is not zero, the generator calls `write_block` instead of `operator()`.
  int64_t block() const { return quantiser_ == nullptr ? 0 : quantiser_->block; }

  void operator()(const Index& at, const Expr& element) const;
  /// `element` gives each element from its position in the block. The elements are consecutive in
  /// row-major order, and none past the end of a row is asked for.
  void write_block(const std::function<Element(const Expr&)>& element) const;

  /// The memory that the epilogue reads and writes for one element, as loads. Quantised outputs are
  /// left out.
  Exprs accesses(const Index& at) const;

 private:
  /// The row-major offset and the final value of one element.
  std::pair<Expr, Expr> offset_and_value(const Element& element) const;

  Writer& w_;
  const Function& body_;
  const Node& anchor_;
  const KernelFormulas& formulas_;
  const Arrays& outs_;
  const Quantise* quantiser_;
  Stores stores_;
};

}  // namespace flambeau
