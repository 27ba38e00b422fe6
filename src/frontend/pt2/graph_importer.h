// Walks the nodes of one exported graph, in order.
#pragma once

#include <set>

#include "frontend/aten/converter.h"
#include "frontend/aten/support/batching.h"
#include "frontend/obstacles.h"
#include "frontend/pt2/aliases.h"
#include "frontend/pt2/symbols.h"
#include "graph/probe.h"

namespace flambeau {

/// What a name in the graph stands for: a tensor, a number, or a literal such as None.
using Binding = std::variant<Arg, Alias>;
using Bindings = std::vector<Binding>;

/// What all the graphs of one program share.
struct ImportContext {
  const CustomOperators& custom;
  bool is_decomposed;
  Obstacles obstacles = {};
  StrideGuard strides = {};
};

class GraphImporter {
 public:
  GraphImporter(const pt2::Graph& graph, Builder& b, SymbolTable symbols, ImportContext& context)
      : graph_(graph), b_(b), symbols_(std::move(symbols)), context_(context) {}

  /// Returns the graph's outputs. If `probes` is set, adds each node's result tensors to it.
  Bindings run(const Bindings& inputs, Probes* probes = nullptr);

  // For the higher-order operators of control_flow.h.

  Builder& builder() const { return b_; }
  /// Imports a subgraph into `b`.
  Bindings run_nested(const pt2::Argument& graph, Builder& b, const Bindings& inputs,
                      bool autocast = false) const;
  /// With lists flattened.
  Bindings bindings_of(const pt2::Argument& argument) const;

 private:
  void import_node(const pt2::Node& node);
  void probe(const pt2::Node& node, Probes& probes);
  Bindings convert(const pt2::Node& node, const Conversion& conversion);
  Args arguments_of(const pt2::Node& node, std::optional<DType> precision);
  Results call_converter(const pt2::Node& node, const Conversion& conversion, Args& args);
  Binding result_of(const pt2::Node& node, const Conversion& conversion, size_t position,
                    const Tensor& formula, const std::optional<Reinterpretation>& reinterpretation);
  bool inherits_obstacle(const pt2::Node& node) const;
  void write(const pt2::Argument& target, const Tensor& formula);
  Arg evaluate(const pt2::Argument& argument);
  void bind(const pt2::Argument& output, Binding binding);
  void bind_placeholders(const pt2::Node& node);
  Tensor conform(const Tensor& formula, const pt2::TensorMeta& meta);
  // In vmap.cc.
  void import_vmap(const pt2::Node& node);
  // In strides.cc.
  void note_operands(const pt2::Node& node);
  std::vector<StrideGuard::StrideClass> stride_classes_in(const pt2::Argument& argument) const;
  Expr aliases_as_recorded(const pt2::Node& node, const Shape& from, const Shape& to,
                           bool is_view) const;
  Expr recorded_layout(const pt2::Node& node);
  Expr known(const pt2::Size& size) const;
  NamedArgs storage_of(const pt2::Node& node);

  Alias& alias_of(const pt2::Argument& argument);
  const pt2::TensorMeta& meta_of(const pt2::Argument& argument) const;

  const pt2::Graph& graph_;
  Builder& b_;
  SymbolTable symbols_;
  ImportContext& context_;
  std::map<std::string, Binding> names_;
  std::set<std::string> used_;
  bool autocast_ = false;
  /// The tensors whose strides decide the strides of the current node's new results.
  std::vector<StrideGuard::StrideClass> layout_sources_;

  struct Vmap {
    aten::BatchedRegion region;
    std::vector<Alias> operands = {};
    Tensors results = {};
    /// For each result, the node that takes it out of the region, and its batch axis.
    std::vector<std::pair<const pt2::Node*, int64_t>> destinations = {};
  };
  std::vector<Vmap> vmaps_;  ///< Those that are open, the outermost first.
};

/// Whether the operator opens or closes a vmap, or takes a tensor into or out of one.
bool marks_vmap(std::string_view op);
/// Whether the operator queries a tensor's memory layout. Such operators need no converter.
bool asks_layout(std::string_view op);
/// Whether the node's result has the same strides whatever its operands have.
bool fixes_layout(const pt2::Node& node);
/// For an operator that may return its operand: whether that depends on the operand's strides.
bool strides_decide_aliasing(const pt2::Node& node);
bool is_channels_last(const pt2::TensorMeta& meta);

/// A tensor's current value, or a number as a tensor of rank zero.
Tensor as_tensor(Builder& b, Binding binding);

}  // namespace flambeau
