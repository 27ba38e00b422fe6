// Each operation as LLVM instructions. It must agree with expr/fold.cc, and never have undefined
// behaviour.
#include <bit>
#include <cmath>

#include "base/error.h"
#include "codegen/llvm/emit.h"
#include "expr/syntax.h"

namespace flambeau {
namespace {

using llvm::Value;
namespace intrinsic = llvm::Intrinsic;

class Arithmetic {
 public:
  Arithmetic(llvm::IRBuilder<>& ir, const Expr& e, const std::vector<Value*>& args)
      : ir_(ir),
        e_(e),
        args_(args),
        a_(args.front()),
        b_(args.back()),
        type_(e.args().back().type()) {}

  Value* emit() {
    switch (e_.kind()) {
      case Kind::Cast: return convert(e_.type());
      case Kind::Bitcast: return ir_.CreateBitCast(a_, shaped(register_type(ir_, e_.type())));
      case Kind::Select:
      case Kind::Guard: return ir_.CreateSelect(a_, args_[1], b_);
      default: return is_float(type_) ? on_reals() : on_integers();
    }
  }

 private:
  llvm::Type* shaped(llvm::Type* element) const { return a_->getType()->getWithNewType(element); }
  static Value* like(Value* model, int64_t number) {
    return llvm::ConstantInt::get(model->getType(), number, number < 0);
  }

  Value* on_reals() {
    switch (e_.kind()) {
      case Kind::Add: return ir_.CreateFAdd(a_, b_);
      case Kind::Sub: return ir_.CreateFSub(a_, b_);
      case Kind::Mul: return ir_.CreateFMul(a_, b_);
      case Kind::Div: return ir_.CreateFDiv(a_, b_);
      case Kind::Min: return keep_nan(ir_.CreateSelect(ir_.CreateFCmpOLT(b_, a_), b_, a_));
      case Kind::Max: return keep_nan(ir_.CreateSelect(ir_.CreateFCmpOGT(b_, a_), b_, a_));
      case Kind::Eq: return ir_.CreateFCmpOEQ(a_, b_);
      case Kind::Lt: return ir_.CreateFCmpOLT(a_, b_);
      case Kind::Le: return ir_.CreateFCmpOLE(a_, b_);
      case Kind::Neg: return ir_.CreateFNeg(a_);
      case Kind::Abs: return ir_.CreateUnaryIntrinsic(intrinsic::fabs, a_);
      case Kind::Floor: return ir_.CreateUnaryIntrinsic(intrinsic::floor, a_);
      case Kind::Ceil: return ir_.CreateUnaryIntrinsic(intrinsic::ceil, a_);
      case Kind::Trunc: return ir_.CreateUnaryIntrinsic(intrinsic::trunc, a_);
      case Kind::Round: return ir_.CreateUnaryIntrinsic(intrinsic::roundeven, a_);
      case Kind::Sqrt: return ir_.CreateUnaryIntrinsic(intrinsic::sqrt, a_);
      case Kind::Fma: return ir_.CreateIntrinsic(intrinsic::fma, {a_->getType()}, args_);
      default: throw Error(cat("no code for ", spelling(e_.kind()), " of floats"));
    }
  }

  /// The comparison already kept a NaN in the first operand.
  Value* keep_nan(Value* chosen) { return ir_.CreateSelect(ir_.CreateFCmpUNO(b_, b_), b_, chosen); }

