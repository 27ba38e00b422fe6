#include "runtime/vm/planner.h"

#include <array>
#include <optional>

#include "runtime/vm/bytecode.h"

namespace flambeau {
namespace {

using stored::Opcode;
using Exit = CommandList::Exit;

/// One list covers at most this many instructions, so a long loop is unrolled into several lists.
constexpr int kMostInstructions = 1 << 14;
/// A rough limit on a session's cached lists. Beyond it all are dropped, and replanned as needed.
constexpr int64_t kMostKeptBytes = int64_t{4} << 20;

/// Runs bytecode from the state in a list, and adds commands to it.
class Interpreter {
 public:
  Interpreter(const Model& model, const stored::Function& function, CommandList& list)
      : model_(model),
        resident_(model.resident()),
        function_(function),
        list_(list),
        r_(list.registers) {}

  Exit run(uint32_t stop) {
    for (int count = 0; list_.next < stop; ++count) {
      if (count == kMostInstructions) return Exit::Full;
      if (const auto exit = step(*function_.code()->Get(list_.next++))) return *exit;
    }
    return Exit::Stop;
  }

 private:
  std::optional<Exit> step(const stored::Instruction& instruction) {
    const int a = instruction.a(), b = instruction.b(), c = instruction.c();
    switch (instruction.opcode()) {
      case Opcode::Move: r_[a] = r_[b]; break;
      case Opcode::JumpUnless:
        if (r_[a] == 0) list_.next = b;
        break;
      case Opcode::Check:
        if (r_[a] != 0) break;
        list_.message = function_.messages()->Get(b);
        return Exit::Failed;
      case Opcode::Read: return read();
      case Opcode::Reserve: add(command::Reserve{a, r_[b]}); break;
      case Opcode::Copy: add(command::Copy{a, b, r_[c]}); break;
      case Opcode::Swap: add(command::Swap{a, b}); break;
      case Opcode::MarkDirty: add(command::MarkDirty{}); break;
      case Opcode::Launch: launch(*function_.launches()->Get(a)); break;
      case Opcode::Call: return call(*function_.calls()->Get(a));
      default: r_[a] = calculate(instruction.opcode(), r_[b], r_[c]);
    }
    return std::nullopt;
  }

  void add(Command command) { list_.commands.push_back(std::move(command)); }

  /// Also takes the Read instructions that follow, so that one synchronisation serves them all.
  Exit read() {
    const auto& code = *function_.code();
    for (--list_.next; list_.next < code.size() && code[list_.next]->opcode() == Opcode::Read;
         ++list_.next) {
      list_.awaited.push_back(code[list_.next]->a());
      list_.slots.push_back(code[list_.next]->b());
    }
    if (!resident_.device().is_host()) list_.finished_outputs = finished_outputs();
    return Exit::Read;
  }

  /// Traces each output's slot back through the remaining code. Empty if that code may write a
  /// slot.
  std::vector<int> finished_outputs() const {
    std::vector<int> slots =
        mapped(*function_.outputs(), [](const stored::Port* port) { return port->slot(); });
    for (uint32_t at = function_.code()->size(); at-- > list_.next;) {
      const stored::Instruction& later = *function_.code()->Get(at);
      const Opcode opcode = later.opcode();
      if (contains(std::array{Opcode::Copy, Opcode::Launch, Opcode::JumpUnless}, opcode) ||
          (opcode == Opcode::Call && function_.calls()->Get(later.a())->outputs()->size() != 0)) {
        return {};
      }
      if (opcode != Opcode::Swap) continue;
      for (int& slot : slots) {
        slot = slot == later.a() ? later.b() : slot == later.b() ? later.a() : slot;
      }
    }
    return slots;
  }

