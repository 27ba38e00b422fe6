#include "frontend/pt2/graph_importer.h"

#include <ranges>

#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/shapes.h"
#include "frontend/pt2/autocast.h"
#include "frontend/pt2/control_flow.h"
#include "frontend/pt2/effects.h"
#include "frontend/pt2/python.h"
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

/// The tensors that the node's results are written to, if it has `out=`.
std::vector<pt2::Argument> outs_of(const pt2::Node& node) {
  const auto last = part(node.arguments, std::ssize(node.arguments) - out_argument_count(node));
  return flattened(mapped(last, [](const auto& each) { return each.second; }));
}

/// A floating result with no floating operand has the dtype of `torch.set_default_dtype`, which
/// converters assume is float32. If it is another dtype, this passes it explicitly, and returns
/// true.
bool apply_default_dtype(NamedArgs& values, DType result) {
  const std::function<bool(const Arg&)> decides_dtype = [&](const Arg& arg) {
    if (const auto* items = arg.as<std::vector<Arg>>()) {
      return std::ranges::any_of(*items, decides_dtype);
    }
    return arg.as<DType>() != nullptr ||
           (arg.as<Tensor>() != nullptr && !aten::is_whole(arg.as<Tensor>()->dtype()));
  };
  if (aten::is_whole(result) || real_type(result) == DType::F32 ||
      std::ranges::any_of(values, [&](const auto& each) { return decides_dtype(each.second); })) {
    return false;
  }
  for (auto& [name, arg] : values) {
    const auto* tensor = arg.as<Tensor>();
    if (tensor != nullptr && name != "condition") arg = {cast(real_type(result), *tensor)};
  }
  values["dtype"] = {result};
  return true;
}

[[noreturn]] void refuse_unknown(const std::string& op, bool is_decomposed) {
  std::string fix =
      "replace it with operators that have converters, or define it in flambeau.compile's "
      "`operators`";
  if (op.starts_with("aten.") && !is_decomposed) {
    fix = "save flambeau.decompose(program) in place of the program; if it is still there, " + fix;
  }
  refuse({"an operator that `flambeau ops` lists", "one that has no converter", fix});
}

}  // namespace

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
      note_operands(*node);
      import_node(*node);
      if (probes != nullptr && vmaps_.empty()) probe(*node, *probes);
    } catch (const FormatError&) {
      throw;
    } catch (const std::exception& error) {
      if (!inherits_obstacle(*node)) context_.obstacles.add(node->origin, error.what());
      bind_placeholders(*node);
    }
  }
  b_.set_origin(caller);
  for (const StrideGuard::StrideClass stride_class : stride_classes_in({graph_.outputs})) {
    context_.strides.note_read(stride_class, b_);
  }
  return bindings_of({graph_.outputs});
}

/// Whether a supported operator has an operand of an unsupported dtype. It is then not reported,
/// since the node that made that operand has been already.
bool GraphImporter::inherits_obstacle(const pt2::Node& node) const {
  const auto is_foreign = [&](const pt2::Name& name) {
    const auto meta = graph_.tensors.find(name.text);
    return meta != graph_.tensors.end() && !meta->second.dtype;
  };
  return find_conversion(node.origin.op) &&
         std::ranges::any_of(node.arguments, [&](const auto& each) {
           return std::ranges::any_of(each.second.names(), is_foreign);
         });
}

