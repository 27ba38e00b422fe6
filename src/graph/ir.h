// Graph IR: pure functions of tensors, in SSA form. See docs/ir.md.
#pragma once

#include <memory>

#include "base/file.h"
#include "graph/op.h"

namespace flambeau {

struct Node;

/// Nodes run in order.
struct Function {
  Values params;
  std::vector<Node> nodes;
  Values results;
};

struct Node {
  Op op;
  Values inputs;
  Values outputs = {};
  /// A region sees the values and symbols that are defined before its node.
  std::vector<Function> regions = {};
  std::shared_ptr<const Origin> origin = nullptr;

  template <class T>
  const T* as() const {
    return std::get_if<T>(&op);
  }
  template <class T>
  bool is() const {
    return std::holds_alternative<T>(op);
  }
  const Value& output() const { return outputs.at(0); }
};

/// Row-major data. A weight read from text has a name but no bytes.
struct Constant {
  Value value;
  std::string name;
  Bytes data;
  /// False for a buffer or a plain tensor, such as a mask or a table of sines.
  bool is_learned = true;
  /// Whether some method of the artifact is known to multiply by this constant's transpose, and so
  /// will pack it.
  bool is_multiplied = false;
};

/// One parameter of the main function.
struct Parameter {
  std::string name;
  /// Set for state: a session keeps the tensor between calls, starting from this constant.
  std::optional<Value> initial = std::nullopt;
  /// Whether the function writes to it. If so, its new value is among the last results.
  bool written = false;
  /// If not empty, the strides that the caller's tensor must have.
  Exprs strides = {};
  /// If not empty, the shape that it was exported with. Benchmarks use it.
  Ints example = {};
  /// If not empty, the parameter is an opaque object, such as a KV cache, and this names its type.
  std::string object = {};
  /// If not empty, the value is the caller's tensor with its axes in this order.
  Ints order = {};
  /// Whether the caller's tensor is complex, and the value has a last axis for its two parts.
  bool is_complex = false;

  /// The type that the caller sees, given the type of the value in the graph.
  TensorType type_for_caller(TensorType type) const {
    if (is_complex) type = type.as_complex();
    return {type.dtype,
            order.empty() ? type.shape : picked(type.shape, inverse_permutation(order))};
  }
};

/// How a weight is stored, for `inspect`. Only quantised models have these.
struct WeightNote {
  std::string name, format;
  std::string reason = {};  ///< Why it was not quantised, if it was not.

  auto operator<=>(const WeightNote&) const = default;
};

struct Module {
  std::vector<Constant> constants;
  /// Computes further constants, at compile time. `main` sees its results.
  Function prepare;
  /// Its results are the outputs, and then the new value of each written parameter.
  Function main;
  std::vector<Parameter> parameters;
  std::vector<std::string> outputs;
  /// How Python nests the tensors of a call, as JSON; see docs/artifact.md. May be empty.
  std::string structure;
  /// For each output, its object type, or "" for a tensor. May be empty.
  std::vector<std::string> output_objects = {};
  /// The positions of the outputs that are complex, in the sense of `Parameter::is_complex`.
  Ints complex_outputs = {};
  /// The name of the method that this module becomes in an artifact.
  std::string name = "main";
  std::vector<WeightNote> weight_notes = {};
};

/// The types of a node's results. Throws an Error if the node is malformed.
Types infer_types(const Op& op, Operands& in, const std::vector<Function>& regions);

/// Throws an Error if anything is used before it is defined, or has another type than it should.
void verify(const Module& module);

/// The node's inputs, and the values that its regions take from outside.
Values used_values(const Node& node);
/// The values that a function uses and does not define, each once.
Values free_values(const Function& function);
/// The symbols in the node's fields and types, and in its regions.
Exprs mentioned_symbols(const Node& node);
/// The stored constants, and those that `prepare` computes.
ValueSet constants_of(const Module& module);
/// How often the nodes and results of a function use each value.
ByValue<int> count_uses(const Function& function);

std::string print(const Module& module);
/// Two functions print the same if they differ only by a renaming of values and symbols.
std::string print(const Function& function);
/// Whether `text` begins as a module does.
bool looks_like_text_ir(std::string_view text);
Module parse_module(std::string_view text);

}  // namespace flambeau