  void launch(const stored::Launch& site) {
    const int64_t tasks = r_[site.tasks()], work = r_[site.work()],
                  scratch_bytes = r_[site.scratch_bytes()];
    if (tasks <= 0) return;
    const bool is_gpu = !resident_.device().is_host();
    const int64_t workers =
        std::min(tasks, workers_for(is_gpu, model_.threads(), work, scratch_bytes));
    add(command::Launch{.site = &site,
                        .slots = {site.slots()->begin(), site.slots()->end()},
                        .scalars = list_.values_of(*site.scalars()),
                        .call = {.kernel = resident_.kernel(site.kernel()),
                                 .tasks = tasks,
                                 .workers = workers,
                                 .scratch_bytes = scratch_bytes,
                                 .block_threads = site.threads()},
                        .all_scratch_bytes = calculate(Opcode::Multiply, scratch_bytes, workers),
                        .work = work,
                        .operations = r_[site.operations()],
                        .bytes = r_[site.bytes()]});
  }

  std::optional<Exit> call(const stored::Call& site) {
    const auto shape = [&](const stored::Port* port) { return list_.values_of(*port->sizes()); };
    add(command::Call{&site, mapped(*site.inputs(), shape), mapped(*site.outputs(), shape),
                      list_.values_of(*site.numbers())});
    if (!site.returns_borrowed()) return std::nullopt;
    for (const stored::Port* port : *site.outputs()) {
      list_.awaited.insert(list_.awaited.end(), port->sizes()->begin(), port->sizes()->end());
    }
    return Exit::Borrow;
  }

  const Model& model_;
  const Resident& resident_;
  const stored::Function& function_;
  CommandList& list_;
  Ints& r_;
};

/// Calls `visit(register, value)` for each size and stride that the bytecode takes from the inputs.
template <class Visit>
void for_each_given(const stored::Function& function, std::span<const TensorView> inputs,
                    Visit visit) {
  for (uint32_t i = 0; i < inputs.size(); ++i) {
    const auto& sizes = *function.inputs()->Get(i)->sizes();
    const auto& strides = *function.inputs()->Get(i)->strides();
    for (uint32_t axis = 0; axis < sizes.size(); ++axis) visit(sizes[axis], inputs[i].shape[axis]);
    for (uint32_t axis = 0; axis < strides.size(); ++axis) {
      visit(strides[axis], inputs[i].stride(axis));
    }
  }
}

}  // namespace

Planner::List Planner::first(int function, std::span<const TensorView> inputs, uint32_t stop) {
  const stored::Function& code = model_.function(function);
  key_.assign({-function, stop});  // The ids of lists are positive.
  for_each_given(code, inputs, [&](int /*position*/, int64_t value) { key_.push_back(value); });
  if (const auto found = lists_.find(key_); found != lists_.end()) return found->second;
  CommandList list{.registers = {code.registers()->begin(), code.registers()->end()}};
  for_each_given(code, inputs,
                 [&](int position, int64_t value) { list.registers[position] = value; });
  if (code.threads_register() >= 0) list.registers[code.threads_register()] = model_.threads();
  return add(code, std::move(list), stop);
}

Planner::List Planner::after(int function, const CommandList& list, const Ints& values,
                             uint32_t stop) {
  key_.assign({list.id, stop});
  key_.insert(key_.end(), values.begin(), values.end());
  if (const auto found = lists_.find(key_); found != lists_.end()) return found->second;
  CommandList following{.registers = list.registers, .next = list.next};
  for (size_t i = 0; i < list.awaited.size(); ++i) {
    following.registers[list.awaited[i]] = values.at(i);
  }
  return add(model_.function(function), std::move(following), stop);
}

Planner::List Planner::add(const stored::Function& function, CommandList list, uint32_t stop) {
  list.exit = Interpreter(model_, function, list).run(stop);
  list.id = ++last_id_;
  const auto bytes = static_cast<int64_t>(sizeof list + list.commands.size() * sizeof(Command) +
                                          list.registers.size() * sizeof(int64_t));
  if (kept_bytes_ + bytes > kMostKeptBytes) forget();
  kept_bytes_ += bytes;
  return lists_[key_] = std::make_shared<const CommandList>(std::move(list));
}

}  // namespace flambeau
