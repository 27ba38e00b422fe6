// The formulas behind nodes: what fusion, layout and scheduling all reason from.
#pragma once

#include "graph/ir.h"
#include "loops/writer.h"

namespace flambeau {

/// The node's result, as a formula over the node's inputs.
Tensor formula_of(const Node& node);

/// The places where `formula` reads `source`.
Exprs reads_of(const Tensor& formula, const Value& source);

/// Returns the index of the element of `formula` that reads `source` at `at`. The formula must read
/// each element of `source` exactly once, and only permute axes; otherwise returns nullopt.
std::optional<Index> follow_permutation(const Tensor& formula, const Value& source,
                                        const Index& at);
/// Like `follow_permutation`, but the formula may also be a reshape.
std::optional<Index> follow(const Tensor& formula, const Value& source, const Index& at);

/// The tensors of a kernel's body as formulas over flat buffers.
class KernelFormulas {
 public:
  /// Makes a buffer for each parameter.
  explicit KernelFormulas(const Function& body);

  const Exprs& buffers() const { return buffers_; }
  /// Overrides the formula of a value. Call it before asking for anything computed from it.
  void set(const Value& value, const Tensor& formula) { known_.insert_or_assign(value, formula); }
  /// The value's formula, with everything that it is computed from inlined.
  Tensor of(const Value& value);
  Tensors of(const Values& values);

 private:
  Exprs buffers_;
  ByValue<const Node*> producers_;
  ByValue<Tensor> known_;
};

/// For each element of the kernel's result, the offset at which it reads the main operand. The main
/// operand is the tiled node's result, as if that were stored, or else the largest input.
std::optional<Tensor> main_offsets(const Function& body);

}  // namespace flambeau
