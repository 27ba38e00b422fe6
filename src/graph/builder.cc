#include "graph/builder.h"

#include <set>
#include "expr/traverse.h"

namespace flambeau {
namespace {

Values values_in(const Tensor& formula) {
  return mapped(nodes_of(formula.element(), Kind::Buffer),
                [](const Expr& memory) { return Value(memory); });
}

Function rewrite_into(Builder b, const Function& function, const RewriteRule& rule,
                      ByValue<Value>& replacements) {
  const auto current = [&](const Value& value) {
    const auto found = replacements.find(value);
    return found == replacements.end() ? value : found->second;
  };
  for (const Node& original : function.nodes) {
    Node node = original;
    node.inputs = mapped(node.inputs, current);
    b.set_origin(node.origin);
    for (Function& region : node.regions) {
      if (!node.is<Fused>()) region = rewrite_into(Builder(&b), region, rule, replacements);
    }
    if (const std::optional<Values> made = rule(b, node)) {
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        invariant(made->at(i).type() == node.outputs[i].type());
        replacements.insert_or_assign(node.outputs[i], made->at(i));
      }
    } else {
      b.append(std::move(node));
    }
  }
  Function result = b.finish(tensors_of(mapped(function.results, current)));
  result.params = function.params;
  return result;
}

}  // namespace

Value Builder::parameter(const TensorType& type, const std::string& name) {
  const Value& added = params_.emplace_back(type);
  if (!name.empty()) inputs_behind_.emplace(added, std::vector{name});
  return added;
}

Value Builder::emit(const Tensor& formula) {
  if (const std::optional<Value> existing = Value::behind(formula)) return *existing;
  // An empty tensor reads nothing, and its formula need not make sense.
  if (element_count(formula.shape()).is(0)) {
    return emit(Map{formula.shape(), cast(formula.dtype(), 0)}, {});
  }
  const Values operands = values_in(formula);
  ExprMap placeholders;
  for (const Value& value : operands) {
    placeholders.emplace(value.memory(), operand(std::ssize(placeholders), value.dtype()));
  }
  return emit(Map{formula.shape(), substitute(formula.element(), placeholders)},
              tensors_of(operands));
}

Values Builder::emit_all(const Op& op, const Tensors& operands, std::vector<Function> regions) {
  const Values inputs = mapped(operands, [&](const Tensor& x) { return emit(x); });
  Operands in(types_of(inputs));
  Values outputs =
      mapped(infer_types(op, in, regions), [](const TensorType& type) { return Value(type); });
  for (const auto& [condition, message] : in.obligations()) assume(condition, message);
  append({op, inputs, outputs, std::move(regions), origin_});
  return outputs;
}

void Builder::append(Node node) {
  if (!node.origin) node.origin = origin_;
  if (const auto* assertion = node.as<Assert>()) asserted_.insert(assertion->condition);
  const Node& added = nodes_.emplace_back(std::move(node));
  const std::vector<std::string> names = names_behind(used_values(added));
  for (const Value& output : added.outputs) {
    producers_.emplace(output, &added);
    if (!names.empty()) inputs_behind_.emplace(output, names);
  }
}

void Builder::assume(const Expr& condition, const std::string& message, const Exprs& shown,
                     const std::string& got) {
  if (proved(condition) || is_asserted(condition)) return;
  Assert assertion{condition, message, shown, got};
  if (refuted(condition)) throw Error(fill_in(assertion.text(), shown));
  if (shown.empty()) {
    assertion.shown = free_variables(condition);
    std::erase_if(assertion.shown, [](const Expr& v) { return v.type() != DType::Index; });
    const auto binding = [](const Expr& v) { return cat(v, " = {}"); };
    if (!assertion.shown.empty()) {
      assertion.message += cat(", with ", join(assertion.shown, ", ", binding));
    }
  }
  emit_all(assertion, {});
}

bool Builder::is_asserted(const Expr& condition) const {
  return asserted_.contains(condition) || (parent_ != nullptr && parent_->is_asserted(condition));
}

