// Prints a kernel's statements, and the function around them. Each operation gets a line and a name
// of its own.
#include <set>

#include "base/containers.h"
#include "base/error.h"
#include "base/text.h"
#include "codegen/gpu.h"
#include "codegen/gpu/arithmetic.h"
#include "codegen/gpu/prelude.h"
#include "codegen/gpu/soft_float.h"
#include "expr/dot.h"
#include "expr/traverse.h"
#include "loops/vector_math.h"

namespace flambeau {
namespace {

constexpr int64_t kLongestUnrolledLoop = 32;

class SourcePrinter {
 public:
  SourcePrinter(const Kernel& kernel, const Target& target, bool soft_float)
      : target_(target), soft_float_(soft_float), has_scratch_(!kernel.scratch.empty()) {
    print_head(kernel);
    print(kernel.body);
    text_ += "}\n";
  }

  const std::string& text() const { return text_; }
  /// The functions that the kernel calls and that the GPU's language lacks.
  const std::set<std::string>& special_functions() const { return special_functions_; }

 private:
  template <class... Parts>
  void line(const Parts&... parts) {
    text_ += cat(std::string(2 * depth_, ' '), parts..., "\n");
  }

  /// Values that `body` computes go out of scope after it.
  void nested(const std::function<void()>& body) {
    const auto outer = values_;
    ++depth_;
    body();
    --depth_;
    values_ = outer;
  }

  /// Names from a model never reach the code.
  std::string fresh(const char* prefix) { return cat(prefix, count_++); }
  const std::string& declare(const Expr& name) {
    return names_[name] = fresh(name.kind() == Kind::Buffer ? "m" : "n");
  }
  void define(const Expr& name, const std::string& value) {
    line("const ", register_type(name), " ", declare(name), " = ", value, ";");
  }

  void print_head(const Kernel& kernel) {
    const auto pointer = [](const Expr& memory) {
      return cat("GLOBAL ", memory_type(memory.type()), "*");
    };
    std::vector<std::string> params = mapped(kernel.buffers, [&](const Expr& memory) {
      return cat(pointer(memory), " __restrict__ ", declare(memory));
    });
    for (const Expr& scalar : kernel.scalars) {
      params.push_back(cat(memory_type(scalar.type()), " ", declare(scalar)));
    }
    text_ = cat("KERNEL(", kernel.threads(), ") void ", kernel.name, "(",
                join(joined(params, {"GLOBAL char* scratch", "long first_task"})), ") {\n");
    for (const auto& [memory, count] : kernel.shared) {
      line("SHARED ", memory_type(memory.type()), " ", declare(memory), "[", count, "];");
    }
    define(kernel.task, "first_task + BLOCK");
    define(kernel.thread, "THREAD");
    const Exprs offsets = scratch_offsets(kernel);
    for (size_t i = 0; i < kernel.scratch.size(); ++i) {
      const Expr& memory = kernel.scratch[i].memory;
      const std::string size = value(offsets.back()), offset = value(offsets[i]);
      line(pointer(memory), " ", declare(memory), " = (", pointer(memory),
           ")(scratch + (long)BLOCK * ", size, " + ", offset, ");");
    }
  }

  void print(const Block& block) {
    for (const Stmt& stmt : block) {
      std::visit([&](const auto& node) { print(node); }, stmt.node);
      std::erase_if(values_, [](const auto& known) { return known.second.reads_memory; });
    }
  }

  // A vector loop is printed as a plain loop over its lanes.
  void print(const For& loop) {
    const std::string extent = value(loop.counter.extent()), i = declare(loop.counter);
    const size_t start = text_.size() + 2 * depth_;
    line("for (", register_type(loop.counter), " ", i, " = 0; ", i, " < ", extent, "; ++", i,
         ") {");
    print_inner(loop.body);
    line("}");
    const auto count = loop.counter.extent().as_int();
    if (count && *count <= kLongestUnrolledLoop && contains(register_indices_, loop.counter)) {
      text_.insert(start, "UNROLLED ");
    }
  }

  void print(const If& branch) {
    line("if (", value(branch.condition), ") {");
    print_inner(branch.then);
    if (!branch.otherwise.empty()) {
      line("} else {");
      print_inner(branch.otherwise);
    }
    line("}");
  }

  void print_inner(const Block& block) {
    nested([&] {
      std::erase_if(values_, [](const auto& known) { return known.second.reads_memory; });
      print(block);
    });
  }

  void print(const Let& let) { define(let.name, value(let.value)); }
  void print(const Allocate& allocation) {
    const auto& [memory, count] = allocation;
    line(memory_type(memory.type()), " ", declare(memory), "[", count, "];");
    registers_.push_back(memory);
  }
  void print(const Store& store) {
    const std::string stored = value(store.value);
    line(element(store.element), " = ", stored, ";");
  }
  void print(const Prefetch& /*prefetch*/) {}
  static void print(const Amx& /*amx*/) { throw Error("only a CPU has AMX"); }
  void print(const Barrier& /*barrier*/) { line(has_scratch_ ? "GLOBAL_BARRIER;" : "BARRIER;"); }

  void print(const Shuffle& shuffle) {
    require(target_.has_warps(), target_.name, " has no shuffles");
    define(shuffle.name,
           cat("__shfl_xor_sync(0xFFFFFFFF, ", value(shuffle.value), ", ", shuffle.mask, ")"));
  }

