// The type rules of the operators that the VM runs, and `infer_types`, which dispatches to the rule
// of any operator.
#include "graph/ir.h"

namespace flambeau {
namespace {

bool is_symbol(const Expr& e) { return e.kind() == Kind::Var && !e.is_counter(); }

class Rules {
 public:
  Rules(Operands& in, const std::vector<Function>& regions) : in_(in), regions_(regions) {}

  template <class Computation>
  Types operator()(const Computation& op) const {
    require_regions(0);
    return Types{op.infer(in_)};
  }

  Types operator()(const Item& item) const {
    require_regions(0);
    in_.require_count(1, 1);
    require(is_symbol(item.symbol), item.symbol, " is not a symbol");
    const DType type = item.symbol.type();
    require(type == DType::Index || type == DType::F64, "a symbol is an index or an f64");
    in_.assume_type(0, "operand", {type == DType::Index ? DType::I64 : type, {}});
    return {};
  }

  Types operator()(const Assert& assertion) const {
    require_regions(0);
    require_condition(assertion.condition);
    for (const Expr& e : assertion.shown) require(e.type() == DType::Index, e, " is not an index");
    return {};
  }

  Types operator()(const Branch& branch) const {
    require_regions(2);
    require_condition(branch.condition);
    require(regions_[0].params.empty() && regions_[1].params.empty(),
            "a branch takes no parameters");
    Types types = types_of(regions_[0].results);
    const Types others = types_of(regions_[1].results);
    require(types.size() == others.size(), "the branches give different numbers of results");
    auto fresh = branch.sizes.begin();
    for (size_t i = 0; i < types.size(); ++i) {
      require(types[i].dtype == others[i].dtype && types[i].rank() == others[i].rank(),
              "one branch gives ", types[i], " and the other ", others[i]);
      for (int64_t axis = 0; axis < types[i].rank(); ++axis) {
        if (types[i].shape[axis] == others[i].shape[axis]) continue;
        require(fresh != branch.sizes.end() && is_symbol(*fresh),
                "the sizes that differ need symbols");
        types[i].shape[axis] = *fresh++;
      }
    }
    require(fresh == branch.sizes.end(), "there are more symbols than sizes that differ");
    return types;
  }

  Types operator()(const Loop& loop) const {
    require_regions(1);
    require(is_symbol(loop.step) && loop.step.type() == DType::Index &&
                loop.count.type() == DType::Index,
            "a loop needs an index symbol and a count");
    require(
        types_of(regions_[0].params) == in_.types() && types_of(regions_[0].results) == in_.types(),
        "the body of a loop must take and give ", join(in_.types()));
    if (loop.conditional) {
      require(in_.count() > 0, "a conditional loop needs a flag");
      in_.assume_type(0, "flag", {DType::I64, {}});
    }
    return in_.types();
  }

  Types operator()(const Call& call) const {
    require_regions(0);
    const Types all = joined(in_.types(), call.results);
    require(call.objects.size() == all.size(), "expected ", all.size(), " types of objects");
    for (size_t i = 0; i < all.size(); ++i) {
      require(call.objects[i].empty() || all[i] == object_type(), all[i], " cannot be an object");
    }
    require(std::ranges::all_of(call.sizes, is_symbol), "the sizes that it binds must be symbols");
    require(call.returns_borrowed || call.sizes.empty(),
            "only a function that returns_borrowed gives sizes");
    return call.results;
  }

  Types operator()(const Fused& /*fused*/) const {
    require_regions(1);
    const Function& body = regions_[0];
    require(types_of(body.params) == in_.types() && free_values(body).empty(),
            "the body of a kernel must take its operands, and nothing else");
    require(!body.nodes.empty() &&
                (body.results == body.nodes.back().outputs || ends_in_conversions(body)),
            "the last node of a kernel must give its result");
    for (const Node& node : body.nodes) {
      const bool fits =
          &node == &body.nodes.back() ? is_computation(node.op) : has_formula(node.op);
      require(fits, name_of(node.op), " cannot stand there in a kernel");
    }
    return types_of(body.results);
  }

 private:
  /// Whether the body has several results, and each is the last node's operand or a Map of that.
  static bool ends_in_conversions(const Function& body) {
    const Values& operands = body.nodes.back().inputs;
    const auto converts = [&](const Value& result) {
      return result == operands[0] || std::ranges::any_of(body.nodes, [&](const Node& node) {
               return node.is<Map>() && node.inputs == operands && node.output() == result;
             });
    };
    return operands.size() == 1 && body.results.size() > 1 &&
           std::ranges::all_of(body.results, converts);
  }

  void require_regions(size_t count) const {
    require(regions_.size() == count, "expected ", count, " regions, got ", regions_.size());
  }

  void require_condition(const Expr& condition) const {
    in_.require_count(0, 0);
    require(condition.type() == DType::Bool, condition, " is not a condition");
  }

  Operands& in_;
  const std::vector<Function>& regions_;
};

}  // namespace

Types infer_types(const Op& op, Operands& in, const std::vector<Function>& regions) {
  try {
    return std::visit(Rules(in, regions), op);
  } catch (const Error& error) {
    throw Error(cat(name_of(op), ": ", error.what()));
  }
}

}  // namespace flambeau
