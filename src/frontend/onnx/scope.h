// Walks the nodes of one ONNX graph: the main one, a branch, a loop's body or a function.
#pragma once

#include "frontend/onnx/order.h"
#include "graph/builder.h"

namespace flambeau::onnx {

/// What a name in a graph stands for.
struct Binding {
  /// An optional that is empty, a tensor, or a sequence.
  std::variant<std::monostate, Tensor, Tensors> value = {};
  /// Of a constant: its type in the file, which may be narrower than the tensor's dtype.
  ElementType stored_as = {};
  /// Whether it only stands in for the result of an obstacle, so that later nodes can be examined.
  bool is_guess = false;

  static Binding unknown() { return {.is_guess = true}; }
  bool is_empty() const { return std::holds_alternative<std::monostate>(value); }
  const Tensor& tensor() const;
  const Tensors& sequence() const;
};

using Bindings = std::vector<Binding>;

inline constexpr std::string_view kGiveShapes =
    "give example shapes for the inputs, with --shape or shapes=";

/// A converter's refusal that example shapes would lift.
struct DependsOnSizes : UnsupportedError {
  using UnsupportedError::UnsupportedError;
};

/// What all the graphs of one model share.
class Context {
 public:
  explicit Context(const Model& of) : model(of), orders(of) {}

  const Model& model;
  const Orders orders;
  const std::shared_ptr<KnownNumbers> known = std::make_shared<KnownNumbers>();
  std::vector<Constant> constants;
  bool has_examples = false;
  int64_t imported_nodes = 0;

  /// Equal tensors give the same value.
  Binding constant(const StoredTensor& tensor, const std::string& name);

  void add_obstacle(const std::string& message, bool needs_shapes = false);
  /// Nodes that fail for the same reason are reported together.
  void add_obstacle(const GraphNode& node, const std::string& reason, bool needs_shapes = false);
  void report() const;

 private:
  struct Obstacle {
    std::string op, reason;
    std::vector<std::string> nodes = {};
  };

  std::map<std::tuple<DType, Ints, std::string_view>, Value> values_;
  std::vector<Obstacle> obstacles_;
  std::map<std::pair<std::string, std::string>, size_t> positions_;
  bool only_needs_shapes_ = true;
};

/// Throws an Error if a fixed size is negative, or their product is past the limit.
void require_countable(const Shape& shape);

class Scope {
 public:
  Scope(Context& context, const Graph& graph)
      : context_(context), graph_(graph), opsets_(context.model.opsets) {}

  /// Imports the graph into `b`, and returns its outputs.
  Bindings run(Builder& b, const Bindings& inputs);
  /// The same for a subgraph, which sees this graph's names.
  Bindings run_nested(const Graph& graph, Builder& b, const Bindings& inputs) const;

  Context& context() const { return context_; }
  int64_t opset(const GraphNode& node) const;
  bool is_used(const std::string& name) const {
    return context_.orders.of(graph_).used.contains(name);
  }
  /// Whether the graph reads the result of an obstacle from an enclosing one.
  bool reads_guess(const Graph& nested) const;

 private:
  void import_node(Builder& b, const GraphNode& node);
  Bindings call(Builder& b, const LocalFunction& function, const GraphNode& node,
                Bindings inputs) const;
  void examine(const GraphNode& node) const;
  Attributes attributes_of(const GraphNode& node) const;
  Binding find(const std::string& name) const;

  Context& context_;
  const Graph& graph_;
  Opsets opsets_;
  const Scope* outer_ = nullptr;
  Attributes arguments_;  ///< In a function: the attributes of its call.
  std::map<std::string, std::variant<Binding, const StoredTensor*>> names_;
};

}  // namespace flambeau::onnx