  Value* on_integers() {
    const bool positive = is_unsigned(type_);
    switch (e_.kind()) {
      case Kind::Add: return fold(llvm::Instruction::Add);
      case Kind::Mul: return fold(llvm::Instruction::Mul);
      case Kind::Sub: return ir_.CreateSub(a_, b_);
      case Kind::Div:
      case Kind::Mod: return divide(e_.kind() == Kind::Div);
      case Kind::Min:
        return ir_.CreateBinaryIntrinsic(positive ? intrinsic::umin : intrinsic::smin, a_, b_);
      case Kind::Max:
        return ir_.CreateBinaryIntrinsic(positive ? intrinsic::umax : intrinsic::smax, a_, b_);
      case Kind::Eq: return ir_.CreateICmpEQ(a_, b_);
      case Kind::Lt: return positive ? ir_.CreateICmpULT(a_, b_) : ir_.CreateICmpSLT(a_, b_);
      case Kind::Le: return positive ? ir_.CreateICmpULE(a_, b_) : ir_.CreateICmpSLE(a_, b_);
      case Kind::And: return ir_.CreateAnd(a_, b_);
      case Kind::Or: return ir_.CreateOr(a_, b_);
      case Kind::Xor: return ir_.CreateXor(a_, b_);
      case Kind::Not: return ir_.CreateNot(a_);
      case Kind::Shl:
      case Kind::Shr: return shift();
      case Kind::Neg: return ir_.CreateNeg(a_);
      case Kind::Abs:
        return positive ? a_ : ir_.CreateBinaryIntrinsic(intrinsic::abs, a_, ir_.getFalse());
      default: throw Error(cat("no code for ", spelling(e_.kind()), " of integers"));
    }
  }

  Value* fold(llvm::Instruction::BinaryOps op) {
    Value* total = a_;
    for (size_t i = 1; i < args_.size(); ++i) total = ir_.CreateBinOp(op, total, args_[i]);
    return total;
  }

  Value* shift() {
    Value* widest = like(a_, 8 * size_of(type_) - 1);
    if (e_.kind() == Kind::Shr && !is_unsigned(type_)) {
      return ir_.CreateAShr(a_, ir_.CreateBinaryIntrinsic(intrinsic::umin, b_, widest));
    }
    Value* shifted = e_.kind() == Kind::Shl ? ir_.CreateShl(a_, b_) : ir_.CreateLShr(a_, b_);
    return ir_.CreateSelect(ir_.CreateICmpULE(b_, widest), shifted, like(a_, 0));
  }

  Value* divide(bool quotient) {
    const Interval dividend = e_.arg(0)->range, divisor = e_.arg(1)->range;
    if (divisor.lo == divisor.hi && divisor.lo > 0 && std::has_single_bit<uint64_t>(divisor.lo) &&
        !is_unsigned(type_)) {
      return quotient ? ir_.CreateAShr(a_, std::countr_zero<uint64_t>(divisor.lo))
                      : ir_.CreateAnd(a_, divisor.lo - 1);
    }
    Value *zero = like(a_, 0), *one = like(a_, 1);
    Value* by_zero = ir_.CreateICmpEQ(b_, zero);
    if (dividend.lo >= 0 && divisor.lo >= 0) {
      Value* safe = ir_.CreateBinaryIntrinsic(intrinsic::umax, b_, one);
      if (!quotient) return ir_.CreateURem(a_, safe);
      // The quotient of an index by zero is never used.
      return type_ == DType::Index ? ir_.CreateUDiv(a_, safe)
                                   : ir_.CreateSelect(by_zero, zero, ir_.CreateUDiv(a_, safe));
    }
    Value* by_minus_one = ir_.CreateICmpEQ(b_, like(a_, -1));
    Value* safe = ir_.CreateSelect(ir_.CreateOr(by_zero, by_minus_one), one, b_);
    Value* rest = ir_.CreateSRem(a_, safe);
    Value* rounded_up = ir_.CreateAnd(ir_.CreateICmpNE(rest, zero),
                                      ir_.CreateICmpSLT(ir_.CreateXor(rest, safe), zero));
    if (!quotient) return ir_.CreateSelect(rounded_up, ir_.CreateAdd(rest, safe), rest);
    Value* floored =
        ir_.CreateSub(ir_.CreateSDiv(a_, safe), ir_.CreateZExt(rounded_up, a_->getType()));
    return ir_.CreateSelect(by_zero, zero,
                            ir_.CreateSelect(by_minus_one, ir_.CreateNeg(a_), floored));
  }

