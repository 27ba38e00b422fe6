#include "graph/op.h"

namespace flambeau {

std::string_view name_of(const Op& op) {
  return std::visit([](const auto& each) { return each.name; }, op);
}

std::optional<Op> find_op(std::string_view name) {
  const auto all = []<class... Ops>(const std::variant<Ops...>&) {
    return std::vector<Op>{Ops()...};
  };
  for (const Op& op : all(Op())) {
    if (name_of(op) == name) return op;
  }
  return std::nullopt;
}

bool has_formula(const Op& op) {
  return std::visit([]<class T>(const T&) { return DefinedByFormula<T>; }, op);
}

bool is_computation(const Op& op) {
  return std::visit([]<class T>(const T&) { return DefinedByFormula<T> || DefinedByLoops<T>; }, op);
}

bool is_tiled(const Op& op) {
  return std::visit([]<class T>(const T&) { return Tiled<T>; }, op);
}

std::optional<Access> declared_access(const Op& op, int64_t operand) {
  return std::visit(
      [&]<class T>(const T& each) -> std::optional<Access> {
        if constexpr (requires { each.access(operand); }) return each.access(operand);
        if (Tiled<T>) return Access::Hot;
        return DefinedByFormula<T> ? std::nullopt : std::optional(Access::Once);
      },
      op);
}

OperandAxes operand_axes(const Op& op, int64_t axis, int64_t rank) {
  return std::visit(
      [&](const auto& each) {
        if constexpr (requires { each.operand_axes(axis, rank); }) {
          return each.operand_axes(axis, rank);
        }
        return OperandAxes();
      },
      op);
}

bool is_foldable(const Op& op) {
  const auto allows = [](const auto& each) {
    if constexpr (requires { each.is_foldable(); }) return each.is_foldable();
    return true;
  };
  return is_computation(op) && std::visit(allows, op);
}

bool keeps_layout(const Op& op) {
  const auto declares = []<class T>(const T&) { return requires { requires T::keeps_layout; }; };
  return !has_formula(op) || std::visit(declares, op);
}

bool updates_base(const Op& op) {
  return std::visit([]<class T>(const T&) { return requires { requires T::updates_base; }; }, op);
}

bool writes_blocks(const Op& op, const Shape& result, const Quantise& quantiser) {
  return std::visit(
      [&]<class T>(const T&) {
        if constexpr (requires { T::writes_blocks(result, 0, 0); }) {
          return T::writes_blocks(result, quantiser.depth, quantiser.block);
        }
        return false;
      },
      op);
}

Cost cost_of(const Op& op, const Tensors& in) {
  return std::visit(
      [&](const auto& each) {
        if constexpr (requires { each.cost(in); }) return each.cost(in);
        return cost_of(has_formula(op) ? operations_in(define(op, in)) : 0, in);
      },
      op);
}

Tensor define(const Op& op, const Tensors& in) {
  return std::visit(
      Overloaded{
          [&](const DefinedByFormula auto& each) -> Tensor { return each.define(in); },
          [](const auto& each) -> Tensor { throw Error(cat(each.name, " has no formula")); },
      },
      op);
}

void write_loops(const Op& op, Writer& w, const Tensors& in, const Arrays& out) {
  std::visit(Overloaded{
                 [&](const WritesTo<Array> auto& each) { each.write(w, in, out[0]); },
                 [&](const WritesTo<Arrays> auto& each) { each.write(w, in, out); },
                 [](const auto& each) { throw Error(cat(each.name, " is not defined by loops")); },
             },
             op);
}

Exprs bound_symbols(const Op& op) {
  return std::visit(Overloaded{
                        [](const Item& item) { return Exprs{item.symbol}; },
                        [](const Branch& branch) { return branch.sizes; },
                        [](const Call& call) { return call.sizes; },
                        [](const Loop& loop) { return Exprs{loop.step}; },
                        [](const auto&) { return Exprs{}; },
                    },
                    op);
}

}  // namespace flambeau
