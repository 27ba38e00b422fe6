// Each operation must agree with expr/fold.cc, and never have undefined behaviour.
#include "codegen/gpu/arithmetic.h"

#include <bit>
#include <cmath>

#include "base/containers.h"
#include "base/error.h"
#include "codegen/gpu/prelude.h"
#include "expr/syntax.h"

namespace flambeau {
namespace {

/// Whether `e` fits in an int. For an index, the limit leaves room for the partial sums of several
/// such operands.
bool is_narrow(const Expr& e) {
  constexpr int64_t kLimit = int64_t{1} << 28;
  return e.type() == DType::Index ? -kLimit <= e->range.lo && e->range.hi <= kLimit
                                  : size_of(e.type()) <= 4;
}

std::string real_constant(double value, bool is_double) {
  if (std::isnan(value)) return is_double ? "((double)NAN)" : "NAN";
  if (std::isinf(value)) {
    return cat("(", is_double ? "(double)" : "", value < 0 ? "-" : "", "INFINITY)");
  }
  std::ostringstream text;
  text.precision(is_double ? 17 : 9);
  text << std::showpoint << value << (is_double ? "" : "f");
  return std::signbit(value) ? cat("(", text.str(), ")") : text.str();
}

class Arithmetic {
 public:
  Arithmetic(const Expr& e, const std::vector<std::string>& args)
      : e_(e),
        args_(args),
        a_(args.front()),
        b_(args.back()),
        type_(e.args().back().type()),
        word_(is_narrow(e) && std::ranges::all_of(e.args(), is_narrow) ? "int" : "long") {}

  std::string print() const {
    switch (e_.kind()) {
      case Kind::Cast: return convert(e_.type());
      case Kind::Bitcast:
        if (is_float(type_) == is_float(e_.type()) || size_of(type_) < 4) return a_;
        return cat("as_", memory_type(e_.type()), "((", memory_type(type_), ")", a_, ")");
      case Kind::Select: return cat(a_, " ? ", args_[1], " : ", b_);
      case Kind::Call: return c_call(e_->name, args_);
      case Kind::Eq: return join(args_, " == ");
      case Kind::Lt: return join(args_, " < ");
      case Kind::Le: return join(args_, " <= ");
      case Kind::Min: return choose(" < ");
      case Kind::Max: return choose(" > ");
      default: return is_float(type_) ? on_reals() : on_integers();
    }
  }

 private:
  std::string apply(std::string_view function) const {
    return cat(function, "(", join(args_), ")");
  }
  std::string as(const std::string& type, std::string_view separator) const {
    return join(args_, separator, [&](const std::string& arg) { return cat("(", type, ")", arg); });
  }

  std::string choose(const char* better) const {
    return cat(b_, better, a_, is_float(type_) ? cat(" || ", b_, " != ", b_) : "", " ? ", b_, " : ",
               a_);
  }

  std::string on_reals() const {
    switch (e_.kind()) {
      case Kind::Add: return join(args_, " + ");
      case Kind::Sub: return join(args_, " - ");
      case Kind::Mul: return join(args_, " * ");
      case Kind::Div: return join(args_, " / ");
      case Kind::Neg: return "-" + a_;
      case Kind::Abs: return apply("fabs");
      case Kind::Floor: return apply("floor");
      case Kind::Ceil: return apply("ceil");
      case Kind::Trunc: return apply("trunc");
      case Kind::Round: return apply("rint");
      case Kind::Sqrt: return apply("sqrt");
      case Kind::Fma: return apply("fma");
      default: throw Error(cat("no code for ", spelling(e_.kind()), " of floats"));
    }
  }

  // Tensor integers wrap on overflow, which C defines only for unsigned types.
  std::string on_integers() const {
    const std::string ring = type_ == DType::Index && word_ == "int" ? word_ : "u" + word_;
    const std::string negated = cat("0 - (u", word_, ")", a_);
    switch (e_.kind()) {
      case Kind::Add: return as(ring, " + ");
      case Kind::Sub: return as(ring, " - ");
      case Kind::Mul: return as(ring, " * ");
      case Kind::Div:
      case Kind::Mod: return divide(e_.kind() == Kind::Div);
      case Kind::And: return join(args_, " & ");
      case Kind::Or: return join(args_, " | ");
      case Kind::Xor: return join(args_, " ^ ");
      case Kind::Not: return (type_ == DType::Bool ? "!" : "~") + a_;
      case Kind::Shl:
      case Kind::Shr: return shift();
      case Kind::Neg: return negated;
      case Kind::Abs: return cat(a_, " < 0 ? ", negated, " : ", a_);
      default: throw Error(cat("no code for ", spelling(e_.kind()), " of integers"));
    }
  }

