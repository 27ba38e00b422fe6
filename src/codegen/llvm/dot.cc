// The operations of expr/dot.h. A Dot becomes the instruction that the target's table names, or
// else is emulated.
#include "expr/dot.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/Module.h>

#include "base/error.h"
#include "codegen/llvm/emit.h"
#include "expr/polynomial.h"

namespace flambeau {
namespace {

constexpr DotTypes kShorts{DType::I16, DType::I16};

/// The vector of `element`s that is as large as `like`.
llvm::Type* vector_of(llvm::Type* element, llvm::Value* like) {
  const auto bits = static_cast<unsigned>(like->getType()->getPrimitiveSizeInBits());
  return llvm::FixedVectorType::get(element, bits / element->getScalarSizeInBits());
}

llvm::Value* concatenated(llvm::IRBuilder<>& ir, const std::vector<llvm::Value*>& pieces) {
  return pieces.size() == 1 ? pieces[0] : llvm::concatenateVectors(ir, pieces);
}

/// Calls an instruction on vectors of its lanes. A vector that is wider than a register takes one
/// call for each register.
llvm::Value* call_in_pieces(llvm::IRBuilder<>& ir, const DotInstruction& instruction,
                            const std::vector<llvm::Value*>& operands) {
  const llvm::Intrinsic::ID id = llvm::Intrinsic::lookupIntrinsicID(instruction.intrinsic);
  invariant(id != llvm::Intrinsic::not_intrinsic);
  const unsigned lanes =
      llvm::cast<llvm::FixedVectorType>(operands[0]->getType())->getNumElements();
  std::vector<llvm::Value*> pieces;
  for (unsigned first = 0; first < lanes; first += instruction.lanes) {
    std::vector<llvm::Value*> args;
    args.reserve(operands.size());
    for (llvm::Value* operand : operands) {
      args.push_back(
          ir.CreateShuffleVector(operand, llvm::createSequentialMask(first, instruction.lanes, 0)));
    }
    std::vector<llvm::Type*> overload;
    if (llvm::Intrinsic::isOverloaded(id)) {
      overload = {vector_of(ir.getInt32Ty(), args[0]), vector_of(ir.getInt8Ty(), args[0])};
    }
    llvm::Function* intrinsic =
        llvm::Intrinsic::getOrInsertDeclaration(ir.GetInsertBlock()->getModule(), id, overload);
    llvm::Type* result = args[0]->getType();
    for (unsigned i = 0; i < args.size(); ++i) {
      args[i] = ir.CreateBitCast(args[i], intrinsic->getArg(i)->getType());
    }
    pieces.push_back(ir.CreateBitCast(ir.CreateCall(intrinsic, args), result));
  }
  return concatenated(ir, pieces);
}

}  // namespace

llvm::Value* ExprEmitter::emit_word(const Expr& e) {
  const Access access = locate(e.arg(0));
  llvm::Type* type = register_type(ir_, e.type());
  if (!access.uniform) {
    const Expr in_word = size_of(e.type()) / size_of(e.arg(0).type());
    require(access.stride != nullptr && stride_along(e.arg(0).arg(1), lanes_.counter) == in_word,
            "the lanes of a whole vector must read one word, or consecutive words");
    type = llvm::FixedVectorType::get(type, lanes_.count);
  }
  return ir_.CreateAlignedLoad(type, access.address, llvm::Align(1));
}

llvm::Value* ExprEmitter::emit_dot(const Expr& e) {
  const DotTypes types = types_of_dot(e);
  const auto suits = [&](const DotInstruction* instruction) {
    return instruction != nullptr && emit(e.arg(types.rows()))->getType()->isVectorTy() &&
           lanes_.count % instruction->lanes == 0;
  };
  const DotInstruction* instruction = target_.find_dot(types);
  if (suits(instruction)) return emit_instruction(*instruction, e);
  const bool has_four_bytes = types.elements() == 4;
  return emit(has_four_bytes && suits(target_.find_dot(kShorts)) ? dot_by_shorts(e) : imitate(e));
}

llvm::Value* ExprEmitter::emit_instruction(const DotInstruction& instruction, const Expr& e) {
  llvm::Value* left = spread(emit(e.arg(0)));
  llvm::Value* right = emit(e.arg(instruction.types.rows()));
  llvm::Value* sum = spread(emit(e.args().back()));
  if (instruction.types.form == DotForm::TwoRows) {
    // In each register, it multiplies the words of two columns by those of two rows.
    llvm::Value* second = emit(e.arg(1));
    require(!emit(e.arg(0))->getType()->isVectorTy() && !second->getType()->isVectorTy(),
            "two rows must be the same in every lane");
    llvm::Value* pair =
        ir_.CreateInsertElement(ir_.CreateVectorSplat(2, emit(e.arg(0))), second, 1);
    std::vector<int> repeated(lanes_.count);
    for (size_t lane = 0; lane < repeated.size(); ++lane) {
      repeated[lane] = static_cast<int>(lane % 2);
    }
    return call_in_pieces(ir_, instruction, {sum, right, ir_.CreateShuffleVector(pair, repeated)});
  }
  if (instruction.gives == DotInstruction::kNewSum) {
    return call_in_pieces(ir_, instruction, {sum, left, right});
  }
  llvm::Value* products = call_in_pieces(ir_, instruction, {left, right});
  if (instruction.gives == DotInstruction::kPairs) {
    llvm::Value* ones = spread(ir_.getInt32(0x00010001));
    products = call_in_pieces(ir_, *target_.find_dot(kShorts), {products, ones});
  }
  // LLVM would regroup the additions of several steps, and run out of registers for their products.
  return ir_.CreateFreeze(ir_.CreateAdd(sum, products));
}

// The instruction has a copy of the table for each 16 bytes of a register.
llvm::Value* ExprEmitter::emit_lookup(const Expr& e) {
  const auto [bytes, name] =
      target_.processor == "x86-64-v4"   ? std::pair(64U, "llvm.x86.avx512.pshuf.b.512")
      : target_.processor == "x86-64-v3" ? std::pair(32U, "llvm.x86.avx2.pshuf.b")
                                         : std::pair(16U, "llvm.aarch64.neon.tbl1");
  llvm::Value* words = emit(e.arg(0));
  const auto all = static_cast<unsigned>(words->getType()->getPrimitiveSizeInBits() / 8);
  const auto is_fixed = [](const Expr& x) { return x.kind() == Kind::Const; };
  if (all % bytes != 0 || !std::ranges::all_of(part(e.args(), 1), is_fixed)) {
    return emit(imitate(e));
  }
  llvm::Value* table = llvm::ConstantDataVector::get(
      ir_.getContext(), mapped(sequence(0, bytes), [&](int64_t i) {
        return static_cast<uint8_t>(e.arg(1 + i % 16 / 4)->value >> i % 4 * 8);
      }));
  llvm::Value* entries = ir_.CreateBitCast(words, vector_of(ir_.getInt8Ty(), words));
  std::vector<llvm::Value*> pieces;
  for (unsigned first = 0; first < all; first += bytes) {
    llvm::Value* own =
        ir_.CreateShuffleVector(entries, llvm::createSequentialMask(first, bytes, 0));
    pieces.push_back(ir_.CreateIntrinsic(table->getType(), llvm::Intrinsic::lookupIntrinsicID(name),
                                         {table, own}));
  }
  return ir_.CreateBitCast(concatenated(ir_, pieces), words->getType());
}

// Each LLVM back end recognises this pattern as its multiply-high instruction.
llvm::Value* ExprEmitter::emit_mul_high(const Expr& e) {
  llvm::Value* a = spread_like(ir_, emit(e.arg(0)), emit(e.arg(1)));
  llvm::Value* b = spread_like(ir_, emit(e.arg(1)), a);
  llvm::Type* shorts = vector_of(ir_.getInt16Ty(), a);
  const auto extended = [&](llvm::Value* words) {
    return ir_.CreateSExt(ir_.CreateBitCast(words, shorts), shorts->getWithNewBitWidth(32));
  };
  llvm::Value* wide_a = extended(a);
  llvm::Value* high = ir_.CreateLShr(ir_.CreateMul(wide_a, extended(b)), 16);
  return ir_.CreateBitCast(ir_.CreateTrunc(high, shorts), a->getType());
}

}  // namespace flambeau