Expr Builder::item(const Tensor& scalar, Interval range) {
  const DType wide = is_float(scalar.dtype()) ? DType::F64 : DType::I64;
  const Expr element = cast(wide, scalar(Index(scalar.rank())));
  return known_ ? follow(known_->evaluate(*this, element), range) : read(element, range);
}

Expr Builder::read(const Expr& element, Interval range, std::optional<int64_t> hint) {
  const bool real = is_float(element.type());
  // A constant needs no kernel.
  Expr direct = real ? element : cast(DType::Index, element);
  if (direct.kind() == Kind::Const) return direct;
  Expr bound = real ? variable("f", DType::F64) : symbol("u", range, hint);
  emit_all(Item{bound}, {Tensor({}, element)});
  return bound;
}

Expr Builder::follow(const Expr& element, Interval range) {
  if (const std::optional<Expr> index = KnownNumbers::index_of(element)) return *index;
  if (is_float(element.type())) {
    return KnownNumbers::reads_data(element) ? read_once(element, {}) : element;
  }
  // Arithmetic on numbers from the data stays visible, so that sizes which share them can be
  // compared.
  const Exprs loads = nodes_of(element, Kind::Load);
  const auto with_symbols = [&](const std::function<Expr(const Expr&)>& symbol_for) {
    const auto number = [&](const Expr& load) { return cast(load.type(), symbol_for(load)); };
    return KnownNumbers::index_of(
        known_->evaluate(*this, substitute(element, loads, mapped(loads, number))));
  };
  const auto is_one_integer = [](const Expr& load) {
    return load.type() == DType::I64 &&
           std::ranges::all_of(part(load.args(), 1),
                               [](const Expr& i) { return i.as_int().has_value(); });
  };
  if (range != Interval() || !std::ranges::all_of(loads, is_one_integer) ||
      !with_symbols([](const Expr&) { return symbol("trial", {}); })) {
    return read_once(element, range);
  }
  return with_symbols([&](const Expr& load) { return read_once(load, {}); }).value_or(0);
}

Expr Builder::read_once(const Expr& element, Interval range) {
  for (const Builder* b = this; b != nullptr; b = b->parent_) {
    if (const auto found = b->items_.find(element); found != b->items_.end()) return found->second;
  }
  const std::optional<int64_t> hint = with_guesses(element).as_int();
  return items_.emplace(element, read(element, range, hint)).first->second;
}

std::vector<Node> Builder::take_nodes(int64_t count) {
  std::vector<Node> taken(std::move_iterator(nodes_.begin() + count),
                          std::move_iterator(nodes_.end()));
  nodes_.erase(nodes_.begin() + count, nodes_.end());
  for (const Node& node : taken) {
    for (const Value& output : node.outputs) producers_.erase(output);
    if (const auto* assertion = node.as<Assert>()) asserted_.erase(assertion->condition);
  }
  return taken;
}

const Node* Builder::producer(const Value& value) const {
  if (const auto found = producers_.find(value); found != producers_.end()) return found->second;
  return parent_ == nullptr ? nullptr : parent_->producer(value);
}

std::vector<std::string> Builder::inputs_behind(const Tensor& formula) const {
  return names_behind(values_in(formula));
}

std::vector<std::string> Builder::names_behind(const Values& values) const {
  constexpr size_t kMostNames = 4;
  std::set<std::string> names;
  for (const Builder* b = this; b != nullptr; b = b->parent_) {
    for (const Value& value : values) {
      const auto found = b->inputs_behind_.find(value);
      if (found != b->inputs_behind_.end()) {
        names.insert(found->second.begin(), found->second.end());
      }
    }
  }
  return {names.begin(),
          std::next(names.begin(), static_cast<int64_t>(std::min(names.size(), kMostNames)))};
}

Function Builder::finish(const Tensors& results) {
  Values values = mapped(results, [&](const Tensor& x) { return emit(x); });
  return {params_,
          {std::move_iterator(nodes_.begin()), std::move_iterator(nodes_.end())},
          std::move(values)};
}

Function rewrite(const Function& function, const RewriteRule& rule, ByValue<Value> replacements) {
  return rewrite_into(Builder(), function, rule, replacements);
}

}  // namespace flambeau
