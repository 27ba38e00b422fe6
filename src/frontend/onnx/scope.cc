#include "frontend/onnx/scope.h"

#include "frontend/onnx/import.h"
#include "frontend/onnx/operation.h"
#include "loops/views.h"

namespace flambeau::onnx {
namespace {

std::string why_unknown(const GraphNode& node) {
  if (node.domain == "ai.onnx.ml") {
    return "classical machine learning (ai.onnx.ml) is not supported";
  }
  if (node.domain.ends_with("training")) return "training is not supported";
  if (node.domain == "com.microsoft.nchwc") {
    return "ONNX Runtime wrote it for one processor's layout; use the file from before it was "
           "optimised";
  }
  constexpr std::array<std::string_view, 3> kOfText{"String", "Regex", "TfIdf"};
  const auto begins = [&](std::string_view prefix) { return node.op.starts_with(prefix); };
  return std::ranges::any_of(kOfText, begins)
             ? "strings are not supported"
             : "it has no converter; `flambeau ops` lists those that do";
}

/// "encoder.layer.0", for a node that an exporter has named "/encoder/layer.0/MatMul".
std::string module_of(const GraphNode& node) {
  if (!node.module.empty()) return node.module;
  if (!node.name.starts_with('/') || node.name.rfind('/') == 0) return node.label();
  std::string path = node.name.substr(1, node.name.rfind('/') - 1);
  std::ranges::replace(path, '/', '.');
  return path;
}

}  // namespace

const Tensor& Binding::tensor() const {
  const auto* x = std::get_if<Tensor>(&value);
  require(x != nullptr, "expected a tensor, got ", is_empty() ? "nothing" : "a sequence");
  return *x;
}

const Tensors& Binding::sequence() const {
  const auto* items = std::get_if<Tensors>(&value);
  require(items != nullptr, "expected a sequence, got ", is_empty() ? "nothing" : "a tensor");
  return *items;
}

void require_countable(const Shape& shape) {
  require(std::ssize(shape) <= kAxes.most, "a tensor has more than ", kAxes.most, " axes");
  int64_t count = 1;
  for (const Expr& size : shape) {
    const int64_t fixed = size.as_int().value_or(1);
    require(fixed >= 0 && !__builtin_mul_overflow(count, std::max<int64_t>(fixed, 1), &count) &&
                count <= kElements.most,
            "the shape [", join(shape), "] is negative or too large");
  }
}

Binding Context::constant(const StoredTensor& tensor, const std::string& name) {
  const std::optional<DType> dtype = tensor.element.unpacked();
  if (!dtype) {
    throw UnsupportedError(cat("'", name, "' has elements of type ", tensor.element.name(),
                               ", which is not supported"));
  }
  const Shape shape(tensor.shape.begin(), tensor.shape.end());
  if (tensor.data.view.empty()) return {full(shape, cast(*dtype, 0)), tensor.element};
  const auto [entry, is_new] =
      values_.try_emplace({*dtype, tensor.shape, tensor.data.view}, TensorType{*dtype, shape});
  if (is_new) {
    constants.push_back({entry->second, name, tensor.data, /*is_learned=*/true});
    known->add_constant(entry->second, tensor.data);
  }
  return {entry->second, tensor.element};
}

void Context::add_obstacle(const std::string& message, bool needs_shapes) {
  obstacles_.push_back({"", message});
  only_needs_shapes_ &= needs_shapes;
}

void Context::add_obstacle(const GraphNode& node, const std::string& reason, bool needs_shapes) {
  const auto [entry, is_new] = positions_.try_emplace({node.op, reason}, obstacles_.size());
  if (is_new) obstacles_.push_back({node.op, reason});
  obstacles_[entry->second].nodes.push_back(node.label());
  only_needs_shapes_ &= needs_shapes;
}

void Context::report() const {
  if (obstacles_.empty()) return;
  std::vector<std::string> messages = mapped(obstacles_, [](const Obstacle& each) {
    if (each.nodes.empty()) return each.reason;
    const std::set<std::string> nodes(each.nodes.begin(), each.nodes.end());
    return cat(nodes.size() == 1 ? "node '" : "nodes '", join(nodes, "', '"), "': cannot compile ",
               each.op, each.reason.starts_with(' ') ? "\n" : "\n  ", each.reason);
  });
  if (only_needs_shapes_) throw NeedsShapes(std::move(messages));
  throw Obstructed(std::move(messages));
}

Bindings Scope::run(Builder& b, const Bindings& inputs) {
  require(inputs.size() == graph_.inputs.size(), "the graph '", graph_.name, "' takes ",
          graph_.inputs.size(), " inputs, but is given ", inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) names_.emplace(graph_.inputs[i].name, inputs[i]);
  for (const StoredTensor& tensor : graph_.initializers) names_.emplace(tensor.name, &tensor);
  const std::shared_ptr<const Origin> caller = b.origin();
  for (const GraphNode* node : context_.orders.of(graph_).nodes) {
    kGraphNodes.check(++context_.imported_nodes);
    b.set_origin(
        std::make_shared<const Origin>(Origin{.op = node->op,
                                              .module = module_of(*node),
                                              .location = cat("node '", node->label(), "'")}));
    import_node(b, *node);
  }
  b.set_origin(caller);
  return mapped(graph_.outputs, [&](const Port& port) { return find(port.name); });
}

Bindings Scope::run_nested(const Graph& graph, Builder& b, const Bindings& inputs) const {
  Scope nested(context_, graph);
  nested.opsets_ = opsets_;
  nested.outer_ = this;
  nested.arguments_ = arguments_;
  return nested.run(b, inputs);
}

Bindings Scope::call(Builder& b, const LocalFunction& function, const GraphNode& node,
                     Bindings inputs) const {
  Scope body(context_, function.body);
  for (const auto& [domain, version] : function.opsets) body.opsets_[domain] = version;
  body.arguments_ = attributes_of(node);
  body.arguments_.insert(function.defaults.begin(), function.defaults.end());
  inputs.resize(std::max(inputs.size(), function.body.inputs.size()));
  return body.run(b, inputs);
}

void Scope::import_node(Builder& b, const GraphNode& node) {
  Bindings inputs, results;
  const auto is_guess = [](const Binding& each) { return each.is_guess; };
  bool follows_obstacle = std::ranges::any_of(
      node.subgraphs(), [&](const Graph* graph) { return reads_guess(*graph); });
  try {
    inputs = mapped(node.inputs, [&](const std::string& name) { return find(name); });
    follows_obstacle |= std::ranges::any_of(inputs, is_guess);
    if (const LocalFunction* function = context_.model.function_of(node)) {
      results = call(b, *function, node, inputs);
    } else if (const Convert* convert = find_converter(node.op, opset(node))) {
      Operation op(b, *this, node, inputs, attributes_of(node));
      results = (*convert)(op).items;
      for (const std::string& reason : op.unread()) context_.add_obstacle(node, reason);
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!is_used(node.outputs[i])) continue;
      require(i < results.size(), "its output ", i, " is not supported");
      if (auto* x = std::get_if<Tensor>(&results[i].value)) {
        require_countable(x->shape());
        *x = b.emit(*x);
      }
    }
  } catch (const FormatError&) {
    throw;
  } catch (const std::exception& error) {
    const bool has_converter = context_.model.function_of(node) != nullptr ||
                               find_converter(node.op, opset(node)) != nullptr;
    if (has_converter && !follows_obstacle &&
        dynamic_cast<const FollowsObstacle*>(&error) == nullptr) {
      context_.add_obstacle(node, error.what(),
                            dynamic_cast<const DependsOnSizes*>(&error) != nullptr);
    }
    examine(node);
    // Many operators give something like their first input.
    results.assign(node.outputs.size(), inputs.empty() ? Binding() : inputs[0]);
    follows_obstacle = true;
  }
  for (size_t i = 0; i < std::min(node.outputs.size(), results.size()); ++i) {
    results[i].is_guess |= follows_obstacle;
    names_.insert_or_assign(node.outputs[i], results[i]);
  }
}

