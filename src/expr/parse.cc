#include "expr/parse.h"

#include <cmath>

#include "base/containers.h"
#include "base/error.h"
#include "expr/dot.h"
#include "expr/syntax.h"

namespace flambeau {
namespace {

const Syntax* find_syntax(std::string_view text) {
  const auto* found = std::ranges::find(kSyntax, text, &Syntax::spelling);
  return found == kSyntax.end() ? nullptr : found;
}

}  // namespace

Exprs ExprParser::list() {
  lexer_.expect("[");
  return lexer_.list("]", [&] { return expr(); });
}

DType ExprParser::dtype() {
  const std::optional<DType> type = parse_dtype(lexer_.peek());
  if (!type) lexer_.fail_expecting("a type such as f32");
  lexer_.name();
  return *type;
}

Combiner ExprParser::combiner() {
  if (!contains(kCombiners, lexer_.peek())) lexer_.fail_expecting(join(kCombiners, " or "));
  return static_cast<Combiner>(position_of(kCombiners, lexer_.name()));
}

Expr ExprParser::declaration() {
  const std::string name = lexer_.name();
  lexer_.expect(":");
  const DType type = dtype();
  if (lexer_.accept("[")) {
    lexer_.expect("]");
    return bind(buffer(name, type));
  }
  if (type != DType::Index || !lexer_.accept("in")) return bind(variable(name, type));
  const int64_t lo = lexer_.integer();
  lexer_.expect("..");
  const int64_t hi = lexer_.accept("inf") ? Interval::kMax : lexer_.integer();
  if (hi < lo) lexer_.fail(cat("the range of ", name, " is empty"));
  if (!lexer_.accept("hint")) return bind(symbol(name, {lo, hi}));
  return bind(symbol(name, {lo, hi}, lexer_.integer()));
}

Expr ExprParser::counter_declaration() {
  const std::string name = lexer_.name();
  lexer_.expect("<");
  return bind(counter(name, expr()));
}

Expr ExprParser::bind(const Expr& named) { return scope_[named->name] = named; }

Expr ExprParser::binary(int precedence) {
  const Lexer::Nesting nesting(lexer_);
  Expr left = primary();
  while (true) {
    const Syntax* syntax = find_syntax(lexer_.peek());
    if (syntax == nullptr || syntax->precedence < precedence) return left;
    lexer_.expect(syntax->spelling);
    left = make(syntax->kind, {left, binary(syntax->precedence + 1)});
  }
}

Expr ExprParser::primary() {
  if (lexer_.peek() == "-") {
    Lexer ahead = lexer_;
    ahead.expect("-");
    if (ahead.token() == Lexer::Token::Integer) return lexer_.integer();
    const Lexer::Nesting nesting(lexer_);
    lexer_.expect("-");
    return -primary();
  }
  if (lexer_.token() == Lexer::Token::Integer) return lexer_.integer();
  if (lexer_.token() == Lexer::Token::Real) return lexer_.real();
  if (lexer_.accept("$")) return shared();
  if (lexer_.accept("(")) {
    Expr inner = expr();
    lexer_.expect(")");
    return inner;
  }
  if (lexer_.token() != Lexer::Token::Name) lexer_.fail_expecting("an expression");
  const std::string name = lexer_.name();
  if (lexer_.accept("(")) return application(name);
  const Expr found = named(name);
  return found.kind() == Kind::Buffer ? load(found, list()) : found;
}

Expr ExprParser::shared() {
  const std::string name = cat("$", lexer_.integer());
  if (!lexer_.accept("=")) return named(name);
  const Expr value = expr();
  return scope_[name] = value;
}

Expr ExprParser::named(const std::string& name) {
  if (name == "true" || name == "false") return name == "true";
  if (name == "inf") return INFINITY;
  if (name == "nan") return NAN;
  const auto found = scope_.find(name);
  if (found == scope_.end()) lexer_.fail(cat(name, " is not declared"));
  return found->second;
}

Expr ExprParser::application(const std::string& function) {
  if (contains(kCombiners, function)) {
    const Exprs counters = lexer_.list(":", [&] { return counter_declaration(); });
    const Expr body = expr();
    lexer_.expect(")");
    return reduce(static_cast<Combiner>(position_of(kCombiners, function)), counters, body);
  }
  const auto leading_type = [&] {
    const DType type = dtype();
    lexer_.expect(",");
    return type;
  };
  const auto operands = [&](int64_t count) {
    Exprs args = lexer_.list(")", [&] { return expr(); });
    if (std::ssize(args) != count) lexer_.fail(cat(function, " takes ", count, " operands"));
    return args;
  };
  if (function == "bitcast" || function == "word") {
    const DType type = leading_type();
    return (function == "word" ? word_at : bitcast)(type, operands(1)[0]);
  }
  if (contains(kDotNames, function)) {
    const DotTypes types{leading_type(), leading_type(),
                         static_cast<DotForm>(position_of(kDotNames, function))};
    const Exprs args = operands(types.rows() + 2);
    return dot(types, part(args, 0, types.rows()), args[types.rows()], args.back());
  }
  if (const std::optional<DType> type = parse_dtype(function)) return cast(*type, operands(1)[0]);
  if (const Syntax* syntax = find_syntax(function)) {
    return make(syntax->kind, operands(syntax->arity));
  }
  return call(function, lexer_.list(")", [&] { return expr(); }));
}

}  // namespace flambeau
