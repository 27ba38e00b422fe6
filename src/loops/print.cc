// Prints loop IR as text.
#include "expr/print.h"
#include "base/containers.h"
#include "base/text.h"
#include "loops/ir.h"

namespace flambeau {
namespace {

class KernelPrinter {
 public:
  std::string print(const Kernel& kernel) {
    out_ << "kernel " << kernel.name << "("
         << join(joined(kernel.buffers, kernel.scalars), ", ",
                 [&](const Expr& e) { return exprs_.declare(e); })
         << ")\n";
    for (const auto& [memory, count] : kernel.scratch) {
      out_ << "scratch " << exprs_.declare(memory) << " of " << exprs_.print(count) << "\n";
    }
    for (const auto& [memory, count] : kernel.shared) {
      out_ << "shared " << exprs_.declare(memory) << " of " << count << "\n";
    }
    out_ << "work " << exprs_.print(kernel.work) << "\nparallel ";
    print_counter(kernel.task);
    if (kernel.threads() > 1) {
      out_ << " threads ";
      print_counter(kernel.thread);
    }
    print(kernel.body);
    return out_.str() + "\n";
  }

 private:
  void print_counter(const Expr& counter) {
    out_ << exprs_.print(counter) << " < " << exprs_.print(counter.extent());
  }

  void print(const Block& block) {
    out_ << " {\n";
    indent_ += "  ";
    for (const Stmt& stmt : block) {
      out_ << indent_;
      std::visit([&](const auto& node) { print(node); }, stmt.node);
      out_ << "\n";
    }
    indent_.resize(indent_.size() - 2);
    out_ << indent_ << "}";
  }

  void print(const For& loop) {
    out_ << "for ";
    print_counter(loop.counter);
    if (loop.lanes != 0) out_ << " lanes " << loop.lanes;
    print(loop.body);
  }

  void print(const If& branch) {
    out_ << "if " << exprs_.print(branch.condition);
    print(branch.then);
    if (branch.otherwise.empty()) return;
    out_ << " else";
    print(branch.otherwise);
  }

  void print(const Let& let) {
    out_ << "let " << exprs_.declare(let.name) << " = " << exprs_.print(let.value);
  }
  void print(const Allocate& allocation) {
    out_ << "allocate " << exprs_.declare(allocation.memory) << " of " << allocation.count;
  }
  void print(const Store& store) {
    out_ << exprs_.print(store.element) << " = " << exprs_.print(store.value);
  }
  void print(const Prefetch& prefetch) { out_ << "prefetch " << exprs_.print(prefetch.element); }
  void print(const Barrier& /*barrier*/) { out_ << "barrier"; }
  void print(const Shuffle& shuffle) {
    out_ << "shuffle " << exprs_.declare(shuffle.name) << " = " << exprs_.print(shuffle.value)
         << " by " << shuffle.mask;
  }
  void print(const Mma& mma) {
    out_ << "mma " << mma.factors;
    for (const Exprs& list : {mma.sums, mma.left, mma.right}) out_ << " " << exprs_.print(list);
  }
  void print(const Amx& amx) {
    out_ << "amx " << amx.intrinsic << " [" << join(amx.registers) << "] "
         << exprs_.print(amx.memory);
  }
  void print(const WideCopy& copy) {
    out_ << "copy " << copy.count << " of ";
    print(Store{copy.to, copy.from});
  }

  ExprPrinter exprs_;
  std::ostringstream out_;
  std::string indent_;
};

}  // namespace

std::string print(const Kernel& kernel) { return KernelPrinter().print(kernel); }

}  // namespace flambeau