  Value* convert(DType to) {
    llvm::Type* target = shaped(register_type(ir_, to));
    if (is_half(type_) || is_half(to)) return convert_half(to, target);
    if (to == DType::Bool) {
      Value* zero = llvm::Constant::getNullValue(a_->getType());
      return is_float(type_) ? ir_.CreateFCmpUNE(a_, zero) : ir_.CreateICmpNE(a_, zero);
    }
    if (!is_float(type_)) {
      if (!is_float(to)) return ir_.CreateIntCast(a_, target, !is_unsigned(type_));
      return is_unsigned(type_) ? ir_.CreateUIToFP(a_, target) : ir_.CreateSIToFP(a_, target);
    }
    if (is_float(to)) return ir_.CreateFPCast(a_, target);
    const bool is_long = size_of(to) == 8;
    Value* whole = ir_.CreateFPToSI(a_, shaped(ir_.getIntNTy(is_long ? 64 : 32)));
    Value* fits =
        ir_.CreateFCmpOLT(ir_.CreateUnaryIntrinsic(intrinsic::fabs, a_),
                          llvm::ConstantFP::get(a_->getType(), is_long ? 0x1p63 : 0x1p31));
    return ir_.CreateTrunc(
        ir_.CreateSelect(fits, whole, like(whole, is_long ? INT64_MIN : INT32_MIN)), target);
  }

  // Bfloat16 is converted by integer operations, since LLVM would make a call for each lane.
  Value* convert_half(DType to, llvm::Type* target) {
    llvm::Type *half = shaped(ir_.getHalfTy()), *word = shaped(ir_.getInt32Ty());
    if (type_ == DType::F16) return ir_.CreateFPExt(ir_.CreateBitCast(a_, half), target);
    if (to == DType::F16) return ir_.CreateBitCast(ir_.CreateFPTrunc(a_, half), target);
    if (type_ == DType::BF16) {
      return ir_.CreateBitCast(ir_.CreateShl(ir_.CreateZExt(a_, word), 16), target);
    }
    Value* bits = ir_.CreateBitCast(a_, word);
    Value* to_even = ir_.CreateAdd(ir_.CreateAnd(ir_.CreateLShr(bits, 16), 1), like(bits, 0x7FFF));
    Value* rounded = ir_.CreateLShr(ir_.CreateAdd(bits, to_even), 16);
    return ir_.CreateTrunc(ir_.CreateSelect(ir_.CreateFCmpUNO(a_, a_), like(bits, 0x7FC0), rounded),
                           target);
  }

  llvm::IRBuilder<>& ir_;
  const Expr& e_;
  const std::vector<Value*>& args_;
  Value *a_, *b_;
  DType type_;  ///< Of the operands.
};

Value* emit_constant(llvm::IRBuilder<>& ir, const Expr& e) {
  llvm::Type* type = register_type(ir, e.type());
  if (!is_float(e.type())) return llvm::ConstantInt::get(type, e->value, !is_unsigned(e.type()));
  const auto value = std::bit_cast<double>(e->value);
  if (!is_half(e.type())) return llvm::ConstantFP::get(type, value);
  return ir.CreateBitCast(
      llvm::ConstantFP::get(e.type() == DType::F16 ? ir.getHalfTy() : ir.getBFloatTy(), value),
      type);
}

}  // namespace

llvm::Type* register_type(llvm::IRBuilder<>& ir, DType type) {
  if (type == DType::F32) return ir.getFloatTy();
  if (type == DType::F64) return ir.getDoubleTy();
  return ir.getIntNTy(type == DType::Bool ? 1 : 8 * size_of(type));
}

Value* spread_like(llvm::IRBuilder<>& ir, Value* value, Value* like) {
  auto* vector = llvm::dyn_cast<llvm::FixedVectorType>(like->getType());
  if (vector == nullptr || value->getType()->isVectorTy()) return value;
  return ir.CreateVectorSplat(vector->getNumElements(), value);
}

Value* emit_arithmetic(llvm::IRBuilder<>& ir, const Expr& e, std::vector<Value*> args) {
  if (e.kind() == Kind::Const) return emit_constant(ir, e);
  const auto vector =
      std::ranges::find_if(args, [](Value* arg) { return arg->getType()->isVectorTy(); });
  if (vector != args.end()) {
    for (Value*& arg : args) arg = spread_like(ir, arg, *vector);
  }
  return Arithmetic(ir, e, args).emit();
}

}  // namespace flambeau
