// Where a tiled operator's results go.
#pragma once

#include "graph/formulas.h"
#include "loops/writer.h"

namespace flambeau {

/// The nodes that follow a kernel's tiled one, and the store of the kernel's result.
class Epilogue {
 public:
  Epilogue(Writer& w, const Function& body, const Node& anchor, const KernelFormulas& formulas,
           const Array& out)
      : w_(w), body_(body), anchor_(anchor), formulas_(formulas), out_(out) {}

  /// Writes them for one element of the tiled node's result.
  void operator()(const Index& at, const Expr& element) const;

  /// The memory that they read and write for that element, as loads.
  Exprs accesses(const Index& at) const;

 private:
  Store store_of(const Index& at, const Expr& element) const;

  Writer& w_;
  const Function& body_;
  const Node& anchor_;
  const KernelFormulas& formulas_;
  const Array& out_;
};

}  // namespace flambeau