  std::string shift() const {
    const int64_t widest = 8 * size_of(type_) - 1;
    const std::string word = size_of(type_) == 8 ? "long" : "int",
                      fits = cat("(u", word, ")", b_, " <= ", widest);
    if (e_.kind() == Kind::Shr && !is_unsigned(type_)) {
      return cat("(", word, ")", a_, " >> (", fits, " ? ", b_, " : ", widest, ")");
    }
    return cat(fits, " ? (u", word, ")", a_, e_.kind() == Kind::Shl ? " << " : " >> ", b_, " : 0");
  }

  std::string divide(bool quotient) const {
    const Interval dividend = e_.arg(0)->range, divisor = e_.arg(1)->range;
    if (divisor.lo == divisor.hi && divisor.lo > 0 && std::has_single_bit<uint64_t>(divisor.lo)) {
      return quotient ? cat(is_unsigned(type_) ? "(u" : "(", word_, ")", a_, " >> ",
                            std::countr_zero<uint64_t>(divisor.lo))
                      : cat(a_, " & ", divisor.lo - 1);
    }
    if (dividend.lo < 0 || divisor.lo < 0) {
      return apply((quotient ? "floor_div_" : "floor_mod_") + word_);
    }
    const std::string plain = as("u" + word_, quotient ? " / " : " % ");
    return divisor.lo > 0 ? plain : cat(b_, " == 0 ? 0 : ", plain);
  }

  std::string convert(DType to) const {
    if (is_half(type_)) return apply(cat("from_", type_));
    if (is_half(to)) return apply(cat("to_", to));
    if (to == DType::Bool) return a_ + " != 0";
    if (!is_float(type_) || is_float(to)) return a_;
    const bool is_long = size_of(to) == 8;
    const Expr lowest = is_long ? Expr(INT64_MIN) : cast(DType::I32, INT32_MIN);
    return cat("fabs(", a_, ") < ", real_constant(is_long ? 0x1p63 : 0x1p31, false), " ? (",
               is_long ? "long" : "int", ")", a_, " : ", c_constant(lowest));
  }

  const Expr& e_;
  const std::vector<std::string>& args_;
  const std::string &a_, &b_;
  DType type_;        ///< Of the operands.
  std::string word_;  ///< The C type for integer arithmetic: int or long.
};

}  // namespace

std::string memory_type(DType type) {
  switch (type) {
    case DType::Bool:
    case DType::F8E4M3:
    case DType::F8E5M2:
    case DType::F8E4M3Z:
    case DType::F8E5M2Z:
    case DType::U8: return "uchar";
    case DType::I8: return "signed char";
    case DType::I16: return "short";
    case DType::I32: return "int";
    case DType::U32: return "uint";
    case DType::U64: return "ulong";
    case DType::U16:
    case DType::F16:
    case DType::BF16: return "ushort";
    case DType::F32: return "float";
    case DType::F64: return "double";
    default: return "long";
  }
}

std::string register_type(const Expr& e) {
  if (e.type() == DType::Bool) return "bool";
  return e.type() == DType::Index && is_narrow(e) ? "int" : memory_type(e.type());
}

std::string c_constant(const Expr& e) {
  if (is_float(e.type())) {
    const std::string real = real_constant(std::bit_cast<double>(e->value), e.type() == DType::F64);
    return is_half(e.type()) ? cat("to_", e.type(), "(", real, ")") : real;
  }
  const char* suffix = is_narrow(e) ? "" : "L";
  // The lowest number has no literal of its own.
  return e->value < 0 ? cat("(", e->value + 1, suffix, " - 1)") : cat(e->value, suffix);
}

std::string c_call(const std::string& function, const std::vector<std::string>& args) {
  return cat(is_built_in(function) ? "" : "special_", function, "(", join(args), ")");
}

std::string c_operation(const Expr& e, const std::vector<std::string>& args) {
  return Arithmetic(e, args).print();
}

}  // namespace flambeau
