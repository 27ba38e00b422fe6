#include "frontend/pt2/python.h"

#include <cmath>
#include <map>

#include "abi/math_library.h"
#include "base/containers.h"
#include "base/error.h"

namespace flambeau::pt2 {
namespace {

Expr as_double(const Expr& x) { return cast(DType::F64, x); }
Expr number(const Expr& x) { return x.type() == DType::Bool ? cast(DType::Index, x) : x; }
Expr truth(const Expr& x) { return x.type() == DType::Bool ? x : ne(x, 0); }
Expr whole(Kind rounding, const Expr& x) {
  return cast(DType::Index, is_float(x.type()) ? make(rounding, {x}) : x);
}

Expr power(const Expr& base, const Expr& exponent) {
  if (is_float(base.type())) return call("pow", {base, exponent});
  const std::optional<int64_t> n = exponent.as_int();
  if (n && *n >= 0 && *n <= 16) return *n == 0 ? Expr(1) : base * power(base, *n - 1);
  const Expr result = call("pow", {as_double(base), as_double(exponent)});
  return n && *n < 0 ? result : whole(Kind::Round, result);
}

Expr floor_divide(const Expr& a, const Expr& b) {
  return is_float(a.type()) ? floor(a / b) : a / b;
}

struct Operator {
  int arity;  ///< Zero for any number, folded from the left.
  std::function<Expr(const Exprs&)> apply;
};

Operator unary(Expr (*f)(const Expr&)) {
  return {1, [f](const Exprs& x) { return f(x[0]); }};
}

/// Brings two operands to one type first. Bools stay bools only if `logical`.
Operator binary(Expr (*f)(const Expr&, const Expr&), bool logical = false) {
  return {0, [=](const Exprs& x) {
            return std::accumulate(x.begin() + 1, x.end(), x[0], [=](const Expr& a, const Expr& b) {
              if (is_float(a.type()) || is_float(b.type())) return f(as_double(a), as_double(b));
              return logical && a.type() == b.type() ? f(a, b) : f(number(a), number(b));
            });
          }};
}

const Operator* find_operator(std::string_view function) {
  using E = const Expr&;
  static const auto table = [] {
    const std::vector<std::pair<std::string, Operator>> rows{
        {"add + Add sym_sum", binary([](E a, E b) { return a + b; })},
        {"sub -", binary([](E a, E b) { return a - b; })},
        {"mul * Mul", binary([](E a, E b) { return a * b; })},
        {"truediv / IntTrueDiv FloatTrueDiv Rational",
         binary([](E a, E b) { return as_double(a) / as_double(b); })},
        {"floordiv // FloorDiv CleanDiv", binary(floor_divide)},
        {"CeilDiv", binary([](E a, E b) { return -floor_divide(-a, b); })},
        {"mod % Mod PythonMod",
         binary([](E a, E b) { return is_float(a.type()) ? a - floor(a / b) * b : a % b; })},
        {"pow ** Pow PowByNatural FloatPow", binary(power)},
        {"max sym_max Max", binary(max)},
        {"min sym_min Min", binary(min)},
        {"lshift << LShift", binary([](E a, E b) { return a * power(2, b); })},
        {"rshift >> RShift", binary([](E a, E b) { return a / power(2, b); })},
        {"and_ & And BitwiseFn_bitwise_and", binary([](E a, E b) { return a & b; }, true)},
        {"or_ | Or BitwiseFn_bitwise_or", binary([](E a, E b) { return a | b; }, true)},
        {"xor ^ BitwiseFn_bitwise_xor", binary([](E a, E b) { return a ^ b; }, true)},
        {"and", binary([](E a, E b) { return select(truth(a), b, a); }, true)},
        {"or", binary([](E a, E b) { return select(truth(a), a, b); }, true)},
        {"eq == Equality", binary(eq)},
        {"ne != Unequality", binary(ne)},
        {"lt < StrictLessThan", binary([](E a, E b) { return a < b; })},
        {"le <= LessThan", binary([](E a, E b) { return a <= b; })},
        {"gt > StrictGreaterThan", binary([](E a, E b) { return a > b; })},
        {"ge >= GreaterThan", binary([](E a, E b) { return a >= b; })},
        {"not not_ sym_not Not", unary([](E a) { return !truth(a); })},
        {"neg", unary([](E a) { return -number(a); })},
        {"pos Identity Integer", unary(number)},
        {"abs Abs", unary([](E a) { return abs(number(a)); })},
        {"float sym_float ToFloat Float", unary(as_double)},
        {"int sym_int trunc TruncToInt", unary([](E a) { return whole(Kind::Trunc, a); })},
        {"floor FloorToInt", unary([](E a) { return whole(Kind::Floor, a); })},
        {"ceil ceiling CeilToInt", unary([](E a) { return whole(Kind::Ceil, a); })},
        {"round RoundToInt", unary([](E a) { return whole(Kind::Round, a); })},
        {"TruncToFloat", unary([](E a) { return trunc(as_double(a)); })},
        {"sqrt", unary([](E a) { return sqrt(as_double(a)); })},
        {"RoundDecimal", binary([](E a, E b) {
           return round(as_double(a) * power(10.0, as_double(b))) / power(10.0, as_double(b));
         })},
        {"ModularIndexing", {3, [](const Exprs& x) { return x[0] / x[1] % x[2]; }}},
        {"sym_ite Where",
         {3,
          [](const Exprs& x) {
            const DType type = x[1].type() == x[2].type() ? x[1].type() : DType::F64;
            return select(truth(x[0]), cast(type, x[1]), cast(type, x[2]));
          }}},
    };
    std::map<std::string, Operator, std::less<>> by_name;
    for (const auto& [names, op] : rows) {
      std::istringstream words(names);
      for (std::string name; words >> name;) by_name.emplace(name, op);
    }
    for (const MathFunction& f : math_library()) {
      by_name.emplace(f.name, Operator{f.arity, [&f](const Exprs& x) {
                                         return call(f.name, mapped(x, as_double));
                                       }});
    }
    return by_name;
  }();
  for (const std::string_view prefix :
       {"_operator.", "torch._sym_", "torch.", "math.", "builtins.", "OpaqueUnaryFn_"}) {
    if (function.starts_with(prefix)) function.remove_prefix(prefix.size());
  }
  const auto found = table.find(function);
  return found == table.end() ? nullptr : &found->second;
}

class PythonParser {
 public:
  PythonParser(Lexer& lexer, const NameReader& read_name) : lexer_(lexer), read_name_(read_name) {}

