// Imports a model's interface: its inputs, their sizes, and its outputs.
#include "frontend/onnx/import.h"

#include "frontend/onnx/find_norms.h"
#include "frontend/onnx/scope.h"

namespace flambeau::onnx {
namespace {

std::string identifier(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return text.empty() || std::isdigit(text[0]) != 0 ? "n" + text : text;
}

/// The size that schedules are chosen for, if there is no example: one item of a batch, a short
/// text or a small image.
int64_t usual_size(size_t axis, size_t rank) {
  if (axis == 0 && rank > 1) return 1;
  return rank < 4 ? 64 : 256;
}

/// Gives the dynamic sizes of the inputs their symbols.
class InputSizes {
 public:
  InputSizes(const Graph& graph, const Shapes& examples) : examples_(examples) {
    for (const auto& [name, example] : examples) {
      const auto port = std::ranges::find(graph.inputs, name, &Port::name);
      if (port == graph.inputs.end()) {
        throw InputError(cat("there is a shape for '", name, "', but the inputs are ",
                             join(graph.inputs, ", ", [](const Port& p) { return p.name; })));
      }
      add_example(*port, example);
    }
  }

  /// Nothing if its rank is unknown.
  std::optional<Shape> shape_of(const Port& port) {
    const Ints* example = examples_.contains(port.name) ? &examples_.at(port.name) : nullptr;
    if (!port.shape && example == nullptr) return std::nullopt;
    const std::vector<Port::Size> sizes =
        port.shape ? *port.shape : std::vector<Port::Size>(example->size());
    Shape shape;
    for (const Port::Size& size : sizes) {
      const size_t axis = shape.size();
      const std::string name = shared_name(size);
      const int64_t likely = example != nullptr
                                 ? (*example)[axis]
                                 : by_name_
                                       .try_emplace(name.empty() ? cat(port.name, " ", axis) : name,
                                                    usual_size(axis, sizes.size()))
                                       .first->second;
      const auto* fixed = std::get_if<int64_t>(&size);
      shape.push_back(fixed != nullptr
                          ? Expr(*fixed)
                          : symbol_for(name.empty() ? cat(port.name, "_dim", axis) : name, likely));
    }
    return shape;
  }

 private:
  /// Exporters write names such as "?" for sizes that have nothing to do with one another.
  static std::string shared_name(const Port::Size& size) {
    const auto* name = std::get_if<std::string>(&size);
    const bool is_blank =
        name == nullptr || *name == "None" ||
        std::ranges::none_of(*name, [](unsigned char c) { return std::isalpha(c) != 0; });
    return is_blank ? "" : *name;
  }

  void add_example(const Port& port, const Ints& example) {
    kAxes.check(example.size());
    const std::vector<Port::Size> sizes =
        port.shape.value_or(std::vector<Port::Size>(example.size()));
    if (sizes.size() != example.size()) {
      throw InputError(
          cat("input '", port.name, "': expected rank ", sizes.size(), ", got ", example.size()));
    }
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      const auto* fixed = std::get_if<int64_t>(&sizes[axis]);
      if (example[axis] < 0 || example[axis] > kElements.most ||
          (fixed != nullptr && *fixed != example[axis])) {
        throw InputError(cat("input '", port.name, "': expected axis ", axis, " to have ",
                             fixed != nullptr ? cat("size ", *fixed) : "a valid size", ", got ",
                             example[axis]));
      }
      by_name_.emplace(shared_name(sizes[axis]), example[axis]);
    }
  }

  /// A symbol is at least 1, since a size of 0 has another meaning to Reshape. Sizes of one name
  /// share a symbol, unless their examples differ.
  Expr symbol_for(const std::string& name, int64_t likely) {
    if (likely == 0) return 0;
    const Expr made =
        symbol(cat("s", symbols_.size()), {1, Interval::kMax}, likely, identifier(name));
    return symbols_.try_emplace({name, likely}, made).first->second;
  }

  const Shapes& examples_;
  std::map<std::string, int64_t> by_name_;
  std::map<std::pair<std::string, int64_t>, Expr> symbols_;
};

/// What is wrong with the declaration of an input or an output, if anything is.
std::string unsuited(const Port& port) {
  if (port.kind != "tensor") {
    return cat("is ", port.kind.empty() ? "of no declared type" : "of the kind '" + port.kind + "'",
               "; only tensors are supported");
  }
  if (!port.element.dtype()) {
    return cat("has elements of type ", port.element.name(), ", which is not supported");
  }
  return "";
}

Binding bind_input(Builder& b, const Port& port, InputSizes& sizes, Context& context) {
  if (const std::string problem = unsuited(port); !problem.empty()) {
    context.add_obstacle(cat("input '", port.name, "' ", problem));
    return Binding::unknown();
  }
  const std::optional<Shape> shape = sizes.shape_of(port);
  if (!shape) {
    context.add_obstacle(cat("input '", port.name, "' has no declared rank; ", kGiveShapes),
                         /*needs_shapes=*/true);
    return Binding::unknown();
  }
  try {
    require_countable(*shape);
  } catch (const Error& error) {
    throw FormatError(cat("input '", port.name, "': ", error.what()));
  }
  return {b.parameter({port.element.dtype().value_or(DType::F32), *shape}, port.name)};
}

void check_output(const Port& port, const Binding& binding, Context& context) {
  const auto* x = std::get_if<Tensor>(&binding.value);
  std::string problem = port.kind.empty() ? "" : unsuited(port);
  if (problem.empty() && !binding.is_guess) {
    if (x == nullptr) {
      problem = "is a sequence or an optional; only tensors are supported";
    } else if (x->dtype() != port.element.dtype().value_or(x->dtype())) {
      problem = cat("is declared as ", port.element.name(), ", but is computed as ",
                    long_name(x->dtype()));
    }
  }
  if (!problem.empty()) context.add_obstacle(cat("output '", port.name, "' ", problem));
}

/// Refuses examples that every call would refuse, before any time goes into compiling.
void require_accepted(const Function& main) {
  for (const Node& node : main.nodes) {
    const auto* assertion = node.as<Assert>();
    if (assertion == nullptr || !follows_from_sizes(assertion->condition) ||
        !refuted(with_guesses(assertion->condition))) {
      continue;
    }
    throw InputError(
        describe(*node.origin, fill_in(assertion->text(), mapped(assertion->shown, with_guesses))));
  }
}

}  // namespace

Module import_model(const Model& model, const Shapes& examples) {
  const Graph& graph = model.graph;
  InputSizes sizes(graph, examples);
  Context context(model);
  context.has_examples = !examples.empty();
  Builder b(context.known);
  const Bindings inputs =
      mapped(graph.inputs, [&](const Port& port) { return bind_input(b, port, sizes, context); });
  const Bindings outputs = Scope(context, graph).run(b, inputs);
  for (size_t i = 0; i < outputs.size(); ++i) check_output(graph.outputs[i], outputs[i], context);
  context.report();

  Module module;
  module.constants = std::move(context.constants);
  module.main =
      find_norms(b.finish(mapped(outputs, [](const Binding& each) { return each.tensor(); })));
  for (const Port& port : graph.inputs) module.parameters.push_back({.name = port.name});
  for (const Port& port : graph.outputs) module.outputs.push_back(port.name);
  if (examples.size() == graph.inputs.size()) require_accepted(module.main);
  return module;
}

Module import_signature(Model model, const Shapes& examples) {
  model.graph.outputs.clear();
  return import_model(model, examples);
}

}  // namespace flambeau::onnx