void GraphImporter::write(const pt2::Argument& target, const Tensor& formula) {
  Alias& alias = alias_of(target);
  if (Value::behind(formula) == alias.read(b_)) return;  // As dropout does outside training.
  alias.write(b_, with_shape(b_, cast(alias.read(b_).dtype(), formula), alias.shape()));
  context_.strides.note_write(alias.stride_class());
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
  GraphImporter importer(**nested, b, symbols_, context_);
  importer.autocast_ = autocast_ || autocast;
  importer.layout_sources_ = layout_sources_;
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
              return Binding(Arg{Opaque{"graph", ""}});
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
      refuse({"a dense tensor of a supported dtype", meta_of(output).dtype_name});
    }
  }
  if (marks_vmap(op)) return import_vmap(node);
  Bindings results;
  if (pt2::is_python_function(op)) {
    Exprs numbers;
    for (const auto& [name, argument] : node.arguments) {
      numbers = joined(std::move(numbers), Args("", {{name, evaluate(argument)}}).numbers(name));
    }
    results = {Arg{pt2::apply_python(op, numbers)}};
  } else if (context_.custom.contains(op)) {
    results = convert(node, {context_.custom.at(op), Aliasing::Never, false});
  } else if (asks_layout(op)) {
    results = {Arg{recorded_layout(node)}};
  } else if (const HigherOrder higher_order = find_higher_order(op)) {
    results = higher_order(*this, node);
  } else if (const std::optional<Conversion> conversion = find_conversion(op)) {
    results = convert(node, *conversion);
  } else {
    refuse_unknown(op, context_.is_decomposed);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto* name = outputs[i].as<pt2::Name>();
    const bool is_missing = i >= results.size() ||
                            (is_tensor(outputs[i]) && !std::holds_alternative<Alias>(results[i]));
    if (name == nullptr || (is_missing && !used_.contains(name->text))) continue;
    if (is_missing) {
      refuse({"a use of the main result alone",
              cat("a use of result ", i, ", which serves gradients")});
    }
    bind(outputs[i], results[i]);
  }
}

Args GraphImporter::arguments_of(const pt2::Node& node, std::optional<DType> precision) {
  const std::function<Arg(const Arg&)> at_precision = [&](const Arg& arg) {
    if (const auto* items = arg.as<std::vector<Arg>>()) return Arg{mapped(*items, at_precision)};
    const auto* tensor = arg.as<Tensor>();
    return tensor != nullptr && precision && is_float(tensor->dtype())
               ? Arg{cast(*precision, *tensor)}
               : arg;
  };
  NamedArgs values;
  const std::vector<pt2::Argument> outs = outs_of(node);
  for (size_t i = 0; i + out_argument_count(node) < node.arguments.size(); ++i) {
    values[node.arguments[i].first] = at_precision(evaluate(node.arguments[i].second));
  }
  const std::vector<pt2::Argument> outputs = flattened(node.outputs);
  const bool has_default =
      !outputs.empty() && is_tensor(outputs[0]) && outs.empty() &&
      apply_default_dtype(values, meta_of(outputs[0]).dtype.value_or(DType::F32));
  if (reads_storage(node)) values.merge(storage_of(node));
  if (!outs.empty()) values["out_dtype"] = {alias_of(outs[0]).read(b_).dtype()};
  const bool has_self = !node.arguments.empty() && is_tensor(node.arguments[0].second);
  values["self_is_channels_last"] = {
      Expr(has_self && is_channels_last(meta_of(node.arguments[0].second)))};
  values["self_is_lazy"] = {
      Expr(has_self && alias_of(node.arguments[0].second).storage()->is_lazy)};
  Args args(node.origin.op.substr(node.origin.op.rfind('.') + 1), std::move(values),
            std::ssize(outs.empty() ? outputs : outs));
  if (has_default) args.ignore("dtype");
  for (const char* name :
       {"self_stride", "self_offset", "self_is_channels_last", "self_is_lazy", "out_dtype"}) {
    args.ignore(name);
  }
  return args;
}

Results GraphImporter::call_converter(const pt2::Node& node, const Conversion& conversion,
                                      Args& args) {
  Results results = conversion.convert(b_, args);
  args.require_all_read();
  for (const auto& [name, value] : args.writes()) {
    const pt2::Argument* written = argument_named(node, name);
    require(written != nullptr, "it writes to '", name, "', which is not a tensor");
    write(*written, value);
  }
  if (args.depends_on_strides()) {
    context_.strides.pin(alias_of(node.arguments.at(0).second).stride_class());
  }
  return results;
}

