#include "importer/graph_importer.h"

#include <ranges>

#include "importer/aten/shapes.h"
#include "importer/control_flow.h"
#include "importer/pt2/python.h"
#include "loops/views.h"

namespace flambeau {

using aten::with_shape;

namespace {

std::vector<pt2::Argument> flattened(const std::vector<pt2::Argument>& arguments) {
  std::vector<pt2::Argument> flat;
  for (const pt2::Argument& argument : arguments) {
    const auto* items = argument.as<std::vector<pt2::Argument>>();
    flat = joined(std::move(flat), items != nullptr ? flattened(*items) : std::vector{argument});
  }
  return flat;
}

bool is_tensor(const pt2::Argument& argument) {
  return argument.as<pt2::Name>() != nullptr && argument.as<pt2::Name>()->is_tensor;
}

const pt2::Argument* argument_named(const pt2::Node& node, std::string_view name) {
  const auto found =
      std::ranges::find(node.arguments, name, [](const auto& each) { return each.first; });
  return found == node.arguments.end() || found->second.names().empty() ? nullptr : &found->second;
}

bool reads_storage(const pt2::Node& node) {
  return node.origin.op.starts_with("aten.as_strided") ||
         node.origin.op.starts_with("aten.resize_.");
}

bool has_effect(const pt2::Node& node) {
  const std::string& op = node.origin.op;
  if (pt2::is_python_function(op)) return false;
  const bool gives_nothing = std::ranges::all_of(
      node.outputs, [](const pt2::Argument& out) { return out.names().empty(); });
  return !op.starts_with("aten.") || is_in_place(op) || gives_nothing ||
         argument_named(node, "out") != nullptr || argument_named(node, "running_mean") != nullptr;
}

[[noreturn]] void refuse_unknown(const std::string& op) {
  refuse({"an operator that `flambeau ops` lists", "one that has no converter",
          op.starts_with("aten.")
              ? "compile from Python, where PyTorch decomposes what it can; or save "
                "flambeau.decompose(program) in place of the program"
              : "replace it with ATen operators before exporting, or define it in "
                "flambeau.compile's `operators`"});
}

}  // namespace

std::vector<const pt2::Node*> needed_nodes(const pt2::Graph& graph, std::set<std::string>& live) {
  const auto use = [&](const pt2::Argument& argument) {
    for (const pt2::Name& name : argument.names()) live.insert(name.text);
  };
  std::ranges::for_each(graph.outputs, use);
  std::vector<const pt2::Node*> needed;
  for (const pt2::Node& node : std::views::reverse(graph.nodes)) {
    const auto is_live = [&](const pt2::Name& name) { return live.contains(name.text); };
    if (!has_effect(node) && std::ranges::none_of(pt2::Argument{node.outputs}.names(), is_live)) {
      continue;
    }
    for (const auto& [name, argument] : node.arguments) use(argument);
    needed.push_back(&node);
  }
  std::ranges::reverse(needed);
  return needed;
}

Tensor as_tensor(Builder& b, Binding binding) {
  if (auto* alias = std::get_if<Alias>(&binding)) return alias->read(b);
  const auto* number = std::get<Arg>(binding).as<Expr>();
  if (number == nullptr) refuse({"a tensor or a number", "something else"});
  return Operand(*number).tensor;
}

Bindings GraphImporter::run(const Bindings& inputs, Probes* probes) {
  require(inputs.size() == graph_.inputs.size(), "a graph of ", graph_.inputs.size(),
          " inputs is given ", inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) bind(graph_.inputs[i], inputs[i]);
  const std::shared_ptr<const Origin> caller = b_.origin();
  for (const pt2::Node* node : needed_nodes(graph_, used_)) {
    b_.set_origin(std::make_shared<const Origin>(node->origin));
    try {
      import_node(*node);
      if (probes != nullptr) probe(*node, *probes);
    } catch (const FormatError&) {
      throw;
    } catch (const std::exception& error) {
      obstacles_.add(node->origin, error.what());
      bind_placeholders(*node);
    }
  }
  b_.set_origin(caller);
  return bindings_of({graph_.outputs});
}

void GraphImporter::probe(const pt2::Node& node, Probes& probes) {
  for (const pt2::Argument& output : flattened(node.outputs)) {
    if (!is_tensor(output) || !used_.contains(output.as<pt2::Name>()->text)) continue;
    probes.push_back({output.as<pt2::Name>()->text, alias_of(output).read(b_), node.origin});
  }
}

Bindings GraphImporter::run_nested(const pt2::Argument& graph, Builder& b, const Bindings& inputs,
                                   bool autocast) const {
  const auto* nested = graph.as<std::shared_ptr<const pt2::Graph>>();
  require(nested != nullptr, "expected a subgraph");
  GraphImporter importer(**nested, b, symbols_, obstacles_, custom_);
  importer.autocast_ = autocast_ || autocast;
  return importer.run(inputs);
}

Bindings GraphImporter::bindings_of(const pt2::Argument& argument) const {
  return mapped(flattened({argument}), [&](const pt2::Argument& item) {
    return std::visit(
        Overloaded{
            [&](const pt2::Name& name) {
              if (!names_.contains(name.text)) {
                throw FormatError(cat("the program uses '", name.text, "' before defining it"));
              }
              return names_.at(name.text);
            },
            [](const std::shared_ptr<const pt2::Graph>&) {
              return Binding(Arg{pt2::Opaque{"graph", ""}});
            },
            [](const std::vector<pt2::Argument>&) { return Binding(); },
            [](const auto& literal) { return Binding(Arg{literal}); },
        },
        item.value);
  });
}

Alias& GraphImporter::alias_of(const pt2::Argument& argument) {
  const auto found =
      is_tensor(argument) ? names_.find(argument.as<pt2::Name>()->text) : names_.end();
  if (found == names_.end() || !std::holds_alternative<Alias>(found->second)) {
    throw FormatError("the program uses a tensor before defining it");
  }
  return std::get<Alias>(found->second);
}

const pt2::TensorMeta& GraphImporter::meta_of(const pt2::Argument& argument) const {
  const auto found = is_tensor(argument) ? graph_.tensors.find(argument.as<pt2::Name>()->text)
                                         : graph_.tensors.end();
  if (found == graph_.tensors.end()) {
    throw FormatError("the program records no type for one of its tensors");
  }
  return found->second;
}

Arg GraphImporter::evaluate(const pt2::Argument& argument) {
  if (is_tensor(argument)) return {alias_of(argument).read(b_)};
  if (const auto* items = argument.as<std::vector<pt2::Argument>>()) {
    return {mapped(*items, [&](const pt2::Argument& item) { return evaluate(item); })};
  }
  Binding binding = bindings_of(argument).at(0);
  return std::holds_alternative<Arg>(binding) ? std::get<Arg>(binding)
                                              : Arg{as_tensor(b_, binding)};
}

void GraphImporter::import_node(const pt2::Node& node) {
  const std::string& op = node.origin.op;
  const std::vector<pt2::Argument> outputs = flattened(node.outputs);
  for (const pt2::Argument& output : outputs) {
    if (is_tensor(output) && !meta_of(output).dtype) {
      refuse({"a dense tensor of a real dtype", meta_of(output).dtype_name});
    }
  }
  Bindings results;
  if (pt2::is_python_function(op)) {
    Exprs numbers;
    for (const auto& [name, argument] : node.arguments) {
      numbers = joined(std::move(numbers), Args("", {{name, evaluate(argument)}}).numbers(name));
    }
    results = {Arg{pt2::apply_python(op, numbers)}};
  } else if (custom_.contains(op)) {
    results = convert(node, {custom_.at(op), Aliasing::Never, false});
  } else if (asks_layout(op)) {
    results = {Arg{recorded_layout(node)}};
  } else if (const HigherOrder higher_order = find_higher_order(op)) {
    results = higher_order(*this, node);
  } else if (const std::optional<Conversion> conversion = find_conversion(op)) {
    results = convert(node, *conversion);
  } else {
    refuse_unknown(op);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto* name = outputs[i].as<pt2::Name>();
    if (name == nullptr || (i >= results.size() && !used_.contains(name->text))) continue;
    if (i >= results.size()) {
      refuse({"a use of the main result alone",
              cat("a use of result ", i, ", which serves gradients")});
    }
    bind(outputs[i], results[i]);
  }
}

Results GraphImporter::call_converter(const pt2::Node& node, const Conversion& conversion,
                                      std::optional<DType> precision) {
  const std::function<Arg(const Arg&)> at_precision = [&](const Arg& arg) {
    if (const auto* items = arg.as<std::vector<Arg>>()) return Arg{mapped(*items, at_precision)};
    const auto* tensor = arg.as<Tensor>();
    return tensor != nullptr && precision && is_float(tensor->dtype())
               ? Arg{cast(*precision, *tensor)}
               : arg;
  };
  NamedArgs values;
  for (const auto& [name, argument] : node.arguments) {
    if (name != "out") values[name] = at_precision(evaluate(argument));
  }
  if (reads_storage(node)) values.merge(storage_of(node));
  Args args(node.origin.op.substr(node.origin.op.rfind('.') + 1), std::move(values),
            std::ssize(flattened(node.outputs)));
  for (const char* name : {"self_stride", "self_offset"}) args.ignore(name);
  Results results = conversion.convert(b_, args);
  args.require_all_read();
  for (const auto& [name, value] : args.writes()) {
    alias_of(*argument_named(node, name)).write(b_, value);
  }
  return results;
}

Bindings GraphImporter::convert(const pt2::Node& node, const Conversion& conversion) {
  const std::vector<pt2::Argument> outputs = flattened(node.outputs);
  // Autocast records no casts, only the dtype that each operator then gave.
  std::optional<DType> precision;
  const bool plain = !conversion.in_place && conversion.aliasing == Aliasing::Never;
  if (autocast_ && plain && !outputs.empty() && is_tensor(outputs[0]) &&
      autocasts(node.origin.op)) {
    precision = meta_of(outputs[0]).dtype;
  }
  Bindings bindings;
  for (const Arg& item : call_converter(node, conversion, precision).items) {
    const size_t i = bindings.size();
    const bool is_recorded =
        item.as<Tensor>() != nullptr && i < outputs.size() && is_tensor(outputs[i]);
    if (is_recorded && i > 0 && !used_.contains(outputs[i].as<pt2::Name>()->text)) {
      // Unused, so it need not match the record.
      bindings.emplace_back(Alias(b_.emit(*item.as<Tensor>())));
      continue;
    }
    bindings.push_back(is_recorded
                           ? result_of(node, conversion, i, *item.as<Tensor>(), meta_of(outputs[i]))
                           : item);
  }
  return bindings;
}

Binding GraphImporter::result_of(const pt2::Node& node, const Conversion& conversion,
                                 size_t position, const Tensor& formula,
                                 const pt2::TensorMeta& meta) {
  const pt2::Argument* written =
      conversion.in_place ? &node.arguments.at(0).second : argument_named(node, "out");
  if (written != nullptr) {
    Alias& target = alias_of(*written);
    const Value before = target.read(b_);
    target.write(b_, with_shape(b_, cast(before.dtype(), formula), before.shape()));
    return target;
  }
  const Tensor result = conform(formula, meta);
  const Value value = b_.emit(result);
  if (conversion.aliasing == Aliasing::Never) return Alias(value, &meta);

  // Each result of an operator on a list is a view of the matching item.
  const std::vector<pt2::Argument> sources = flattened({node.arguments.at(0).second});
  const pt2::Argument& first = sources.at(sources.size() == 1 ? 0 : position);
  Alias source = alias_of(first);
  if (reads_storage(node)) source = Alias(source.storage());
  const bool by_strides = conversion.aliasing == Aliasing::ByStrides;
  std::optional<Alias> view = source.view(result, source.read(b_), by_strides);
  if (view && (!by_strides || same_addresses(meta_of(first), meta))) {
    view->remember(value);
    return *view;
  }
  const Alias copy(value, &meta);
  copy.storage()->reinterpreted = result.element().kind() == Kind::Bitcast;
  if (view) {
    copy.storage()->aliased_if_strides_differ.push_back(source.storage());
    source.storage()->aliased_if_strides_differ.push_back(copy.storage());
  }
  return copy;
}

/// Checks a result against what PyTorch recorded, and gives it PyTorch's spelling of each size.
Tensor GraphImporter::conform(const Tensor& formula, const pt2::TensorMeta& meta) {
  if (formula.dtype() != meta.dtype || formula.rank() != std::ssize(meta.sizes)) {
    refuse({cat("the recorded result, ", long_name(meta.dtype.value_or(DType::F32)), " of rank ",
                meta.sizes.size()),
            cat(long_name(formula.dtype()), " of rank ", formula.rank()),
            "if the export ran under torch.autocast, move that into the model's forward"});
  }
  Shape shape = formula.shape();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    symbols_.adopt(meta.sizes[axis], shape[axis]);
    shape[axis] = symbols_.find(meta.sizes[axis]).value_or(shape[axis]);
  }
  return with_shape(b_, formula, shape);
}