  void print(const Mma& mma) {
    const DotInstruction* instruction = target_.find_dot({mma.factors, mma.factors, DotForm::Tile});
    require(instruction != nullptr, target_.name, " has no tensor cores for ", mma.factors);
    const std::string words = join(joined(mma.left, mma.right), ", ", [&](const Expr& word) {
      return cat("\"r\"(", value(word), ")");
    });
    const std::string sums =
        join(mma.sums, ", ", [&](const Expr& sum) { return cat("\"+f\"(", element(sum), ")"); });
    line("asm volatile(\"", instruction->intrinsic,
         " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};\" : ", sums, " : ",
         words, ");");
  }

  void print(const WideCopy& copy) {
    require(target_.vector_bytes != 0, target_.name, " has no wide copies");
    const std::string to = element(copy.to), from = element(copy.from);
    line(contains(registers_, copy.to.arg(0)) ? "load" : "store", "_wide<uint",
         copy.count * size_of(copy.to.type()) / 4, ">(&", to, ", &", from, ");");
  }

  std::string element(const Expr& read) {
    if (contains(registers_, read.arg(0))) {
      register_indices_ = joined(std::move(register_indices_), free_variables(read.arg(1)));
    }
    return cat(names_.at(read.arg(0)), "[", value(read.arg(1)), "]");
  }

  std::string value(const Expr& e) {
    if (e.kind() == Kind::Var) return names_.at(e);
    const bool is_soft = soft_float_ && e.type() == DType::F64;
    if (e.kind() == Kind::Const) {
      return is_soft ? cat(static_cast<uint64_t>(e->value), "UL") : c_constant(e);
    }
    if (const auto known = values_.find(e); known != values_.end()) return known->second.name;
    if (e.kind() == Kind::Dot || e.kind() == Kind::MulHigh || e.kind() == Kind::Lookup) {
      return value(imitate(e));
    }
    require(e.kind() != Kind::Word, "a GPU cannot read a word of elements");
    // Prefers an inline formula where drivers lack the function, since the special functions work
    // in float64, and where float64 is emulated.
    if (e.kind() == Kind::Call && (!is_built_in(e->name) || is_soft)) {
      const std::optional<InlineCall> formula = inline_call(e);
      if (formula && proved(formula->holds)) return value(formula->value);
      if (formula && is_soft) {
        const Exprs singles = mapped(e.args(), [](const Expr& a) { return cast(DType::F32, a); });
        return value(
            guard(formula->holds, formula->value, cast(DType::F64, call(e->name, singles))));
      }
    }
    const std::string name = fresh("v");
    if (e.kind() == Kind::Guard) {
      print_guard(e, name);
    } else {
      const std::string computed = e.kind() == Kind::Load ? element(e) : operation(e);
      line("const ", register_type(e), " ", name, " = ", computed, ";");
    }
    const bool reads =
        e.kind() == Kind::Load || e.kind() == Kind::Guard ||
        std::ranges::any_of(e.args(), [&](const Expr& a) { return reads_memory(a); });
    values_[e] = {name, reads};
    return name;
  }

  std::string operation(const Expr& e) {
    if (e.kind() == Kind::Call && !is_built_in(e->name)) special_functions_.insert(e->name);
    const std::vector<std::string> args = mapped(e.args(), [&](const Expr& a) { return value(a); });
    const std::optional<std::string> soft = soft_float_ ? soft_operation(e, args) : std::nullopt;
    return soft ? *soft : c_operation(e, args);
  }

  bool reads_memory(const Expr& printed) const {
    if (printed.kind() == Kind::Var || printed.kind() == Kind::Const) return false;
    const auto known = values_.find(printed);
    return known == values_.end() || known->second.reads_memory;
  }

  void print_guard(const Expr& e, const std::string& name) {
    const auto take = [&](const Expr& side) {
      nested([&] { line(name, " = ", value(side), ";"); });
    };
    const std::string condition = value(e.arg(0));
    line(register_type(e), " ", name, ";");
    line("if (", condition, ") {");
    take(e.arg(1));
    line("} else {");
    take(e.arg(2));
    line("}");
  }

  struct Known {
    std::string name;
    bool reads_memory;  ///< If so, the name is reused only within one statement.
  };

  const Target& target_;
  bool soft_float_, has_scratch_;
  std::string text_;
  std::set<std::string> special_functions_;
  size_t depth_ = 1;
  int64_t count_ = 0;
  std::unordered_map<Expr, std::string> names_;
  std::unordered_map<Expr, Known> values_;
  /// A thread's own arrays stay in registers only if the loops that index them are unrolled.
  Exprs registers_, register_indices_;
};

}  // namespace

GpuSource gpu_source(std::span<const Kernel> kernels, const Target& target, bool soft_float) {
  std::set<std::string> called;
  const std::string text = join(kernels, "\n", [&](const Kernel& kernel) {
    const SourcePrinter printer(kernel, target, soft_float);
    called.insert(printer.special_functions().begin(), printer.special_functions().end());
    return printer.text();
  });
  // The incomplete gamma functions would lose their digits in float32.
  return {.text = cat(prelude(target.backend, !called.empty(), soft_float), "\n", text),
          .needs_true_float64 = called.contains("igamma") || called.contains("igammac")};
}

}  // namespace flambeau
