// The formulas behind nodes: what fusion, layout and scheduling all reason from.
#pragma once

#include "graph/ir.h"
#include "loops/writer.h"

namespace flambeau {

/// The node's result over its own inputs.
Tensor formula_of(const Node& node);

/// The places where `formula` reads `source`.
Exprs reads_of(const Tensor& formula, const Value& source);

/// If `formula` reads each element of `source` for exactly one of its own, and only reorders axes
/// to do so, gives the index whose element reads `source` at `at`.
std::optional<Index> follow_permutation(const Tensor& formula, const Value& source,
                                        const Index& at);
/// The same, for a formula that reorders axes or reshapes.
std::optional<Index> follow(const Tensor& formula, const Value& source, const Index& at);

/// The tensors of a kernel's body as formulas over flat buffers.
class KernelFormulas {
 public:
  /// Makes a buffer for each parameter.
  explicit KernelFormulas(const Function& body);

  const Exprs& buffers() const { return buffers_; }
  /// Overrides the formula of a value. Call it before asking for anything computed from it.
  void set(const Value& value, const Tensor& formula) { known_.insert_or_assign(value, formula); }
  /// With everything that it is computed from inlined.
  Tensor of(const Value& value);
  Tensors of(const Values& values);

 private:
  Exprs buffers_;
  ByValue<const Node*> producers_;
  ByValue<Tensor> known_;
};

/// The offset that the kernel's main operand is read at, for each element of its result. That
/// operand is the tiled node's result, as if it were stored, or else the largest input.
std::optional<Tensor> main_offsets(const Function& body);

}  // namespace flambeau
