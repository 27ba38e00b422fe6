// Walks the nodes of one exported graph, in order.
#pragma once

#include <set>

#include "graph/probe.h"
#include "importer/aliases.h"
#include "importer/converter.h"
#include "importer/obstacles.h"
#include "importer/symbols.h"

namespace flambeau {

/// What a name in the graph stands for: a tensor, a number, or a literal such as None.
using Binding = std::variant<Arg, Alias>;
using Bindings = std::vector<Binding>;

class GraphImporter {
 public:
  GraphImporter(const pt2::Graph& graph, Builder& b, SymbolTable symbols, Obstacles& obstacles,
                const CustomOperators& custom)
      : graph_(graph),
        b_(b),
        symbols_(std::move(symbols)),
        obstacles_(obstacles),
        custom_(custom) {}

  /// Gives the graph's outputs. Notes the tensors that each node gives in `probes`, if that is set.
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
  Results call_converter(const pt2::Node& node, const Conversion& conversion,
                         std::optional<DType> precision);
  Binding result_of(const pt2::Node& node, const Conversion& conversion, size_t position,
                    const Tensor& formula, const pt2::TensorMeta& meta);
  Arg evaluate(const pt2::Argument& argument);
  void bind(const pt2::Argument& output, Binding binding);
  void bind_placeholders(const pt2::Node& node);
  Tensor conform(const Tensor& formula, const pt2::TensorMeta& meta);
  Expr recorded_layout(const pt2::Node& node);
  Expr known(const pt2::Size& size) const;
  NamedArgs storage_of(const pt2::Node& node);
  Alias& alias_of(const pt2::Argument& argument);
  const pt2::TensorMeta& meta_of(const pt2::Argument& argument) const;

  const pt2::Graph& graph_;
  Builder& b_;
  SymbolTable symbols_;
  Obstacles& obstacles_;
  const CustomOperators& custom_;
  std::map<std::string, Binding> names_;
  std::set<std::string> used_;
  bool autocast_ = false;
};

/// Whether the operator asks how a tensor lies in memory, which needs no converter.
bool asks_layout(std::string_view op);

/// A tensor's current value, or a number as a tensor of rank zero.
Tensor as_tensor(Builder& b, Binding binding);

/// The nodes whose results are used, or that do more than give results. Adds the names that they
/// and the outputs use to `live`.
std::vector<const pt2::Node*> needed_nodes(const pt2::Graph& graph, std::set<std::string>& live);

}  // namespace flambeau
