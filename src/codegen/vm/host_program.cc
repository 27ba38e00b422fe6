#include "codegen/vm/host_program.h"

#include <ranges>
#include "codegen/vm/signature.h"
#include "expr/traverse.h"
#include "passes/bufferize.h"

namespace flambeau {
namespace {

using stored::Opcode;

class HostWriter {
 public:
  HostWriter(const Module& module, const SharedValues& shared, const Scheduler& scheduler,
             KernelSet& kernels, stored::FunctionT& function)
      : module_(module),
        shared_(shared),
        scheduler_(scheduler),
        kernels_(kernels),
        function_(function),
        code_(function, kernels),
        inputs_(module.main.params.begin(), module.main.params.end()) {}

  void write() {
    assign_slots();
    const Function& main = module_.main;
    std::vector<BoundInput> inputs;
    for (size_t i = 0; i < main.params.size(); ++i) {
      const Parameter& parameter = module_.parameters[i];
      if (parameter.initial) continue;
      const Value& value = main.params[i];
      const Value given(parameter.type_for_caller(value.type()));
      inputs.push_back({parameter, given, slot(value)});
    }
    function_.inputs = bind_inputs(code_, inputs);
    function_.symbols = describe_symbols(main.params);
    // Output tensors that the caller supplies are checked once their sizes are known. So the sizes
    // are computed as early as possible: after the checks on the inputs, and before anything is
    // overwritten.
    Exprs unknown =
        mentioned_symbols({Fused(), part(main.results, 0, std::ssize(module_.outputs))});
    for (const Node& node : main.nodes) {
      while (!unknown.empty() && code_.is_bound(unknown.back())) unknown.pop_back();
      if (unknown.empty() && !node.is<Assert>()) size_outputs();
      write_node(node);
    }
    size_outputs();
    write_results();
  }

 private:
  int slot(const Value& value) const { return slots_.at(value); }
  std::vector<int> slots(const Values& values) const {
    return mapped(values, [&](const Value& value) { return slot(value); });
  }

  /// Weights come first, then states, and then the rest of the plan.
  void assign_slots() {
    for (const Value& weight : shared_.weights) slots_.emplace(weight, code_.new_slot());
    state_slots_ = mapped(shared_.states, [&](const Value&) { return code_.new_slot(); });
    const BufferPlan plan = bufferize(module_);
    std::vector<int> renumbered(plan.slot_count, -1);
    for (size_t i = 0; i < module_.parameters.size(); ++i) {
      if (const std::optional<Value>& initial = module_.parameters[i].initial) {
        renumbered[i] = state_slots_[position_of(shared_.states, *initial)];
      }
    }
    for (int& number : renumbered) {
      if (number < 0) number = code_.new_slot();
    }
    for (const auto& [value, planned] : plan.slots) slots_.emplace(value, renumbered[planned]);
  }

  void size_outputs() {
    if (function_.outputs_sized_at >= 0) return;
    for (size_t i = 0; i < module_.outputs.size(); ++i) {
      code_.evaluate(module_.main.results[i].shape());
    }
    function_.outputs_sized_at = code_.position();
  }

  /// Everything that can fail has run, so inputs and states change together or not at all.
  void write_results() {
    const Function& main = module_.main;
    std::vector<int> from, to;
    for (size_t i = 0; i < module_.outputs.size(); ++i) {
      const Value& result = main.results[i];
      from.push_back(slot(result));
      to.push_back(code_.new_slot());
      const bool is_complex = contains(module_.complex_outputs, static_cast<int64_t>(i));
      const Value given(is_complex ? result.type().as_complex() : result.type());
      function_.outputs.push_back(
          make_port(module_.outputs[i], given, to.back(), code_.evaluate(given.shape())));
      if (is_written_once(result)) function_.outputs.back()->made_in = slot(result);
      if (!module_.output_objects.empty()) {
        function_.outputs.back()->object = module_.output_objects[i];
      }
    }
    auto updated = main.results.begin() + std::ssize(module_.outputs);
    for (size_t i = 0; i < main.params.size(); ++i) {
      if (!module_.parameters[i].written) continue;
      if (module_.parameters[i].initial) {
        from.push_back(slot(*updated++));
        to.push_back(slot(main.params[i]));
      } else {
        copy(*updated++, main.params[i]);
      }
    }
    move_slots(from, to);
  }

