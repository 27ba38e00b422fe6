// Operator fusion. It decides which values are stored in memory. Each stored value is the *root* of
// one kernel, which also holds every node that is inlined into the root.
//
// 1. Epilogues. An *anchor* is a tiled operator or a reduction. It absorbs the longest sequence of
//    later nodes that map its elements one to one, such as a bias, an activation or a transpose.
// 2. Producers. From the last node to the first, each other node is inlined into the kernels that
//    read it, if no kernel's Access to it is worse than the limit for its kind:
//      a view                       Hot: it may be read in a microkernel's inner loop
//      a few integer operations     Repeated: it may be computed many times, in many kernels
//      any other formula            Once, and in one kernel
//    Otherwise the node is stored, and is a root itself.
#include <map>
#include <set>

#include "expr/traverse.h"
#include "graph/formulas.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// The most nodes that are inlined one into the next, which bounds the depth of a formula.
constexpr int kLongestChain = 64;
/// A formula of at most this many integer operations is cheaper to recompute than to store.
constexpr int64_t kMostCheapOperations = 24;

bool is_plain_read(const Expr& e) {
  return e.kind() == Kind::Load && nodes_of(e, Kind::Load).size() == 1;
}

class Fuser {
 public:
  Fuser(const Function& function, int64_t most_operands)
      : function_(function), most_operands_(most_operands), facts_(function.nodes.size()) {
    for (size_t i = 0; i < facts_.size(); ++i) {
      if (updates_base(node(i).op)) updates_.emplace(node(i).inputs[0], i);
    }
    for (size_t i = 0; i < facts_.size(); ++i) study(i);
    for (const Value& result : function.results) {
      if (producers_.contains(result)) facts_[producers_.at(result)].escapes = true;
    }
  }

  /// For each root, the nodes of its kernel in order.
  std::map<size_t, std::vector<size_t>> groups() {
    for (size_t i = 0; i < facts_.size(); ++i) {
      if (facts_[i].anchors) claim_epilogue(i);
    }
    for (size_t i = facts_.size(); i-- > 0;) {
      if (is_computation(node(i).op) && facts_[i].kernels.empty()) place(i);
    }
    std::map<size_t, std::vector<size_t>> members;
    for (size_t i = 0; i < facts_.size(); ++i) {
      for (const auto& [root, access] : facts_[i].kernels) members[root].push_back(i);
    }
    return members;
  }

 private:
  struct Facts {
    std::optional<Tensor> formula;
    bool anchors = false;  ///< Whether it is an anchor.
    bool inlinable = false;
    bool is_view = false;
    int64_t cost = INT32_MAX;  ///< In operations, with its cheap producers inlined.
    bool escapes = false;      ///< Something other than a kernel uses it.
    /// If this node reads part of a tensor that a later node updates in place, that later node.
    /// Inlining this one there, or after it, would force a copy of the whole tensor.
    size_t deadline = SIZE_MAX;
    std::set<size_t> consumers;
    /// For each kernel that computes this node: the kernel's root, and how the kernel reads the
    /// node.
    std::map<size_t, Access> kernels;
    int depth = 0;
    ValueSet operands;  ///< For a root, its kernel's operands so far.
  };

  const Node& node(size_t i) const { return function_.nodes[i]; }

  void study(size_t i) {
    const Node& n = node(i);
    Facts& facts = facts_[i];
    for (const Value& input : used_values(n)) {
      if (!producers_.contains(input)) continue;
      Facts& producer = facts_[producers_.at(input)];
      producer.consumers.insert(i);
      producer.escapes |= !is_computation(n.op);
    }
    for (const Value& output : n.outputs) producers_.emplace(output, i);
    facts.operands.insert(n.inputs.begin(), n.inputs.end());
    facts.anchors = is_tiled(n.op);
    if (is_tiled(n.op) || !has_formula(n.op)) return;
    const Expr element = facts.formula.emplace(formula_of(n)).element();
    facts.anchors = !nodes_of(element, Kind::Reduce).empty();
    facts.inlinable = !facts.anchors && !keeps_layout(n.op);
    facts.is_view = facts.inlinable && (is_plain_read(element) || element.kind() == Kind::Const);
    if (facts.inlinable) facts.cost = cost_of(element);
    for (const Value& input : n.inputs) {
      const auto update = updates_.find(input);
      if (update == updates_.end() || update->second < i) continue;
      if (guess(element_count(n.output().shape())) < guess(element_count(input.shape()))) {
        facts.deadline = std::min(facts.deadline, update->second);
      } else if (facts.is_view) {
        updates_.emplace(n.output(), update->second);
      }
    }
  }

