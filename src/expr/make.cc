// The type rules of expressions, and the identities that hold for data of any value.
#include <cmath>

#include "abi/math_library.h"
#include "base/containers.h"
#include "base/error.h"
#include "expr/complex.h"
#include "expr/dot.h"
#include "expr/float8.h"
#include "expr/simplify.h"
#include "expr/syntax.h"

namespace flambeau {
namespace {

bool is_literal(const Expr& e) {
  return e.kind() == Kind::Const && (e.type() == DType::Index || e.type() == DType::F64);
}

/// Gives literals the type of the other operands, and returns the one type that all must share.
DType unify(Exprs::iterator begin, Exprs::iterator end, std::string_view operation) {
  auto leader = std::find_if_not(begin, end, is_literal);
  if (leader == end) {
    leader = std::find_if(begin, end, [](const Expr& e) { return is_float(e.type()); });
  }
  const DType type = leader == end ? DType::Index : leader->type();
  for (auto arg = begin; arg != end; ++arg) {
    if (arg->type() == type) continue;
    require(is_literal(*arg) && (is_float(type) || !is_float(arg->type())), "the operands of ",
            operation, " must have one type, not ", type, " and ", arg->type());
    *arg = cast(type, *arg);
  }
  return type;
}

bool accepts(Kind kind, DType type) {
  if (widened(type) != type) return false;
  switch (kind) {
    case Kind::Min:
    case Kind::Max:
    case Kind::Eq:
    case Kind::Lt:
    case Kind::Le: return true;
    case Kind::And:
    case Kind::Or:
    case Kind::Xor:
    case Kind::Not: return !is_float(type);
    case Kind::Mod:
    case Kind::Shl:
    case Kind::Shr: return is_integer(type);
    case Kind::MulHigh: return type == DType::I32;
    case Kind::Lookup: return type == DType::I32 || type == DType::I64;
    case Kind::Floor:
    case Kind::Ceil:
    case Kind::Trunc:
    case Kind::Round:
    case Kind::Sqrt:
    case Kind::Complex:
    case Kind::Fma: return is_float(type);
    case Kind::Real:
    case Kind::Imag: return false;
    default: return type != DType::Bool;
  }
}

std::optional<Expr> simplify_data(Kind kind, const Exprs& args) {
  const Expr &a = args.front(), &b = args.back();
  const bool logical = a.type() == DType::Bool;
  switch (kind) {
    case Kind::Mul:
      if (a.as_real() == 1.0) return b;
      [[fallthrough]];
    case Kind::Div: return b.as_real() == 1.0 ? std::optional(a) : std::nullopt;
    case Kind::Add:
    case Kind::Sub:
      return b.is(0) ? std::optional(a) : std::nullopt;  // Integers only: -0 + 0 is 0.
    case Kind::Not: return a.kind() == Kind::Not ? std::optional(a.arg(0)) : std::nullopt;
    case Kind::And:
    case Kind::Or: {
      const int neutral = kind == Kind::And ? 1 : 0;
      if (a == b || (logical && (b.is(neutral) || a.is(1 - neutral)))) return a;
      if (logical && (a.is(neutral) || b.is(1 - neutral))) return b;
      return std::nullopt;
    }
    default: return std::nullopt;
  }
}

Expr make_choice(Kind kind, Exprs args) {
  require(args[0].type() == DType::Bool, "a condition must be a bool, not ", args[0].type());
  const DType type = unify(args.begin() + 1, args.end(), spelling(kind));
  if (args[0].is(1) || args[1] == args[2]) return args[1];
  if (args[0].is(0)) return args[2];
  return Expr(ExprNode{.kind = kind, .type = type, .args = std::move(args)});
}

Expr folded(ExprNode node) {
  const std::optional<Expr> constant = evaluate_constant(node);
  return constant ? *constant : Expr(std::move(node));
}

bool any_complex(const Exprs& args) { return std::ranges::any_of(args, is_complex, &Expr::type); }

Expr from_parts(DType part, Exprs args) {
  const bool is_whole = args[0].kind() == Kind::Real && args[1].kind() == Kind::Imag &&
                        args[0].arg(0) == args[1].arg(0);
  if (is_whole) return args[0].arg(0);
  return Expr(ExprNode{.kind = Kind::Complex, .type = complex_type(part), .args = std::move(args)});
}

/// Expands a cast that back ends lack into a formula over the casts that they have.
std::optional<Expr> spelled_out_cast(DType type, const Expr& e) {
  const DType from = e.type();
  if (is_complex(type)) {
    return complex(cast(real_type(type), real(e)), cast(real_type(type), imag(e)));
  }
  if (is_complex(from)) {
    require(type == DType::Bool, "expected real numbers, got ", long_name(from));
    return ne(e, 0);
  }
  if (is_float8(from)) return cast(type, decode_float8(e));
  if (is_float8(type)) return encode_float8(type, cast(DType::F32, e));
  if (!is_float(from) || (type != DType::U32 && type != DType::U64)) return std::nullopt;
  const Expr x = widen(e), low = cast(DType::I64, x);
  return cast(type, type == DType::U32
                        ? low
                        : select(x < 0x1p63, low, cast(DType::I64, x - 0x1p63) ^ INT64_MIN));
}

}  // namespace

Expr make(Kind kind, Exprs args) {
  if (any_complex(args)) return complex_operation(kind, args);
  if (kind == Kind::Select || kind == Kind::Guard) return make_choice(kind, std::move(args));
  const DType type = unify(args.begin(), args.end(), spelling(kind));
  require(accepts(kind, type), spelling(kind), " does not take ", type);
  if (kind == Kind::Complex) return from_parts(type, std::move(args));
  const bool compares = kind == Kind::Eq || kind == Kind::Lt || kind == Kind::Le;
  ExprNode node{.kind = kind, .type = compares ? DType::Bool : type, .args = std::move(args)};
  std::optional<Expr> simpler;
  if (kind != Kind::Fma) simpler = evaluate_constant(node);
  if (!simpler) simpler = (type == DType::Index ? simplify_index : simplify_data)(kind, node.args);
  return simpler ? *simpler : Expr(std::move(node));
}

Expr rebuild(const Expr& e, Exprs args) {
  if (args == e.args()) return e;
  switch (e.kind()) {
    case Kind::Var:
    case Kind::Buffer: {
      ExprNode node = *e;
      node.args = std::move(args);
      return Expr(std::move(node));
    }
    case Kind::Load: return load(args[0], part(args, 1));
    case Kind::Reduce: return reduce(combiner_of(e), part(args, 1), args[0]);
    case Kind::Call: return call(e->name, std::move(args));
    case Kind::Cast: return cast(e.type(), args[0]);
    case Kind::Bitcast: return bitcast(e.type(), args[0]);
    case Kind::Dot:
      return dot(types_of_dot(e), {args.begin(), args.end() - 2}, args.end()[-2], args.back());
    case Kind::Word: return word_at(e.type(), args[0]);
    case Kind::Add:
    case Kind::Mul:
      return std::accumulate(args.begin() + 1, args.end(), args[0],
                             [&](const Expr& a, const Expr& b) { return make(e.kind(), {a, b}); });
    default: return make(e.kind(), std::move(args));
  }
}

Expr cast(DType type, const Expr& e) {
  if (e.type() == type) return e;
  if (const std::optional<Expr> formula = spelled_out_cast(type, e)) return *formula;
  if (e.kind() == Kind::Cast) {
    const DType first = e.arg(0).type();
    const bool both_long = !is_float(first) && first != DType::U64 &&
                           (e.type() == DType::I64 || e.type() == DType::Index);
    const bool exact =
        both_long || (is_float(first) && is_float(e.type()) && size_of(first) < size_of(e.type()));
    if (exact) return cast(type, e.arg(0));
  }
  // Half types only convert to and from float32.
  if ((is_half(type) || is_half(e.type())) && type != DType::F32 && e.type() != DType::F32) {
    return folded({.kind = Kind::Cast, .type = type, .args = {cast(DType::F32, e)}});
  }
  return folded({.kind = Kind::Cast, .type = type, .args = {e}});
}

Expr bitcast(DType type, const Expr& e) {
  if (e.type() == type) return e;
  const auto has_bits = [](DType t) { return t != DType::Bool && !is_complex(t); };
  require(size_of(type) == size_of(e.type()) && has_bits(type) && has_bits(e.type()),
          "cannot read the bits of ", e.type(), " as ", type);
  return Expr(ExprNode{.kind = Kind::Bitcast, .type = type, .args = {e}});
}

Expr load(const Expr& memory, const Exprs& index) {
  require(memory.kind() == Kind::Buffer, "only a buffer can be indexed");
  for (const Expr& i : index) {
    require(i.type() == DType::Index, "a position must be an index, not ", i.type());
  }
  return Expr(ExprNode{.kind = Kind::Load, .type = memory.type(), .args = joined({memory}, index)});
}

Expr call(std::string_view function, Exprs args) {
  const MathFunction* known = find_math_function(function);
  require(known != nullptr, "there is no function ", function);
  require(known->arity == std::ssize(args), function, " takes ", known->arity, " operands");
  if (any_complex(args)) return complex_call(function, args);
  const DType type = unify(args.begin(), args.end(), function);
  require(is_float(type) && widened(type) == type, function, " does not take ", type);
  return folded(
      {.kind = Kind::Call, .type = type, .args = std::move(args), .name = std::string(function)});
}

Expr reduce(Combiner combiner, const Exprs& counters, const Expr& body) {
  if (counters.empty()) return body;
  require(std::ranges::all_of(counters, &Expr::is_counter), "a reduction runs over counters");
  if (is_complex(body.type())) return complex_reduction(combiner, counters, body);
  require(widened(body.type()) == body.type() && body.type() != DType::Index, "cannot reduce ",
          body.type());
  if (std::ranges::any_of(counters, [](const Expr& k) { return k.extent()->range.hi <= 0; })) {
    return identity(combiner, body.type());
  }
  return Expr(ExprNode{.kind = Kind::Reduce,
                       .type = body.type(),
                       .args = joined({body}, counters),
                       .value = static_cast<int64_t>(combiner)});
}

Expr combine(Combiner combiner, const Expr& a, const Expr& b) {
  const bool any = combiner == Combiner::Sum || combiner == Combiner::Max;
  if (a.type() == DType::Bool) return any ? a || b : a && b;
  if (combiner == Combiner::Sum) {
    return is_float(b.type()) && b.kind() == Kind::Mul ? fma(b.arg(0), b.arg(1), a) : a + b;
  }
  if (combiner == Combiner::Product) return a * b;
  return combiner == Combiner::Min ? min(a, b) : max(a, b);
}

Expr identity(Combiner combiner, DType type) {
  switch (combiner) {
    case Combiner::Sum: return cast(type, 0);
    case Combiner::Product: return cast(type, 1);
    case Combiner::Min:
      if (type == DType::U64) return cast(type, -1);
      return cast(type, is_float(type) ? Expr(INFINITY) : highest_integer(type));
    case Combiner::Max: return cast(type, is_float(type) ? Expr(-INFINITY) : lowest_integer(type));
  }
  return 0;
}

}  // namespace flambeau
