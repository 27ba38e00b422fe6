// Imports a program's interface: its weights, inputs, state and outputs.
#include "frontend/pt2/import.h"

#include "expr/traverse.h"
#include "frontend/aten/support/shapes.h"
#include "frontend/pt2/control_flow.h"
#include "frontend/pt2/effects.h"
#include "frontend/pt2/guards.h"
#include "frontend/pt2/python.h"
#include "frontend/pt2/structure.h"
#include "graph/calls.h"
#include "loops/views.h"

namespace flambeau {
namespace {

class ProgramImporter {
 public:
  ProgramImporter(const pt2::Program& program, const CustomOperators& custom)
      : program_(program), graph_(program.graph), context_{custom, program.is_decomposed} {}

  Module import(Probes* probes) {
    const Bindings inputs = bind_inputs();
    assert_guards(b_, program_, user_inputs_, symbols_, context_.obstacles);
    const Bindings outputs = GraphImporter(graph_, b_, symbols_, context_).run(inputs, probes);
    context_.obstacles.report();
    if (outputs.size() != program_.output_targets.size()) {
      throw FormatError("the program's outputs do not match its signature");
    }

    // A functional export returns the new values of what the model writes to.
    Bindings user_outputs;
    std::vector<std::pair<Alias, Tensor>> writes;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const std::string& target = program_.output_targets[i];
      if (target.empty()) {
        user_outputs.push_back(outputs[i]);
      } else {
        writes.emplace_back(tensor_inputs_.at(target), as_tensor(b_, outputs[i]));
      }
    }
    Tensors results = name_outputs(user_outputs);
    for (auto& [target, value] : writes) {
      target.write(b_, aten::with_shape(b_, cast(target.read(b_).dtype(), value), target.shape()));
    }
    finish(std::move(results));
    if (contains(program_.depends_on, "seed") &&
        std::ranges::any_of(module_.main.nodes, draws_numbers)) {
      throw UnsupportedError(
          "forward sets a seed, which an export does not record; pass the noise as an input, or "
          "remove that call and use model.session(seed)");
    }
    module_.structure = describe_structure(
        program_, mapped(user_inputs_, [](const UserInput& in) { return in.binding; }),
        user_outputs);
    return std::move(module_);
  }

 private:
  /// A storage that exists before the call: an input's, or a weight's.
  struct Source {
    std::string name;
    Value original;
    std::shared_ptr<Storage> storage;
    Bytes data = {};
    bool is_parameter = false;
    StrideGuard::StrideClass stride_class = StrideGuard::kNone;  ///< Of an input.
  };

  Bindings bind_inputs() {
    Bindings bindings;
    // Tensors first, since a number may be one of their sizes.
    for (size_t i = 0; i < graph_.inputs.size(); ++i) {
      const auto* name = graph_.inputs[i].as<pt2::Name>();
      if (name == nullptr || !name->is_tensor || !program_.input_weights[i].empty()) continue;
      for (int axis = 0; const pt2::Size& size : recorded(graph_.tensors, name->text).sizes) {
        symbols_.declare(size, program_, cat(name->text, "_dim", axis++));
      }
    }
    for (size_t i = 0; i < graph_.inputs.size(); ++i) {
      const std::string& weight = program_.input_weights[i];
      bindings.push_back(weight.empty()
                             ? user_inputs_.emplace_back(bind_user_input(graph_.inputs[i])).binding
                             : bind_weight(weight));
      const auto* name = graph_.inputs[i].as<pt2::Name>();
      if (name != nullptr && name->is_tensor) {
        tensor_inputs_.emplace(name->text, std::get<Alias>(bindings.back()));
      }
    }
    return bindings;
  }

  template <class T>
  static const T& recorded(const std::map<std::string, T>& table, const std::string& name) {
    if (!table.contains(name)) {
      throw FormatError(cat("the program has no record of '", name, "'; export it again"));
    }
    return table.at(name);
  }

  DType dtype_of(const pt2::TensorMeta& meta, const std::string& what) {
    if (!meta.dtype) {
      context_.obstacles.add(cat(what, " has ", meta.dtype_name, ", which is not supported"));
    }
    return meta.dtype.value_or(DType::U8);
  }

  Value add_input(const std::string& name, const TensorType& type, const pt2::TensorMeta* meta) {
    const Value value = b_.parameter(type, name);
    inputs_.push_back({name, value, std::make_shared<Storage>(value, meta)});
    inputs_.back().stride_class = context_.strides.input();
    return value;
  }

