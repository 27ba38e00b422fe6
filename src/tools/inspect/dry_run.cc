#include "tools/inspect/dry_run.h"

#include <optional>

#include "base/error.h"
#include "runtime/vm/bytecode.h"

namespace flambeau {
namespace {

using stored::Opcode;
using Number = std::optional<int64_t>;  ///< Nothing if it depends on data.

/// Takes the first side of a branch that depends on data, and goes round each loop once.
class DryRun {
 public:
  DryRun(const stored::FunctionT& function, bool is_gpu, int threads)
      : function_(function),
        is_gpu_(is_gpu),
        threads_(threads),
        registers_(function.registers.begin(), function.registers.end()) {}

  DryRunReport run(const std::vector<Ints>& shapes) && {
    if (function_.threads_register >= 0) r(function_.threads_register) = threads_;
    try {
      for (size_t i = 0; i < shapes.size(); ++i) bind(*function_.inputs.at(i), shapes[i]);
      for (int64_t next = 0; next < std::ssize(function_.code);) next = step(next);
      result_.working_bytes = scratch_;
      for (const auto& [slot, bytes] : capacities_) {
        result_.working_bytes = calculate(Opcode::Add, result_.working_bytes, bytes);
      }
    } catch (const InputError& error) {
      result_.refusal = error.what();
    }
    return std::move(result_);
  }

 private:
  Number& r(int position) { return item(registers_, position); }

  int64_t known(int position) {
    result_.is_exact &= r(position).has_value();
    return r(position).value_or(0);
  }

  void bind(const stored::PortT& port, const Ints& shape) {
    if (shape.size() != port.sizes.size()) {
      throw InputError(cat("input '", port.name, "': expected rank ", port.sizes.size(), ", as in ",
                           port.shape));
    }
    for (size_t axis = 0; axis < shape.size(); ++axis) r(port.sizes[axis]) = shape[axis];
    for (const int stride : port.strides) r(stride).reset();
  }

  /// Gives the position of the next instruction.
  int64_t step(int64_t position) {
    const stored::Instruction& instruction = function_.code[position];
    const int a = instruction.a(), b = instruction.b(), c = instruction.c();
    switch (instruction.opcode()) {
      case Opcode::Move: r(a) = r(b); break;
      case Opcode::Read: r(a).reset(); break;
      case Opcode::Check: check(r(a), *item(function_.messages, b)); break;
      case Opcode::Reserve: capacities_[a] = std::max(capacities_[a], known(b)); break;
      case Opcode::Swap: std::swap(capacities_[a], capacities_[b]); break;
      case Opcode::Launch: launch(*item(function_.launches, a)); break;
      case Opcode::Call: call(*item(function_.calls, a)); break;
      case Opcode::JumpUnless:
        if (known(a) == 0 && r(a) && b > position) return b;
        break;
      case Opcode::Copy:
      case Opcode::MarkDirty: break;
      default: r(a) = arithmetic(instruction.opcode(), r(b), r(c));
    }
    return position + 1;
  }

  static Number arithmetic(Opcode opcode, Number x, Number y) {
    return x && y ? Number(calculate(opcode, *x, *y)) : std::nullopt;
  }

  void check(Number holds, const stored::MessageT& message) {
    const auto shown = mapped(message.registers, [&](int position) {
      const Number number = r(position);
      return number ? cat(*number) : "?";
    });
    if (holds == 0) throw InputError(fill_in(message.text, shown));
    // Shows "?" for the numbers, so that this call's sizes are not mistaken for limits.
    const std::string demand = fill_in(message.demand.empty() ? message.text : message.demand,
                                       std::vector<std::string>(shown.size(), "?"));
    if (message.subject != stored::Subject::Signature && !contains(result_.checks, demand)) {
      result_.checks.push_back(demand);
    }
  }

  void launch(const stored::LaunchT& launch) {
    const int64_t each = known(launch.scratch_bytes);
    const int64_t workers =
        std::min(known(launch.tasks), workers_for(is_gpu_, threads_, known(launch.work), each));
    scratch_ = std::max(scratch_, calculate(Opcode::Multiply, each, workers));
  }

  void call(const stored::CallT& call) {
    for (size_t i = 0; call.returns_borrowed && i < call.outputs.size(); ++i) {
      for (const int size : call.outputs[i]->sizes) r(size).reset();
    }
  }

  const stored::FunctionT& function_;
  bool is_gpu_;
  int threads_;
  std::vector<Number> registers_;
  std::map<int, int64_t> capacities_;
  int64_t scratch_ = 0;
  DryRunReport result_;
};

}  // namespace

DryRunReport dry_run(const stored::FunctionT& function, const std::vector<Ints>& shapes,
                     bool is_gpu, int threads) {
  return DryRun(function, is_gpu, threads).run(shapes);
}

}  // namespace flambeau