  Expr expression() {
    Expr value = binary(1);
    if (!lexer_.accept("if")) return value;
    const Expr condition = binary(1);
    lexer_.expect("else");
    const Lexer::Nesting nesting(lexer_);
    return apply_python("sym_ite", {condition, value, expression()});
  }

 private:
  static constexpr int kNot = 3, kComparison = 4, kSign = 11, kPower = 12;

  int next_precedence() const {
    static const std::map<std::string_view, int> table{
        {"or", 1}, {"and", 2}, {"==", 4}, {"!=", 4},  {"<", 4},  {"<=", 4},     {">", 4},
        {">=", 4}, {"|", 5},   {"^", 6},  {"&", 7},   {"<<", 8}, {">>", 8},     {"+", 9},
        {"-", 9},  {"*", 10},  {"/", 10}, {"//", 10}, {"%", 10}, {"**", kPower}};
    const auto found = table.find(lexer_.peek());
    return found == table.end() ? 0 : found->second;
  }

  Expr binary(int least) {
    const Lexer::Nesting nesting(lexer_);
    Expr left = prefixed();
    std::optional<Expr> compared;  // The b of "a < b", in case "< c" follows.
    for (int precedence = 0; (precedence = next_precedence()) >= least;) {
      const std::string op(lexer_.peek());
      lexer_.expect(op);
      const Expr right = binary(precedence == kPower ? kSign : precedence + 1);
      const bool chained = compared && precedence == kComparison;
      left =
          chained ? left && apply_python(op, {*compared, right}) : apply_python(op, {left, right});
      compared = precedence == kComparison ? std::optional(right) : std::nullopt;
    }
    return left;
  }