void GraphImporter::bind(const pt2::Argument& output, Binding binding) {
  const auto* name = output.as<pt2::Name>();
  if (name == nullptr) return;
  if (auto* alias = std::get_if<Alias>(&binding); alias != nullptr && name->is_tensor) {
    const pt2::TensorMeta& meta = meta_of(output);
    for (size_t axis = 0; axis < std::min(meta.sizes.size(), alias->shape().size()); ++axis) {
      symbols_.adopt(meta.sizes[axis], alias->shape()[axis]);
    }
    if (alias->storage()->meta == nullptr && alias->storage().use_count() == 1) {
      alias->storage()->meta = &meta;
    }
  } else if (alias != nullptr) {
    // A number that passed through a branch or a loop as a tensor.
    const Value scalar = alias->read(b_);
    const Expr number = b_.item(scalar);
    binding = Arg{scalar.dtype() == DType::Bool ? ne(number, 0) : number};
  }
  const Arg* arg = std::get_if<Arg>(&binding);
  if (arg != nullptr && arg->as<Expr>() != nullptr && graph_.numbers.contains(name->text)) {
    symbols_.adopt(graph_.numbers.at(name->text), *arg->as<Expr>());
  }
  names_.insert_or_assign(name->text, std::move(binding));
}

/// Stands in for the results of a node that failed, so that the nodes after it are still examined.
void GraphImporter::bind_placeholders(const pt2::Node& node) {
  for (const pt2::Argument& output : flattened(node.outputs)) {
    if (!is_tensor(output)) {
      bind(output, Arg{symbol("unknown", {})});
      continue;
    }
    const pt2::TensorMeta& meta = meta_of(output);
    const Shape shape =
        mapped(meta.sizes, [&](const pt2::Size& size) { return symbols_.declare(size, {}); });
    bind(output, Alias(Value(TensorType{meta.dtype.value_or(DType::F32), shape})));
  }
}

}  // namespace flambeau