  UserInput bind_user_input(const pt2::Argument& argument) {
    const auto* name = argument.as<pt2::Name>();
    if (name == nullptr) {
      return {"", GraphImporter(graph_, b_, {}, context_).bindings_of(argument).at(0), nullptr};
    }
    if (!name->is_tensor) return {name->text, Arg{bind_number(name->text)}, nullptr};
    const pt2::TensorMeta& meta = recorded(graph_.tensors, name->text);
    const Shape shape =
        mapped(meta.sizes, [&](const pt2::Size& size) { return symbols_.declare(size, program_); });
    add_input(name->text, {dtype_of(meta, cat("input '", name->text, "'")), shape}, &meta);
    Alias whole(inputs_.back().storage);
    whole.set_stride_class(inputs_.back().stride_class);
    return {name->text, whole, &meta};
  }

  Expr bind_number(const std::string& name) {
    const pt2::Size& size = recorded(graph_.numbers, name);
    const bool is_real = size.text.find("real=True") != std::string::npos;
    Expr number = b_.item(add_input(name, {is_real ? DType::F64 : DType::I64, {}}, nullptr));
    symbols_.adopt(size, number);
    if (const std::optional<Expr> expected = symbols_.find(size); expected && !is_real) {
      b_.assume(eq(number, *expected), cat("input '", name, "': expected {}"), {*expected, number},
                "{}");
    }
    return number;
  }

  /// Weights that share a payload are views of one storage, so a write to one reaches the others.
  Alias bind_weight(const std::string& name) {
    const pt2::Weight& weight = recorded(program_.weights, name);
    const auto fixed = [&](const pt2::Size& size) {
      if (!size.hint || *size.hint < 0) {
        throw FormatError(cat("the weight '", name, "' has a malformed size"));
      }
      return Expr(*size.hint);
    };
    const DType dtype = dtype_of(weight.meta, cat("the weight '", name, "'"));
    const Shape shape = mapped(weight.meta.sizes, fixed);
    if (element_count(shape).is(0) || !weight.meta.dtype) {
      return Alias(b_.emit(full(shape, cast(dtype, 0))));
    }
    const Exprs strides = mapped(weight.meta.strides, fixed);
    const auto offset_of = [&](const Index& i) {
      return std::inner_product(i.begin(), i.end(), strides.begin(), fixed(weight.meta.offset));
    };
    const int64_t count = std::ssize(weight.storage.view) / size_of(dtype);
    if (count == 0) {
      throw FormatError(
          cat("the weight '", name,
              "' has no data; export a model with real weights, not meta or fake tensors"));
    }
    if (!proved(offset_of(mapped(shape, [](const Expr& n) { return n - 1; })) < count)) {
      throw FormatError(
          cat("the weight '", name,
              "' reaches past its stored data; call contiguous() on it and export again"));
    }
    const std::string key = cat(weight.storage_name, ":", dtype);
    if (!weights_.contains(key)) {
      const bool is_whole = element_count(shape).is(count) &&
                            offset_of(coordinates(shape)) == flatten(coordinates(shape), shape);
      const Value value(TensorType{dtype, is_whole ? shape : Shape{count}});
      weights_.emplace(key, Source{name, value, std::make_shared<Storage>(value),
                                   weight.storage.slice(0, count * size_of(dtype))});
    }
    Source& source = weights_.at(key);
    source.is_parameter |= weight.is_parameter;
    const Value& base = source.original;
    const Alias whole(source.storage);
    const Tensor view =
        compute(shape, [&](const Index& i) { return base(unflatten(offset_of(i), base.shape())); });
    return whole.view(view, base).value_or(whole);
  }

  Tensors name_outputs(const Bindings& outputs) {
    const std::vector<std::string> names = output_names(program_.outputs);
    if (names.size() != outputs.size()) {
      throw FormatError("the program's outputs do not match its call structure");
    }
    Tensors results;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (is_literal(outputs[i])) continue;
      module_.outputs.push_back(names[i]);
      results.push_back(as_tensor(b_, outputs[i]));
    }
    return results;
  }

