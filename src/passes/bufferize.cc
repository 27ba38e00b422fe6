#include "passes/bufferize.h"

#include <ranges>

#include "expr/traverse.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// Whether a call may end with an error at this node, or learn the size of an output from it.
bool may_fail(const Node& node) {
  return !node.is<Fused>() && !(node.is<Call>() && node.as<Call>()->is_pure);
}

/// The results of the scatters that can write directly to the caller's tensor. Those scatters lead
/// from a mutated input to its new value, and come after the last node that may fail.
ValueSet updates_of_inputs(const Module& module) {
  const Function& main = module.main;
  ByValue<Value> bases;
  for (const Node& node : main.nodes) {
    if (may_fail(node)) bases.clear();
    if (node.is<Fused>() && !overwritten_inputs(node).empty()) {
      bases.emplace(node.output(), node.inputs[0]);
    }
  }
  ValueSet updates;
  auto result = main.results.begin() + std::ssize(module.outputs);
  for (size_t i = 0; i < main.params.size(); ++i) {
    if (!module.parameters[i].written) continue;
    Values chain{*result++};
    while (bases.contains(chain.back()) && !contains(main.results, bases.at(chain.back()))) {
      chain.push_back(bases.at(chain.back()));
    }
    if (!module.parameters[i].initial && chain.back() == main.params[i]) {
      updates.insert(chain.begin(), chain.end() - 1);
    }
  }
  return updates;
}

class MemoryPlanner {
 public:
  explicit MemoryPlanner(const Module& module)
      : leaving_(module.main.results.begin(), module.main.results.end()),
        updates_of_inputs_(updates_of_inputs(module)) {
    Values states;
    for (size_t i = 0; i < module.parameters.size(); ++i) {
      const Value& param = module.main.params[i];
      plan_.slots.emplace(param, new_slot());
      if (module.parameters[i].initial && module.parameters[i].written) states.push_back(param);
    }
    plan(module.main, states);
  }

  BufferPlan finish() && { return std::move(plan_); }

 private:
  /// The slots of `lent` may be overwritten, but belong to the caller.
  void plan(const Function& function, const Values& lent) {
    Ints kept = mapped(lent, [&](const Value& value) -> int64_t { return plan_.slots.at(value); });
    ValueSet owned(lent.begin(), lent.end());
    ByValue<int> uses = count_uses(function);
    const auto release = [&](const Value& value) {
      if (owned.erase(value) != 0 && !contains(kept, plan_.slots.at(value))) {
        free_.push_back(plan_.slots.at(value));
      }
    };
    for (const Node& node : function.nodes) {
      const Values reused = overwritten_inputs(node), used = used_values(node);
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (returns_borrowed(node)) {
          kept.push_back(plan_.slots.emplace(node.outputs[i], new_slot()).first->second);
          if (node.as<Call>()->writable) owned.insert(node.outputs[i]);
          continue;
        }
        if (updates_of_inputs_.contains(node.outputs[i]) && uses[reused[i]] == 1 &&
            !owned.contains(reused[i])) {
          plan_.slots.emplace(node.outputs[i], plan_.slots.at(reused[i]));
          continue;
        }
        const bool in_place =
            i < reused.size() && uses[reused[i]] == 1 && owned.erase(reused[i]) != 0;
        plan_.slots.emplace(node.outputs[i],
                            in_place ? plan_.slots.at(reused[i]) : acquire(node.outputs[i]));
        owned.insert(node.outputs[i]);
      }
      if (!node.is<Fused>()) plan_regions(node);
      for (const Value& value : used) --uses[value];
      for (const Value& value : joined(used, node.outputs)) {
        if (uses[value] == 0) release(value);
      }
    }
    for (const Value& result : function.results) release(result);
  }

  void plan_regions(const Node& node) {
    for (const Function& region : node.regions) {
      for (size_t i = 0; i < region.params.size(); ++i) {
        plan_.slots.emplace(region.params[i], plan_.slots.at(node.outputs[i]));
      }
      plan(region, region.params);
    }
  }

  /// Takes the free slot nearest in size. On a tie it takes the one freed last, which is probably
  /// still in cache. An output's memory goes to the caller, so an output gets a new slot.
  int acquire(const Value& value) {
    const int64_t bytes = value.type().likely_bytes();
    const auto misfit = [&](int slot) {
      return std::pair(sizes_[slot] < bytes, std::abs(sizes_[slot] - bytes));
    };
    const bool is_new = free_.empty() || leaving_.contains(value);
    const int slot = is_new ? new_slot() : std::ranges::min(std::views::reverse(free_), {}, misfit);
    std::erase(free_, slot);
    sizes_[slot] = std::max(sizes_[slot], bytes);
    return slot;
  }

  int new_slot() {
    sizes_.push_back(0);
    return plan_.slot_count++;
  }

  BufferPlan plan_;
  ValueSet leaving_, updates_of_inputs_;
  std::vector<int> free_;
  Ints sizes_;  ///< Estimated bytes, by slot.
};

}  // namespace

bool returns_borrowed(const Node& node) {
  return node.is<Call>() && node.as<Call>()->returns_borrowed;
}

Values overwritten_inputs(const Node& node) {
  if (node.is<Loop>()) return node.inputs;
  const bool updates = node.is<Fused>() && updates_base(node.regions[0].nodes.back().op);
  return updates ? Values{node.inputs[0]} : Values();
}

BufferPlan bufferize(const Module& module) { return MemoryPlanner(module).finish(); }

}  // namespace flambeau