/// Reports the operators without converters, in a node that could not be imported.
void Scope::examine(const GraphNode& node) const {
  std::vector<const Graph*> inner = node.subgraphs();
  if (const LocalFunction* function = context_.model.function_of(node)) {
    inner.push_back(&function->body);
  } else if (find_converter(node.op, opset(node)) == nullptr) {
    const bool exists = find_converter(node.op, kNewestOpset) != nullptr;
    context_.add_obstacle(node,
                          exists ? cat("it has no converter for opset ", opset(node),
                                       "; convert the model to an opset from 11 to ", kNewestOpset)
                                 : why_unknown(node));
  }
  for (const Graph* graph : inner) {
    for (const GraphNode* each : context_.orders.of(*graph).nodes) examine(*each);
  }
}

bool Scope::reads_guess(const Graph& nested) const {
  return std::ranges::any_of(context_.orders.of(nested).free, [&](const std::string& name) {
    for (const Scope* scope = this; scope != nullptr; scope = scope->outer_) {
      const auto found = scope->names_.find(name);
      if (found == scope->names_.end()) continue;
      const auto* binding = std::get_if<Binding>(&found->second);
      return binding != nullptr && binding->is_guess;
    }
    return false;
  });
}

int64_t Scope::opset(const GraphNode& node) const {
  const auto found = opsets_.find(node.domain);
  if (found == opsets_.end() && node.domain.empty()) {
    throw FormatError("the model does not say which opset it uses");
  }
  return found == opsets_.end() ? 1 : found->second;
}

Attributes Scope::attributes_of(const GraphNode& node) const {
  Attributes attributes;
  for (const auto& [name, attribute] : node.attributes) {
    if (attribute.reference.empty()) {
      attributes.emplace(name, attribute);
    } else if (arguments_.contains(attribute.reference)) {
      attributes.emplace(name, arguments_.at(attribute.reference));
    }
  }
  return attributes;
}

Binding Scope::find(const std::string& name) const {
  if (name.empty()) return {};
  const auto found = names_.find(name);
  if (found == names_.end()) {
    if (outer_ == nullptr) {
      throw FormatError(cat("the graph uses '", name, "', which nothing defines"));
    }
    return outer_->find(name);
  }
  const auto* stored = std::get_if<const StoredTensor*>(&found->second);
  return stored != nullptr ? context_.constant(**stored, name) : std::get<Binding>(found->second);
}

}  // namespace flambeau::onnx
