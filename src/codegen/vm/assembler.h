// Writes bytecode, and keeps track of which register holds which expression.
#pragma once

#include <unordered_map>

#include "abi/container.h"
#include "expr/expr.h"
#include "graph/kernel_cost.h"
#include "loops/ir.h"

namespace flambeau {

/// The distinct kernels of one variant.
class KernelSet {
 public:
  /// The position of the kernel that has this key. `make` is called if the key is new. `symbols`
  /// are the symbols that the kernel may use, in an order that every user of the key shares.
  int find_or_add(const std::string& key, const Exprs& symbols,
                  const std::function<std::pair<Kernel, KernelCost>()>& make);
  const std::vector<Kernel>& all() const { return kernels_; }
  const std::string& key_of(int kernel) const { return keys_[kernel]; }
  const Exprs& symbols_of(int kernel) const { return symbols_[kernel]; }
  const KernelCost& cost_of(int kernel) const { return costs_[kernel]; }

 private:
  std::vector<Kernel> kernels_;
  std::vector<std::string> keys_;
  std::vector<Exprs> symbols_;
  std::vector<KernelCost> costs_;
  std::unordered_map<std::string, int> positions_;
};

class Assembler {
 public:
  Assembler(stored::FunctionT& function, KernelSet& kernels)
      : function_(function), kernels_(kernels) {
    bind(thread_count(), function.threads_register = new_register(1));
  }

  int new_register(int64_t initial = 0);
  int new_slot() { return function_.slot_count++; }
  /// Says that a register holds a symbol.
  void bind(const Expr& symbol, int r) {
    history_.emplace_back(symbol, known_.contains(symbol) ? known_.at(symbol) : kUnknown);
    known_[symbol] = r;
  }
  bool is_bound(const Expr& symbol) const { return known_.contains(symbol); }

  /// A register that holds `e` from here on. It must not be written.
  int evaluate(const Expr& e);
  std::vector<int> evaluate(const Exprs& list);

  /// The position of the next instruction.
  int position() const { return static_cast<int>(function_.code.size()); }
  void emit(stored::Opcode opcode, int a = 0, int b = 0, int c = 0);
  /// `detail` follows the message of a failure.
  void check(const Assert& assertion, stored::Subject subject, const std::string& detail = {});
  /// `symbols` take the place of those that the kernel was first made with.
  void launch(int kernel, const std::vector<int>& operands, const std::vector<int>& results,
              const Exprs& symbols, const std::string& origin);

  void emit_branch(const Expr& condition, const std::function<void()>& then,
                   const std::function<void()>& otherwise);
  /// `condition` emits the test that comes before each iteration, and returns its register.
  void emit_loop(const std::function<int()>& condition, const std::function<void()>& body);

 private:
  int compute(const Expr& e);
  int compute_by_kernel(const Expr& e);
  int binary(stored::Opcode opcode, int x, int y);
  /// Emits a jump. Calling the returned function points the jump at the current end of the code.
  std::function<void()> jump_unless(int condition);
  /// Runs `body`, and then forgets the registers that it computed, since its code may be skipped at
  /// run time.
  void scoped(const std::function<void()>& body);

  stored::FunctionT& function_;
  KernelSet& kernels_;
  std::unordered_map<Expr, int> known_;
  /// Each change to known_, with the register from before it, so that a scope can be undone.
  std::vector<std::pair<Expr, int>> history_;
  static constexpr int kUnknown = -1;
};

}  // namespace flambeau
