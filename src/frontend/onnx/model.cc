// The field numbers are those of onnx.proto.
#include "frontend/onnx/model.h"

#include <cstring>
#include <set>

#include "io/protobuf.h"

namespace flambeau::onnx {
namespace {

using protobuf::Field;
using protobuf::read_fields;

std::string domain_of(const Field& field) { return field.text() == "ai.onnx" ? "" : field.text(); }

std::string qualified(const std::string& domain, const std::string& name) {
  return domain.empty() ? name : cat(domain, ".", name);
}

void add_opset(const Bytes& message, Opsets& opsets) {
  std::string domain;
  int64_t version = 0;
  read_fields(message, [&](const Field& f) {
    if (f.number == 1) domain = domain_of(f);
    if (f.number == 2) version = f.integer();
  });
  opsets[domain] = std::max(opsets[domain], version);
}

std::vector<Port::Size> parse_shape(const Bytes& message) {
  std::vector<Port::Size> shape;
  read_fields(message, [&](const Field& dimension) {
    kAxes.check(shape.size() + 1);
    Port::Size& size = shape.emplace_back();
    read_fields(dimension.bytes(), [&](const Field& f) {
      if (f.number == 1 && f.integer() >= 0) size = f.integer();  // Some exporters write -1.
      if (f.number == 2 && !f.text().empty()) size = f.text();
    });
  });
  return shape;
}

Port parse_port(const Bytes& message) {
  static const std::map<uint64_t, std::string> kKinds{{1, "tensor"},        {4, "sequence"},
                                                      {5, "map"},           {7, "opaque object"},
                                                      {8, "sparse tensor"}, {9, "optional"}};
  Port port;
  const auto read_type = [&](const Field& type) {
    if (kKinds.contains(type.number)) port.kind = kKinds.at(type.number);
    if (type.number != 1) return;
    read_fields(type.bytes(), [&](const Field& f) {
      if (f.number == 1) port.element = {f.integer()};
      if (f.number == 2) port.shape = parse_shape(f.bytes());
    });
  };
  read_fields(message, [&](const Field& f) {
    if (f.number == 1) port.name = f.text();
    if (f.number == 2) read_fields(f.bytes(), read_type);
  });
  return port;
}

/// "b.c", from PyTorch's record of the enclosing modules: "['', 'b', 'b.c', 'linear_3']".
std::string innermost_module(std::string_view scopes) {
  const size_t end = scopes.rfind("', '");
  if (end == std::string_view::npos || end == 0) return "";
  const size_t begin = scopes.rfind('\'', end - 1) + 1;
  return std::string(scopes.substr(begin, end - begin));
}

class ModelParser {
 public:
  explicit ModelParser(const std::filesystem::path& path) : external_(path) {}

  Model parse(const Bytes& file) {
    Model model;
    bool has_graph = false;
    read_fields(file, [&](const Field& f) {
      switch (f.number) {
        case 2: model.producer = f.text(); break;
        case 4: model.domain = f.text(); break;
        case 5: model.version = f.integer(); break;
        case 6: model.description = f.text(); break;
        case 7: model.graph = graph(f.bytes(), 0), has_graph = true; break;
        case 8: add_opset(f.bytes(), model.opsets); break;
        case 14: model.metadata.insert(parse_entry(f.bytes())); break;
        case 25: add_function(f.bytes(), model); break;
        default: break;
      }
    });
    if (!has_graph || model.opsets.empty()) {
      throw FormatError(cat("the file has no ", has_graph ? "opset" : "graph",
                            ": it is cut short, or is not an ONNX model"));
    }
    model.external_files = external_.files();
    return model;
  }

 private:
  void count_item() { kItems.check(++items_); }

  Graph graph(const Bytes& message, int depth) {
    kGraphNesting.check(depth);
    Graph result;
    read_fields(message, [&](const Field& f) {
      count_item();
      switch (f.number) {
        case 1: result.nodes.push_back(node(f.bytes(), depth)); break;
        case 2: result.name = f.text(); break;
        case 5: result.initializers.push_back(parse_tensor(f.bytes(), external_)); break;
        case 10: result.description = f.text(); break;
        case 11: result.inputs.push_back(parse_port(f.bytes())); break;
        case 12: result.outputs.push_back(parse_port(f.bytes())); break;
        case 15: throw UnsupportedError("the model has sparse initializers; store them as dense");
        default: break;
      }
    });
    std::set<std::string_view> stored;
    for (const StoredTensor& tensor : result.initializers) stored.insert(tensor.name);
    std::erase_if(result.inputs, [&](const Port& port) { return stored.contains(port.name); });
    return result;
  }

