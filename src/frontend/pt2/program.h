// An exported program, as its JSON describes it.
#pragma once

#include <map>
#include <memory>
#include <variant>

#include "base/error.h"
#include "base/file.h"
#include "expr/expr.h"
#include "frontend/opaque.h"

namespace flambeau::pt2 {

struct Graph;

/// A tensor or a symbolic number, by its name in the graph.
struct Name {
  std::string text;
  bool is_tensor = true;
};

struct Argument {
  /// std::monostate is None, and an Expr is a literal number.
  std::variant<std::monostate, Name, Expr, std::string, DType, std::vector<Argument>,
               std::shared_ptr<const Graph>, Opaque>
      value;

  template <class T>
  const T* as() const {
    return std::get_if<T>(&value);
  }
  /// Each name inside, in order.
  std::vector<Name> names() const;
};

/// Sizes are in sympy's notation, or plain integers; see symbols.h.
struct Size {
  std::string text;
  std::optional<int64_t> hint;  ///< Its value for the example inputs.
};

struct TensorMeta {
  std::optional<DType> dtype;  ///< Empty for one that Flambeau lacks.
  std::string dtype_name;
  std::vector<Size> sizes, strides;
  Size offset;
  std::string device = {};  ///< As JSON.
};

struct Node {
  std::vector<std::pair<std::string, Argument>> arguments;
  std::vector<Argument> outputs;
  Origin origin;  ///< Its `op` is the target, without "torch.ops.".
};

struct Graph {
  std::vector<Argument> inputs, outputs;
  std::vector<Node> nodes;
  std::map<std::string, TensorMeta> tensors;
  std::map<std::string, Size> numbers;
};

/// A parameter, buffer or constant: a view of a whole storage, which others may share.
struct Weight {
  std::string storage_name;
  Bytes storage;
  TensorMeta meta;
  bool is_parameter = true;
};

/// The pytree: how the flat inputs or outputs nest in Python.
struct Tree {
  enum class Kind : uint8_t { Leaf, Tuple, List, Dict, NamedTuple, Record } kind = Kind::Leaf;
  std::string type_name = {};
  std::vector<std::string> keys = {};  ///< As JSON, since dict keys may be numbers.
  std::vector<Tree> children = {};
  /// For a class that is registered as a pytree node: its context, the data that is not a child.
  std::optional<std::string> context = {};
};

struct Program {
  Graph graph;
  /// For each input of the graph, the name of its weight; empty for the user's own inputs.
  std::vector<std::string> input_weights;
  /// For each output of the graph, the graph input whose new value it is; empty for the user's own
  /// outputs.
  std::vector<std::string> output_targets;
  std::map<std::string, Weight> weights;
  std::map<std::string, Interval> ranges;
  std::map<std::string, std::string> size_names = {};  ///< The user's, as in `Dim("batch")`.
  std::vector<std::string> guards;
  Tree inputs, outputs;
  std::vector<std::string> argument_names;  ///< Of the positional arguments, then the keywords.
  /// Whether PyTorch has already tried to decompose the operators that have no converter.
  bool is_decomposed = false;
  /// What the module's results depend on although its export does not show it: any of "strides",
  /// "seed", and the names that docs/artifact.md lists for a call's structure.
  std::vector<std::string> depends_on = {};
};

/// Throws a FormatError if the JSON is not what torch 2.9 or later writes. Leaves `weights` empty.
Program parse_program(std::string_view json);

/// Adds the weights that a config file lists. `storage` gives the bytes of each payload.
void add_weights(Program& program, std::string_view config_json,
                 const std::function<Bytes(const std::string&)>& storage);

}  // namespace flambeau::pt2
