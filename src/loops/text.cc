// The text form of loop IR.
#include "base/containers.h"
#include "base/error.h"
#include "expr/parse.h"
#include "expr/print.h"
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
    for (const Exprs* list : {&mma.sums, &mma.left, &mma.right}) {
      out_ << " [" << join(*list, ", ", [&](const Expr& e) { return exprs_.print(e); }) << "]";
    }
  }
  void print(const WideCopy& copy) {
    out_ << "copy " << copy.count << " of ";
    print(Store{copy.to, copy.from});
  }

  ExprPrinter exprs_;
  std::ostringstream out_;
  std::string indent_;
};

class KernelParser {
 public:
  explicit KernelParser(std::string_view text) : lexer_(text) {}

  Kernel parse() {
    Kernel kernel;
    lexer_.expect("kernel");
    kernel.name = lexer_.name();
    lexer_.expect("(");
    for (const Expr& e : lexer_.list(")", [&] { return exprs_.declaration(); })) {
      (e.kind() == Kind::Buffer ? kernel.buffers : kernel.scalars).push_back(e);
    }
    while (lexer_.accept("scratch")) {
      const Expr memory = exprs_.declaration();
      lexer_.expect("of");
      kernel.scratch.push_back({memory, exprs_.expr()});
    }
    while (lexer_.accept("shared")) kernel.shared.push_back(allocation());
    if (lexer_.accept("work")) kernel.work = exprs_.expr();
    lexer_.expect("parallel");
    kernel.task = exprs_.counter_declaration();
    if (lexer_.accept("threads")) kernel.thread = exprs_.counter_declaration();
    kernel.body = block();
    lexer_.expect_end();
    return kernel;
  }

 private:
  Block block() {
    const Lexer::Nesting nesting(lexer_);
    Block body;
    lexer_.expect("{");
    while (!lexer_.accept("}")) body.push_back(statement());
    return body;
  }

  Allocate allocation() {
    const Expr memory = exprs_.declaration();
    lexer_.expect("of");
    return {memory, lexer_.integer()};
  }

  // Braced initialisers run from left to right, in the order of the text.
  Stmt statement() {
    if (lexer_.accept("for")) {
      return {For{exprs_.counter_declaration(), lexer_.accept("lanes") ? lexer_.integer() : 0,
                  block()}};
    }
    if (lexer_.accept("if")) {
      return {If{exprs_.expr(), block(), lexer_.accept("else") ? block() : Block()}};
    }
    if (lexer_.accept("prefetch")) return {Prefetch{exprs_.expr()}};
    if (lexer_.accept("barrier")) return {Barrier()};
    if (lexer_.accept("allocate")) return {allocation()};
    if (lexer_.accept("let")) return {Let{exprs_.declaration(), after("=")}};
    if (lexer_.accept("shuffle")) {
      const Expr name = exprs_.declaration(), value = after("=");
      lexer_.expect("by");
      return {Shuffle{name, value, lexer_.integer()}};
    }
    if (lexer_.accept("mma")) return {Mma{exprs_.dtype(), list(), list(), list()}};
    if (lexer_.accept("copy")) {
      const int64_t count = lexer_.integer();
      return {WideCopy{after("of"), after("="), count}};
    }
    return {Store{exprs_.expr(), after("=")}};
  }

  Expr after(std::string_view token) {
    lexer_.expect(token);
    return exprs_.expr();
  }

  Exprs list() {
    lexer_.expect("[");
    return lexer_.list("]", [&] { return exprs_.expr(); });
  }

  Lexer lexer_;
  ExprParser exprs_{lexer_};
};

}  // namespace

std::string print(const Kernel& kernel) { return KernelPrinter().print(kernel); }

Kernel parse_kernel(std::string_view text) {
  Kernel kernel = KernelParser(text).parse();
  verify(kernel);
  return kernel;
}

}  // namespace flambeau