  /// Whether one kernel writes `result`, in a slot that no other value uses.
  bool is_written_once(const Value& result) const {
    const auto makes = [&](const Node& node) {
      return node.is<Fused>() && contains(node.outputs, result);
    };
    return std::ranges::any_of(module_.main.nodes, makes) &&
           std::ranges::count(slots_ | std::views::values, slot(result)) == 1;
  }

  /// Puts the memory of each slot of `from` into the matching slot of `to`, by exchanges.
  void move_slots(std::vector<int> from, const std::vector<int>& to) {
    for (size_t i = 0; i < from.size(); ++i) {
      const int source = from[i];
      if (source == to[i]) continue;
      code_.emit(Opcode::Swap, source, to[i]);
      std::ranges::replace(from, to[i], source);
    }
  }

  void copy(const Value& from, const Value& to) {
    if (slot(from) == slot(to)) return;
    code_.emit(Opcode::Copy, slot(to), slot(from), code_.evaluate(from.type().bytes()));
  }

  void write_nodes(const Function& function) {
    for (const Node& node : function.nodes) write_node(node);
  }

  void write_node(const Node& node) {
    std::visit(Overloaded{
                   [&](const Item& item) { write(node, item); },
                   [&](const Assert& assertion) { write(node, assertion); },
                   [&](const Branch& branch) { write(node, branch); },
                   [&](const Loop& loop) { write(node, loop); },
                   [&](const Call& call) { write(node, call); },
                   [&](const Fused&) { write_launch(node); },
                   [](const auto&) { invariant(false); },
               },
               node.op);
  }

  /// Reserves memory for a node's results, and initialises them from the operands that the node
  /// updates.
  void prepare_outputs(const Node& node) {
    const Values bases = overwritten_inputs(node);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const Value& output = node.outputs[i];
      if (contains(state_slots_, slot(output))) code_.emit(Opcode::MarkDirty);
      if (i < bases.size() && slot(bases[i]) == slot(output)) continue;
      code_.emit(Opcode::Reserve, slot(output), code_.evaluate(output.type().bytes()));
      if (i < bases.size()) copy(bases[i], output);
    }
  }

  // Kernels that differ only in their symbols are compiled once.
  void write_launch(const Node& node) {
    prepare_outputs(node);
    const Function& body = node.regions[0];
    const Exprs symbols = mentioned_symbols(node);
    const int kernel = kernels_.find_or_add(
        print(body), symbols, [&] { return std::pair(scheduler_(body), cost_of(body)); });
    const Origin origin = node.origin ? *node.origin : Origin();
    code_.launch(kernel, slots(node.inputs), slots(node.outputs), symbols,
                 cat(origin.module, origin.module.empty() ? "" : "  ", origin.location));
  }

  void write(const Node& node, const Item& item) {
    const int r = code_.new_register();
    code_.emit(Opcode::Read, r, slot(node.inputs[0]));
    code_.bind(item.symbol, r);
    if (!inputs_.contains(node.inputs[0])) computed_symbols_.insert(item.symbol);
  }

  void write(const Node& node, const Assert& assertion) {
    const bool has_location = node.origin && !node.origin->location.empty();
    const bool is_on_data =
        std::ranges::any_of(free_variables(assertion.condition),
                            [&](const Expr& s) { return computed_symbols_.contains(s); });
    code_.check(assertion, is_on_data ? stored::Subject::Data : stored::Subject::Sizes,
                has_location ? cat("\n  ", describe(*node.origin, node.origin->op)) : "");
  }