  /// A cheap producer counts once for each read of it, since each is another copy of its formula.
  int64_t cost_of(const Expr& element) const {
    int64_t cost = 0;
    for (const Expr& e : nodes_of(element)) {
      if (e.kind() == Kind::Load) {
        const auto producer = producers_.find(Value(e.arg(0)));
        const int64_t inlined = producer == producers_.end() ? 0 : facts_[producer->second].cost;
        cost += (inlined <= kMostCheapOperations ? inlined : 0) + (is_plain_read(e) ? 0 : 1);
        continue;
      }
      if (e.type() == DType::Index || e.kind() == Kind::Buffer || e.args().empty()) continue;
      const bool heavy = e.kind() == Kind::Guard ||
                         (is_float(e.type()) && e.kind() != Kind::Select && e.kind() != Kind::Cast);
      cost += heavy ? kMostCheapOperations + 1 : 1;
    }
    return cost;
  }

  /// Fuses into an anchor the longest sequence of one-to-one consumers that leaves a single value
  /// live.
  void claim_epilogue(size_t anchor) {
    const Value& first = node(anchor).output();
    ByValue<Index> positions{{first, mapped(first.shape(), [](const Expr& n) {
                                return n.is(1) ? 0 : counter("i", n);
                              })}};
    std::vector<size_t> run{anchor};
    std::set<size_t> waiting = facts_[anchor].consumers;
    ValueSet operands = facts_[anchor].operands;
    size_t length = 1;
    while (!waiting.empty() && !facts_[run.back()].escapes && std::ssize(run) < kLongestChain) {
      const size_t next = waiting.extract(waiting.begin()).value();
      const std::optional<Index> position = position_in(next, positions, is_tiled(node(anchor).op));
      for (const Value& input : node(next).inputs) {
        if (!positions.contains(input)) operands.insert(input);
      }
      if (!position || std::ssize(operands) > most_operands_) break;
      positions.emplace(node(next).output(), *position);
      run.push_back(next);
      // Do not end on a view: its readers can inline it at no cost.
      if (waiting.empty() && (!facts_[next].is_view || facts_[next].escapes)) length = run.size();
      waiting.insert(facts_[next].consumers.begin(), facts_[next].consumers.end());
    }
    for (size_t k = 0; k < length; ++k) {
      facts_[run[k]].kernels = {{run[length - 1], Access::Aligned}};
    }
    for (size_t k = length - 1; k-- > 0;) take_operands(run[length - 1], run[k]);
  }

  /// Updates the operands of the kernel at `root`, now that node `i` is inlined into it.
  void take_operands(size_t root, size_t i) {
    ValueSet& operands = facts_[root].operands;
    operands.erase(node(i).output());
    operands.insert(node(i).inputs.begin(), node(i).inputs.end());
  }

  /// The index in node `i`'s result that the elements of its inputs at `positions` map to, if all
  /// the inputs agree.
  std::optional<Index> position_in(size_t i, const ByValue<Index>& positions,
                                   bool may_reshape) const {
    const Facts& facts = facts_[i];
    if (!facts.formula || !facts.inlinable || !facts.kernels.empty()) return std::nullopt;
    std::optional<Index> agreed;
    for (const Value& input : node(i).inputs) {
      if (!positions.contains(input)) continue;
      // A reshape could merge the rows that a reduction is hoisted out of.
      const auto position =
          (may_reshape ? follow : follow_permutation)(*facts.formula, input, positions.at(input));
      if (!position || (agreed && *agreed != *position)) return std::nullopt;
      agreed = position;
    }
    return agreed;
  }

  /// Inlines node `i` into its consumers' kernels, or makes it a root.
  void place(size_t i) {
    Facts& facts = facts_[i];
    Access worst = facts.escapes || !facts.inlinable ? Access::Stored : Access::Aligned;
    for (const size_t consumer : facts.consumers) {
      if (worst == Access::Stored) break;
      const Access direct = access(consumer, node(i).output());
      for (const auto& [root, onward] : facts_[consumer].kernels) {
        const auto [entry, is_first] = facts.kernels.emplace(root, std::max(direct, onward));
        if (!is_first) {
          const Access both = std::max({entry->second, direct, onward});
          entry->second = both == Access::Once ? Access::Repeated : both;
        }
        worst = std::max(worst, entry->second);
      }
      facts.depth = std::max(facts.depth, facts_[consumer].depth + 1);
    }
    Access tolerated = Access::Once;
    if (facts.cost <= kMostCheapOperations) tolerated = Access::Repeated;
    if (facts.is_view) tolerated = Access::Hot;
    const bool duplicates_work = facts.kernels.size() != 1 && tolerated < Access::Repeated;
    const bool is_late = facts.kernels.lower_bound(facts.deadline) != facts.kernels.end();
    const bool is_too_wide = std::ranges::any_of(facts.kernels, [&](const auto& kernel) {
      return std::ssize(facts_[kernel.first].operands) + std::ssize(facts.operands) - 1 >
             most_operands_;
    });
    if (worst > tolerated || duplicates_work || is_late || is_too_wide ||
        facts.depth > kLongestChain) {
      facts.kernels = {{i, Access::Aligned}};
      facts.depth = 0;
      return;
    }
    for (const auto& [root, access] : facts.kernels) take_operands(root, i);
  }

