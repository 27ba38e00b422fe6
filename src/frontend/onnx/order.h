// The structure of an ONNX graph: which nodes are needed, and in what order.
#pragma once

#include <set>

#include "frontend/onnx/model.h"

namespace flambeau::onnx {

struct Order {
  /// Those that the outputs depend on, each after the nodes that it reads from.
  std::vector<const GraphNode*> nodes;
  /// The names that those nodes and the outputs read.
  std::set<std::string> used;
  /// The ones among them that an enclosing graph must define.
  std::set<std::string> free;
};

/// The order of every graph in a model.
class Orders {
 public:
  /// Throws a FormatError for a cycle, for a name that is defined twice, and for functions that
  /// call themselves or expand too far.
  explicit Orders(const Model& model);

  const Order& of(const Graph& graph) const { return orders_.at(&graph); }

 private:
  struct Extent {
    int64_t nodes = 0, depth = 0;  ///< With every function inlined.
  };

  const Order& add(const Graph& graph);
  Extent measure(const Model& model, const Graph& graph, int64_t depth);

  std::map<const Graph*, Order> orders_;
  std::map<const Graph*, std::optional<Extent>> extents_;  ///< Unset while it is being measured.
};

}  // namespace flambeau::onnx
