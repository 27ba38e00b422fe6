// A Dot as the instruction that the target's table names, or else as its imitation.
#include "expr/dot.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/Module.h>

#include "base/containers.h"
#include "base/error.h"
#include "codegen/llvm/emit.h"

namespace flambeau {

llvm::Value* ExprEmitter::emit_dot(const Expr& e) {
  const DotTypes types = types_of_dot(e);
  const DotInstruction* instruction = target_.find_dot(types.left, types.right);
  llvm::Value* left = emit(e.arg(0));
  llvm::Value* right = emit(e.arg(1));
  const bool is_vector = left->getType()->isVectorTy() || right->getType()->isVectorTy();
  if (instruction == nullptr || !is_vector || lanes_.count % instruction->lanes != 0) {
    return emit(imitate_dot(e));
  }
  const llvm::Intrinsic::ID id = llvm::Intrinsic::lookupIntrinsicID(instruction->intrinsic);
  invariant(id != llvm::Intrinsic::not_intrinsic);
  llvm::Function* intrinsic =
      llvm::Intrinsic::getOrInsertDeclaration(ir_.GetInsertBlock()->getModule(), id);
  llvm::Value* sum = spread(emit(e.arg(2)));
  std::vector<llvm::Value*> operands{spread(left), spread(right)};
  if (instruction->accumulates) operands.insert(operands.begin(), sum);

  // A vector that is wider than a register takes one instruction for each register.
  std::vector<llvm::Value*> pieces;
  for (unsigned first = 0; first < lanes_.count; first += instruction->lanes) {
    std::vector<llvm::Value*> args;
    for (llvm::Value* operand : operands) {
      llvm::Value* piece = ir_.CreateShuffleVector(
          operand, llvm::createSequentialMask(first, instruction->lanes, 0));
      args.push_back(ir_.CreateBitCast(piece, intrinsic->getArg(args.size())->getType()));
    }
    pieces.push_back(ir_.CreateCall(intrinsic, args));
  }
  llvm::Value* whole = pieces.size() == 1 ? pieces[0] : llvm::concatenateVectors(ir_, pieces);
  return instruction->accumulates ? whole : ir_.CreateAdd(sum, whole);
}

}  // namespace flambeau