  Access access(size_t consumer, const Value& value) const {
    const Node& n = node(consumer);
    std::optional<Access> declared;
    for (int64_t i = 0; i < std::ssize(n.inputs); ++i) {
      if (n.inputs[i] == value) declared = std::max(declared, declared_access(n.op, i));
    }
    const std::optional<Tensor>& formula = facts_[consumer].formula;
    if (declared || !formula) return declared.value_or(Access::Stored);
    const Exprs reads = reads_of(*formula, value);
    if (reads.size() > 1) return Access::Repeated;
    if (formula->shape() == value.shape() && reads == Exprs{value.element()}) {
      return Access::Aligned;
    }
    Expr count = element_count(formula->shape());
    for (const Expr& reduction : nodes_of(formula->element(), Kind::Reduce)) {
      for (const Expr& k : counters_of(reduction)) count = count * k.extent();
    }
    // The count overstates what is read: by a little where the last piece of a reduction is short,
    // and by much where a guard pads or concatenates.
    constexpr double kReductionSlack = 1.25, kGuardSlack = 4;
    const bool is_guarded = !nodes_of(formula->element(), Kind::Guard).empty();
    const double slack = facts_[consumer].anchors ? kReductionSlack : is_guarded ? kGuardSlack : 1;
    const auto elements = static_cast<double>(guess(element_count(value.shape())));
    return static_cast<double>(guess(count)) <= slack * elements ? Access::Once : Access::Repeated;
  }

  const Function& function_;
  int64_t most_operands_;
  std::vector<Facts> facts_;
  ByValue<size_t> producers_;
  ByValue<size_t> updates_;  ///< Maps a scatter's base, or a whole view of it, to the scatter.
};

/// A Fused node whose body is `nodes`, with their values replaced by fresh ones.
Node make_kernel(std::vector<Node> nodes) {
  Node kernel{Fused(), {}, nodes.back().outputs, {}, nodes.back().origin};
  Function body;
  const auto add_parameter = [&](const Value& outer) {
    kernel.inputs.push_back(outer);
    return body.params.emplace_back(outer.type());
  };
  // A scatter's base is the first operand. If a node also reads it, it is passed a second time.
  if (updates_base(nodes.back().op)) nodes.back().inputs[0] = add_parameter(nodes.back().inputs[0]);
  ByValue<Value> inner;
  for (const Value& param : body.params) inner.emplace(param, param);
  for (Node& node : nodes) {
    if (is_tiled(node.op)) kernel.origin = node.origin;
    for (Value& input : node.inputs) {
      if (!inner.contains(input)) inner.emplace(input, add_parameter(input));
      input = inner.at(input);
    }
    for (Value& output : node.outputs) {
      output = inner.emplace(output, Value(output.type())).first->second;
    }
  }
  body.results = nodes.back().outputs;
  body.nodes = std::move(nodes);
  kernel.regions.push_back(std::move(body));
  return kernel;
}

Function fuse_function(const Function& function, bool alone, int64_t most_operands = 0) {
  std::map<size_t, std::vector<size_t>> kernels;
  if (!alone) kernels = Fuser(function, most_operands).groups();
  Function fused{function.params, {}, function.results};
  for (size_t i = 0; i < function.nodes.size(); ++i) {
    Node node = function.nodes[i];
    if (!is_computation(node.op)) {
      for (Function& region : node.regions) {
        if (!node.is<Fused>()) region = fuse_function(region, alone, most_operands);
      }
      fused.nodes.push_back(std::move(node));
    } else if (alone) {
      fused.nodes.push_back(make_kernel({node}));
    } else if (kernels.contains(i)) {
      fused.nodes.push_back(
          make_kernel(mapped(kernels.at(i), [&](size_t k) { return function.nodes[k]; })));
    }
  }
  return fused;
}

}  // namespace

Module fuse(Module module, int64_t most_operands) {
  module.main = fuse_function(module.main, false, most_operands);
  return module;
}

Module fuse_nothing(Module module) {
  module.main = fuse_function(module.main, true);
  return module;
}

}  // namespace flambeau
