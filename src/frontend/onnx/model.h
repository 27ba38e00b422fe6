// An ONNX model as its file has it. Weights are not copied.
#pragma once

#include <map>
#include <variant>

#include "frontend/onnx/stored_tensor.h"

namespace flambeau::onnx {

struct Graph;

struct Attribute {
  /// A list of any kind is empty as `Ints`. std::monostate is a kind that no converter reads.
  std::variant<std::monostate, int64_t, double, std::string, Ints, std::vector<double>,
               std::vector<std::string>, StoredTensor, std::shared_ptr<const Graph>>
      value;
  /// In a function's body: the attribute of the caller that this one stands for.
  std::string reference = {};
};

using Attributes = std::map<std::string, Attribute, std::less<>>;

struct GraphNode {
  std::string name;
  /// "Conv" for ONNX's own operators, and "com.microsoft.Gelu" for those of other domains.
  std::string op;
  std::string domain, overload;
  /// An optional one that is left out has an empty name.
  std::vector<std::string> inputs, outputs;
  Attributes attributes;
  /// The PyTorch module that it came from, if the exporter recorded that.
  std::string module;

  std::vector<const Graph*> subgraphs() const;
  /// Its name, or else its first output's.
  std::string label() const { return name.empty() && !outputs.empty() ? outputs[0] : name; }
};

/// The declaration of an input or an output.
struct Port {
  /// A number, a name, or unknown.
  using Size = std::variant<std::monostate, int64_t, std::string>;

  std::string name;
  std::string kind;  ///< "tensor", "sequence", "map" and so on. Empty if it is not declared.
  ElementType element = {};
  std::optional<std::vector<Size>> shape = std::nullopt;
};

struct Graph {
  std::string name, description;
  std::vector<GraphNode> nodes;
  std::vector<StoredTensor> initializers;
  /// Old files list their initializers among the inputs. These are without them.
  std::vector<Port> inputs, outputs;
};

/// The version of each domain's operators. ONNX's own domain is "".
using Opsets = std::map<std::string, int64_t>;

struct LocalFunction {
  Graph body;
  Attributes defaults;
  Opsets opsets;
};

struct Model {
  Graph graph;
  Opsets opsets;
  /// By `GraphNode::op` and `GraphNode::overload`.
  std::map<std::pair<std::string, std::string>, LocalFunction> functions;
  std::string producer, domain, description;
  int64_t version = INT64_MAX;
  std::map<std::string, std::string> metadata;
  /// The files of external data that it has mapped.
  std::vector<std::filesystem::path> external_files;

  const LocalFunction* function_of(const GraphNode& node) const;
};

/// ONNX has no magic number, so this goes by the file's first field, or else by its name.
bool is_model(std::string_view file, const std::filesystem::path& path);

/// External data is looked for beside `path`, which is empty for a model that is only in memory.
Model parse_model(const Bytes& file, const std::filesystem::path& path = {});

}  // namespace flambeau::onnx