  GraphNode node(const Bytes& message, int depth) {
    GraphNode result;
    read_fields(message, [&](const Field& f) {
      switch (f.number) {
        case 1: result.inputs.push_back(f.text()); break;
        case 2: result.outputs.push_back(f.text()); break;
        case 3: result.name = f.text(); break;
        case 4: result.op = f.text(); break;
        case 5: add_attribute(f.bytes(), depth, result.attributes); break;
        case 7: result.domain = domain_of(f); break;
        case 8: result.overload = f.text(); break;
        case 9:
          if (const auto [key, text] = parse_entry(f.bytes());
              key == "pkg.torch.onnx.name_scopes") {
            result.module = innermost_module(text);
          }
          break;
        default: break;
      }
      kItems.check(result.inputs.size() + result.outputs.size());
    });
    result.op = qualified(result.domain, result.op);
    return result;
  }

  void add_attribute(const Bytes& message, int depth, Attributes& attributes) {
    count_item();
    std::string name, floats;
    Attribute made;
    Ints integers;
    std::vector<std::string> texts;
    int64_t type = 0;
    read_fields(message, [&](const Field& f) {
      switch (f.number) {
        case 1: name = f.text(); break;
        case 2: made.value = double{f.real()}; break;
        case 3: made.value = f.integer(); break;
        case 4: made.value = f.text(); break;
        case 5: made.value = parse_tensor(f.bytes(), external_); break;
        case 6: made.value = std::make_shared<const Graph>(graph(f.bytes(), depth + 1)); break;
        case 7: f.append_fixed(floats); break;
        case 8: f.append_integers(integers); break;
        case 9: count_item(), texts.push_back(f.text()); break;
        case 20: type = f.integer(); break;
        case 21: made.reference = f.text(); break;
        default: break;
      }
    });
    std::vector<float> reals(floats.size() / sizeof(float));
    if (!reals.empty()) std::memcpy(reals.data(), floats.data(), reals.size() * sizeof(float));
    // A writer may leave out a value that is zero or empty.
    if (made.value.index() == 0) {
      if (type == 1) made.value = 0.0;
      if (type == 2) made.value = int64_t{0};
      if (type == 3) made.value = std::string();
      if ((type >= 6 && type <= 8) || !integers.empty()) made.value = std::move(integers);
      if (!reals.empty()) made.value = std::vector<double>(reals.begin(), reals.end());
      if (!texts.empty()) made.value = std::move(texts);
    }
    if (!attributes.emplace(name, std::move(made)).second) {
      throw FormatError(cat("a node has the attribute '", name, "' twice"));
    }
  }

  void add_function(const Bytes& message, Model& model) {
    LocalFunction function;
    std::string domain, overload;
    read_fields(message, [&](const Field& f) {
      count_item();
      switch (f.number) {
        case 1: function.body.name = f.text(); break;
        case 4: function.body.inputs.push_back({f.text(), ""}); break;
        case 5: function.body.outputs.push_back({f.text(), ""}); break;
        case 7: function.body.nodes.push_back(node(f.bytes(), 1)); break;
        case 9: add_opset(f.bytes(), function.opsets); break;
        case 10: domain = domain_of(f); break;
        case 11: add_attribute(f.bytes(), 1, function.defaults); break;
        case 13: overload = f.text(); break;
        default: break;
      }
    });
    const std::pair key(qualified(domain, function.body.name), overload);
    model.functions.emplace(key, std::move(function));
  }

  ExternalData external_;
  int64_t items_ = 0;
};

}  // namespace

std::vector<const Graph*> GraphNode::subgraphs() const {
  std::vector<const Graph*> graphs;
  for (const auto& [key, attribute] : attributes) {
    if (const auto* graph = std::get_if<std::shared_ptr<const Graph>>(&attribute.value)) {
      graphs.push_back(graph->get());
    }
  }
  return graphs;
}

const LocalFunction* Model::function_of(const GraphNode& node) const {
  const auto found = functions.find({node.op, node.overload});
  return found == functions.end() ? nullptr : &found->second;
}

bool is_model(std::string_view file, const std::filesystem::path& path) {
  return file.starts_with('\x08') || (path.extension() == ".onnx" && !file.starts_with("PK"));
}

Model parse_model(const Bytes& file, const std::filesystem::path& path) {
  if (file.view.starts_with("version https://git-lfs")) {
    throw FormatError("this is a Git LFS pointer, not a model; fetch the file with `git lfs pull`");
  }
  if (file.view.size() > 8 && file.view.substr(4, 4) == "ORTM") {
    throw FormatError(
        "this is in ONNX Runtime's own .ort format; use the .onnx file that it came from");
  }
  return ModelParser(path).parse(file);
}

}  // namespace flambeau::onnx