  void write(const Node& node, const Call& call) {
    auto entry = std::make_unique<stored::CallT>();
    entry->function = call.function;
    entry->returns_borrowed = call.returns_borrowed;
    entry->numbers = code_.evaluate(call.numbers);
    entry->text = call.text;
    if (!entry->returns_borrowed) prepare_outputs(node);
    auto object = call.objects.begin();
    for (const Value& input : node.inputs) {
      entry->inputs.push_back(make_port("", input, slot(input), code_.evaluate(input.shape())));
      entry->inputs.back()->object = *object++;
    }
    const auto size_register = [&](const Expr& size) {
      if (!entry->returns_borrowed) return code_.evaluate(size);
      const int r = code_.new_register();
      if (contains(call.sizes, size)) code_.bind(size, r);
      return r;
    };
    for (const Value& output : node.outputs) {
      entry->outputs.push_back(
          make_port("", output, slot(output), mapped(output.shape(), size_register)));
      entry->outputs.back()->object = *object++;
    }
    code_.emit(Opcode::Call, static_cast<int>(function_.calls.size()));
    function_.calls.push_back(std::move(entry));
  }

  void write(const Node& node, const Branch& branch) {
    const std::vector<int> sizes =
        mapped(branch.sizes, [&](const Expr&) { return code_.new_register(); });
    const auto take = [&](const Function& region) {
      write_nodes(region);
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        for (int64_t axis = 0; axis < node.outputs[i].rank(); ++axis) {
          const int64_t bound = position_of(branch.sizes, node.outputs[i].size(axis));
          if (bound < std::ssize(sizes)) {
            code_.emit(Opcode::Move, sizes[bound], code_.evaluate(region.results[i].size(axis)));
          }
        }
      }
      move_slots(slots(region.results), slots(node.outputs));
    };
    code_.emit_branch(
        branch.condition, [&] { take(node.regions[0]); }, [&] { take(node.regions[1]); });
    for (size_t i = 0; i < sizes.size(); ++i) code_.bind(branch.sizes[i], sizes[i]);
  }

  void write(const Node& node, const Loop& loop) {
    prepare_outputs(node);
    const int step = code_.new_register();
    code_.emit(Opcode::Move, step, code_.evaluate(0));
    const auto condition = [&] {
      code_.bind(loop.step, step);
      if (!loop.conditional) return code_.evaluate(loop.step < loop.count);
      const Expr flag = symbol("flag", {});
      write({Item{flag}, {node.outputs[0]}}, Item{flag});
      return code_.evaluate(loop.step < loop.count && ne(flag, 0));
    };
    code_.emit_loop(condition, [&] {
      write_nodes(node.regions[0]);
      move_slots(slots(node.regions[0].results), slots(node.outputs));
      code_.emit(Opcode::Add, step, step, code_.evaluate(1));
    });
  }

  const Module& module_;
  const SharedValues& shared_;
  const Scheduler& scheduler_;
  KernelSet& kernels_;
  stored::FunctionT& function_;
  Assembler code_;
  ValueSet inputs_;
  std::unordered_set<Expr> computed_symbols_;  ///< Symbols read from a kernel's result.
  ByValue<int> slots_;
  std::vector<int> state_slots_;
};

}  // namespace

SharedValues::SharedValues(std::span<const Module> modules) {
  ValueSet seen;
  const auto add = [&](const Value& weight) {
    if (seen.insert(weight).second) weights.push_back(weight);
  };
  for (const Module& module : modules) {
    std::ranges::for_each(free_values(module.main), add);
    for (const Parameter& parameter : module.parameters) {
      if (!parameter.initial || contains(states, *parameter.initial)) continue;
      add(states.emplace_back(*parameter.initial));
    }
  }
}

std::unique_ptr<stored::FunctionT> assemble(const Module& module, const SharedValues& shared,
                                            const Scheduler& scheduler, KernelSet& kernels) {
  auto function = std::make_unique<stored::FunctionT>();
  function->name = module.name;
  function->structure = module.structure;
  HostWriter(module, shared, scheduler, kernels, *function).write();
  return function;
}

}  // namespace flambeau