Bindings GraphImporter::convert(const pt2::Node& node, const Conversion& conversion) {
  const std::vector<pt2::Argument> outputs = flattened(node.outputs);
  std::optional<DType> precision;
  const std::vector<pt2::Argument> targets =
      conversion.in_place ? std::vector{node.arguments.at(0).second} : outs_of(node);
  const bool plain = targets.empty() && conversion.aliasing == Aliasing::Never;
  if (autocast_ && plain && !outputs.empty() && is_tensor(outputs[0])) {
    const std::optional<DType> result = meta_of(outputs[0]).dtype;
    if (result && autocasts(node.origin.op, *result)) precision = result;
  }
  Bindings bindings;
  Args args = arguments_of(node, precision);
  for (const Arg& item : call_converter(node, conversion, args).items) {
    const size_t i = bindings.size();
    if (i < targets.size() && item.as<Tensor>() != nullptr) {
      write(targets[i], *item.as<Tensor>());
      bindings.emplace_back(alias_of(targets[i]));
      continue;
    }
    const bool is_recorded =
        item.as<Tensor>() != nullptr && i < outputs.size() && is_tensor(outputs[i]);
    if (is_recorded && i > 0 && !used_.contains(outputs[i].as<pt2::Name>()->text)) {
      // Unused, so it need not match the record.
      bindings.emplace_back(Alias(b_.emit(*item.as<Tensor>())));
      continue;
    }
    bindings.push_back(
        is_recorded ? result_of(node, conversion, i, *item.as<Tensor>(), args.reinterpretation())
                    : item);
  }
  require(bindings.size() >= targets.size(), "it gives fewer results than it has `out=` tensors");
  return bindings;
}

Binding GraphImporter::result_of(const pt2::Node& node, const Conversion& conversion,
                                 size_t position, const Tensor& formula,
                                 const std::optional<Reinterpretation>& reinterpretation) {
  const pt2::TensorMeta& meta = meta_of(flattened(node.outputs).at(position));
  const Tensor result = conform(formula, meta);
  const Value value = b_.emit(result);
  if (conversion.aliasing == Aliasing::Never) return Alias(value, &meta);

  // Each result of an operator on a list is a view of the matching item.
  const std::vector<pt2::Argument> sources = flattened({node.arguments.at(0).second});
  const pt2::Argument& first = sources.at(sources.size() == 1 ? 0 : position);
  Alias source = alias_of(first);
  if (reinterpretation) return source.view(b_, *reinterpretation, value, &meta);
  if (reads_storage(node)) {
    source = Alias(source.storage());
    source.set_stride_class(alias_of(first).stride_class());
  }
  const bool by_strides = conversion.aliasing == Aliasing::ByStrides;
  std::optional<Alias> alias = source.view(result, source.read(b_));
  const bool may_be_view = alias.has_value();
  const bool is_view = may_be_view && (!by_strides || same_addresses(meta_of(first), meta));
  if (is_view) {
    alias->remember(value);
  } else {
    alias.emplace(value, &meta);
  }
  if (may_be_view && by_strides && strides_decide_aliasing(node)) {
    const Expr as_recorded = aliases_as_recorded(node, source.shape(), result.shape(), is_view);
    if (context_.strides.varies(source.stride_class()) || !proved(as_recorded)) {
      alias->set_stride_class(
          context_.strides.view_or_copy(source.stride_class(), fixes_layout(node), as_recorded));
    }
  }
  return *alias;
}

/// Checks a result against what PyTorch recorded, and gives it PyTorch's expression for each size.
Tensor GraphImporter::conform(const Tensor& formula, const pt2::TensorMeta& meta) {
  if (formula.dtype() != meta.dtype || formula.rank() != std::ssize(meta.sizes)) {
    refuse({cat("the recorded result, ", long_name(meta.dtype.value_or(DType::F32)), " of rank ",
                meta.sizes.size()),
            cat(long_name(formula.dtype()), " of rank ", formula.rank()),
            is_float(formula.dtype())
                ? "if the export ran under torch.autocast, move that into the model's forward"
                : "convert its operands to the dtype of its result"});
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
    if (alias->stride_class() == StrideGuard::kNone) {
      // A new tensor is dense, so with fewer than two axes it has only one possible layout.
      alias->set_stride_class(meta.sizes.size() < 2 ? context_.strides.result({})
                                                    : context_.strides.result(layout_sources_));
    }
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
    const Shape shape = mapped(
        meta.sizes, [&](const pt2::Size& size) { return symbols_.declare(size, pt2::Program()); });
    bind(output, Alias(Value(TensorType{meta.dtype.value_or(DType::F32), shape})));
  }
}

}  // namespace flambeau
