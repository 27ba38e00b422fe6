#include "parse_kernel.h"

#include "base/containers.h"
#include "base/error.h"
#include "expr/parse.h"

namespace flambeau {
namespace {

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
    if (lexer_.accept("mma")) {
      return {Mma{exprs_.dtype(), exprs_.list(), exprs_.list(), exprs_.list()}};
    }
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

  Lexer lexer_;
  ExprParser exprs_{lexer_};
};

}  // namespace

Kernel parse_kernel(std::string_view text) {
  Kernel kernel = KernelParser(text).parse();
  for (const Expr& name : verify(kernel)) {
    require(contains(kernel.scalars, name), name, " is used outside its scope");
  }
  return kernel;
}

}  // namespace flambeau
