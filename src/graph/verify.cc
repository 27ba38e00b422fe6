// The verifier of graph IR: scopes, types and the signature.
#include "expr/traverse.h"
#include "graph/ir.h"

namespace flambeau {
namespace {

/// The values and symbols that a function defines. A region also sees the enclosing scopes, but a
/// kernel sees only their symbols.
struct Scope {
  const Scope* outer = nullptr;
  bool sees_outer_values = true;
  ValueSet values = {};
  std::unordered_set<Expr> symbols = {};

  bool has(const Value& value) const {
    return values.contains(value) || (outer != nullptr && sees_outer_values && outer->has(value));
  }
  bool has(const Expr& symbol) const {
    return symbols.contains(symbol) || (outer != nullptr && outer->has(symbol));
  }

  void define(const Values& made) {
    for (const Value& value : made) {
      require(!has(value), "a value is defined twice");
      values.insert(value);
    }
  }

  void use(const Values& used) const {
    for (const Value& value : used) {
      require(has(value), "a value of type ", value.type(), " is used before it is defined");
    }
  }
};

void verify(const Function& function, Scope scope) {
  scope.define(function.params);
  for (const Node& node : function.nodes) {
    scope.use(node.inputs);
    Scope with_bound{&scope};
    for (const Expr& symbol : bound_symbols(node.op)) {
      require(!scope.has(symbol), "the symbol ", symbol, " is bound twice");
      with_bound.symbols.insert(symbol);
    }
    for (const Expr& symbol : mentioned_symbols({node.op, node.inputs, node.outputs})) {
      require(with_bound.has(symbol), name_of(node.op), " uses the symbol ", symbol,
              " before it is bound");
    }
    for (const Function& region : node.regions) {
      verify(region, {node.is<Loop>() ? &with_bound : &scope, !node.is<Fused>()});
    }
    Operands in(types_of(node.inputs));
    const Types types = infer_types(node.op, in, node.regions);
    require(types == types_of(node.outputs), name_of(node.op), " gives ", join(types), ", not ",
            join(types_of(node.outputs)));
    if (!node.is<Loop>()) scope.symbols.merge(with_bound.symbols);
    scope.define(node.outputs);
  }
  scope.use(function.results);
}

bool holds_pairs(const TensorType& type) {
  return type.rank() > 0 && type.as_complex().as_real() == type;
}

void verify_signature(const Module& module, const Scope& constants) {
  const Function& main = module.main;
  require(module.parameters.size() == main.params.size(), "each parameter of main needs a name");
  size_t result = module.outputs.size();
  require(module.output_objects.empty() || module.output_objects.size() == result, "expected ",
          result, " types of objects");
  for (size_t i = 0; i < main.params.size(); ++i) {
    const Parameter& parameter = module.parameters[i];
    const TensorType type = main.params[i].type();
    require(!parameter.is_complex || holds_pairs(type), type, " cannot be complex");
    const int64_t rank = type.rank() - (parameter.is_complex ? 1 : 0);
    require(parameter.strides.empty() || std::ssize(parameter.strides) == rank, parameter.name,
            " needs one stride for each axis");
    require(parameter.order.empty() ||
                (!parameter.written && !parameter.initial &&
                 std::ranges::is_permutation(parameter.order, sequence(0, rank))),
            parameter.name, " cannot have that order of axes");
    require(parameter.object.empty() || type == object_type(), type, " cannot be an object");
    if (parameter.initial) {
      constants.use({*parameter.initial});
      require(parameter.initial->type() == type, "the state ", parameter.name,
              " starts with another type");
    }
    if (!parameter.written) continue;
    require(result < main.results.size() && main.results[result].type() == type,
            "main gives no new value of type ", type, " for ", parameter.name);
    ++result;
  }
  require(result == main.results.size(), "main gives ", main.results.size(), " results, not ",
          result);
  for (const int64_t i : module.complex_outputs) {
    require(0 <= i && i < std::ssize(module.outputs) && holds_pairs(main.results[i].type()),
            "output ", i, " cannot be complex");
  }
}

}  // namespace

void verify(const Module& module) {
  Scope scope;
  for (const Constant& constant : module.constants) {
    const Expr bytes = constant.value.type().bytes();
    require(bytes.as_int().has_value(), "the constant ", constant.name, " must have a fixed size");
    require(constant.data.view.empty() || bytes.is(std::ssize(constant.data.view)), "the constant ",
            constant.name, " has the wrong number of elements");
    scope.define({constant.value});
  }
  require(module.prepare.params.empty(), "prepare takes no parameters");
  verify(module.prepare, scope);
  scope.define(module.prepare.results);
  verify_signature(module, scope);
  for (const Value& param : module.main.params) {
    for (const Expr& symbol : free_variables(param.memory())) scope.symbols.insert(symbol);
  }
  verify(module.main, scope);
}

}  // namespace flambeau