  /// Runs last, since only then is it known which weights are written, and so become state.
  void finish(Tensors results) {
    for (const Source& input : inputs_) {
      context_.strides.note_read(input.stride_class, b_);  // The caller may read it.
      if (contains(program_.depends_on, "strides")) context_.strides.pin(input.stride_class);
    }
    for (const auto& [name, original, storage, data, is_parameter, stride_class] : inputs_) {
      Parameter& parameter =
          module_.parameters.emplace_back(Parameter{.name = name, .written = storage->written});
      if (storage->written) results.push_back(storage->current);
      for (int64_t axis = 0; axis < original.rank(); ++axis) {
        parameter.example.push_back(
            storage->meta->sizes[axis].hint.value_or(guess(original.size(axis))));
      }
      if (!context_.strides.is_pinned(stride_class)) continue;
      for (const pt2::Size& stride : storage->meta->strides) {
        parameter.strides.push_back(symbols_.find(stride).value_or(stride.hint.value_or(1)));
      }
    }
    Values states;
    for (const auto& [key, weight] : weights_) {
      const bool is_state = weight.storage->written;
      const Value constant = is_state ? Value(weight.original.type()) : weight.original;
      module_.constants.push_back({constant, weight.name, weight.data, weight.is_parameter});
      if (!is_state) continue;
      const auto overlaps = [&](const auto& other) {
        return other.first != key && other.second.data.view.data() == weight.data.view.data();
      };
      if (const auto twin = std::ranges::find_if(weights_, overlaps); twin != weights_.end()) {
        throw UnsupportedError(cat("the program writes to '", weight.name, "', which is '",
                                   twin->second.name,
                                   "' as another dtype; make that view inside forward"));
      }
      module_.parameters.push_back({.name = weight.name, .initial = constant, .written = true});
      states.push_back(weight.original);
      results.push_back(weight.storage->current);
    }
    module_.main = b_.finish(results);
    module_.main.params = joined(module_.main.params, states);
    for (size_t i = 0; i < inputs_.size(); ++i) take_as_laid_out(i);
  }

  /// Makes the parameter use the example's axis order, such as channels-last, so that an input with
  /// that layout needs no copy.
  void take_as_laid_out(size_t input) {
    Value& param = module_.main.params[input];
    const Storage& storage = *inputs_[input].storage;
    const Ints order = storage.written || param.rank() < 2
                           ? Ints()
                           : order_by_stride(example_strides(*storage.meta));
    if (std::ranges::is_sorted(order)) return;
    const Value stored(TensorType{param.dtype(), picked(param.shape(), order)});
    Node view = Builder().finish({permute(stored, inverse_permutation(order))}).nodes.at(0);
    view.outputs = {std::exchange(param, stored)};
    module_.main.nodes.insert(module_.main.nodes.begin(), std::move(view));
    module_.parameters[input].order = order;
  }

  const pt2::Program& program_;
  const pt2::Graph& graph_;
  Builder b_;
  SymbolTable symbols_;
  ImportContext context_;
  Module module_;
  std::vector<Source> inputs_;
  std::map<std::string, Source> weights_;
  std::vector<UserInput> user_inputs_;
  std::map<std::string, Alias> tensor_inputs_;
};

void collect_missing(const pt2::Graph& graph, std::vector<std::string>& missing) {
  std::set<std::string> live;
  for (const pt2::Node* node : needed_nodes(graph, live)) {
    const std::string& op = node->origin.op;
    if (!is_supported(op) && !contains(missing, op)) missing.push_back(op);
    for (const auto& [name, argument] : node->arguments) {
      if (const auto* nested = argument.as<std::shared_ptr<const pt2::Graph>>()) {
        collect_missing(**nested, missing);
      }
    }
  }
}

}  // namespace

bool is_supported(const std::string& op) {
  return pt2::is_python_function(op) || asks_layout(op) || marks_vmap(op) ||
         find_higher_order(op) != nullptr || find_conversion(op);
}

Module import_program(const pt2::Program& program, const CustomOperators& custom, Probes* probes) {
  return ProgramImporter(program, custom).import(probes);
}

Module import_signature(pt2::Program program) {
  program.graph.nodes.clear();
  program.graph.outputs.clear();
  program.output_targets.clear();
  program.guards.clear();
  program.outputs = {pt2::Tree::Kind::Tuple};
  return import_program(program);
}

std::vector<std::string> missing_operators(const pt2::Program& program) {
  std::vector<std::string> missing;
  collect_missing(program.graph, missing);
  return missing;
}

}  // namespace flambeau