  Expr prefixed() {
    if (lexer_.accept("not")) return apply_python("not", {binary(kNot)});
    if (lexer_.accept("-")) return apply_python("neg", {binary(kSign)});
    if (lexer_.token() == Lexer::Token::Integer) {
      // Python's integers have no limit, and guards compare sizes with numbers near 2^63.
      const std::string_view digits = lexer_.peek(), most = "9223372036854775807";
      const bool fits = std::pair(digits.size(), digits) <= std::pair(most.size(), most);
      return fits ? Expr(lexer_.integer()) : Expr(lexer_.real());
    }
    if (lexer_.token() == Lexer::Token::Real) return lexer_.real();
    if (lexer_.token() == Lexer::Token::String) return Lexer(lexer_.string()).real();
    if (lexer_.accept("(")) {
      Expr inner = expression();
      lexer_.expect(")");
      return inner;
    }
    std::string name = lexer_.name();
    while (lexer_.accept(".")) name += "." + lexer_.name();
    if (name == "True" || name == "true" || name == "False" || name == "false") {
      return name.size() == 4;
    }
    if (name == "inf" || name == "math.inf" || name == "oo") return INFINITY;
    if (!is_python_function(name) || !lexer_.accept("(")) return read_name_(name, lexer_);
    Exprs args;
    lexer_.list(")", [&] {
      if (!lexer_.accept("precision")) return args.emplace_back(expression());
      lexer_.expect("=");
      return expression();
    });
    return apply_python(name, args);
  }

  Lexer& lexer_;
  const NameReader& read_name_;
};

/// The rest of `Piecewise(ExprCondPair(value, condition), ...)`.
Expr read_pieces(Lexer& lexer, PythonParser& parser) {
  const Lexer::Nesting nesting(lexer);
  lexer.expect("ExprCondPair");
  lexer.expect("(");
  const Exprs piece = lexer.list(")", [&] { return parser.expression(); });
  if (piece.size() != 2) lexer.fail("expected a value and a condition");
  if (lexer.accept(")")) return piece[0];
  lexer.expect(",");
  return apply_python("sym_ite", {piece[1], piece[0], read_pieces(lexer, parser)});
}

}  // namespace

bool is_python_function(std::string_view function) { return find_operator(function) != nullptr; }

Expr apply_python(std::string_view function, const Exprs& args) {
  const Operator* op = find_operator(function);
  if (op == nullptr || args.empty() || (op->arity != 0 && op->arity != std::ssize(args))) {
    throw UnsupportedError(cat("cannot compute ", function, " of ", args.size(), " sizes"));
  }
  return op->apply(args);
}

Expr parse_python(std::string_view text, const NameReader& read_name) {
  kSizeTextBytes.check(text.size());
  Lexer lexer(text);
  Expr result = PythonParser(lexer, read_name).expression();
  lexer.expect_end();
  return result;
}

// srepr is Python too: calls of sympy's classes.
Expr parse_sympy(std::string_view text,
                 const std::function<Expr(const std::string&)>& symbol_named) {
  const NameReader read_name = [&](const std::string& name, Lexer& lexer) {
    lexer.expect("(");
    PythonParser parser(lexer, read_name);
    if (name == "Piecewise") return read_pieces(lexer, parser);
    if (name != "Symbol") throw UnsupportedError(cat("cannot compute a size with sympy's ", name));
    Expr named = symbol_named(lexer.string());
    while (lexer.accept(",")) {
      lexer.name();
      lexer.expect("=");
      lexer.name();
    }
    lexer.expect(")");
    return named;
  };
  return parse_python(text, read_name);
}

}  // namespace flambeau::pt2
