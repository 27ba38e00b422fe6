// Emits a kernel's statements, and the function around them.
#include <llvm/IR/Module.h>

#include <cstddef>

#include "abi/kernel.h"
#include "base/containers.h"
#include "base/error.h"
#include "codegen/llvm/emit.h"

namespace flambeau {
namespace {

using llvm::Value;

class StmtEmitter {
 public:
  StmtEmitter(llvm::IRBuilder<>& ir, ExprEmitter& exprs) : ir_(ir), exprs_(exprs) {}

  void emit(const Block& block) {
    for (const Stmt& stmt : block) std::visit([&](const auto& node) { emit(node); }, stmt.node);
  }

  void emit_loop(const Expr& counter, Value* begin, Value* end, const Block& body) {
    exprs_.emit_loop(begin, end, [&](Value* i) {
      exprs_.bind(counter, i);
      emit(body);
    });
  }

 private:
  void emit(const For& loop) {
    Value* extent = exprs_.evaluate(loop.counter.extent());
    if (loop.lanes == 0) return emit_loop(loop.counter, ir_.getInt64(0), extent, loop.body);
    const auto count = static_cast<unsigned>(loop.lanes);
    const auto steps = [&](llvm::Type* type) {
      return ir_.CreateStepVector(llvm::FixedVectorType::get(type, count));
    };
    const auto body = [&] {
      Value* mask = nullptr;
      if (!loop.counter.extent().is(loop.lanes)) {
        Value* active = ir_.CreateVectorSplat(count, ir_.CreateTrunc(extent, ir_.getInt32Ty()));
        mask = ir_.CreateICmpSLT(steps(ir_.getInt32Ty()), active);
      }
      exprs_.bind(loop.counter, steps(ir_.getInt64Ty()));
      exprs_.set_lanes({loop.counter, count, mask});
      emit(loop.body);
      exprs_.set_lanes({});
    };
    if (proved(loop.counter.extent() > 0)) return body();
    exprs_.emit_branch(ir_.CreateICmpSGT(extent, ir_.getInt64(0)), body, [] {});
  }

  void emit(const If& branch) {
    exprs_.emit_branch(
        exprs_.evaluate(branch.condition), [&] { emit(branch.then); },
        [&] { emit(branch.otherwise); });
  }

  void emit(const Let& let) { exprs_.bind(let.name, exprs_.evaluate(let.value)); }
  void emit(const Allocate& allocation) { exprs_.allocate(allocation.memory, allocation.count); }
  void emit(const Store& store) { exprs_.store(store.element, store.value); }

  void emit(const Barrier& /*barrier*/) {}  // A task has one thread.
  void emit(const auto& /*other*/) { throw Error("only a GPU has shuffles, mma and wide copies"); }

  void emit(const Prefetch& prefetch) {
    constexpr int kRead = 0, kSecondLevel = 2, kData = 1;
    ir_.CreateIntrinsic(llvm::Intrinsic::prefetch, {ir_.getPtrTy()},
                        {exprs_.address_of(prefetch.element), ir_.getInt32(kRead),
                         ir_.getInt32(kSecondLevel), ir_.getInt32(kData)});
  }

  void emit(const Amx& amx) {
    std::vector<Value*> args =
        mapped(amx.registers, [&](int64_t number) -> Value* { return ir_.getInt8(number); });
    if (!amx.memory.empty()) args.push_back(exprs_.address_of(amx.memory[0]));
    if (amx.memory.size() > 1) args.push_back(exprs_.evaluate(amx.memory[1]));
    const llvm::Intrinsic::ID id = llvm::Intrinsic::lookupIntrinsicID(amx.intrinsic);
    invariant(id != llvm::Intrinsic::not_intrinsic);
    ir_.CreateIntrinsic(ir_.getVoidTy(), id, args);
  }

  llvm::IRBuilder<>& ir_;
  ExprEmitter& exprs_;
};

/// Starts a function whose parameters are (arguments, begin, end), followed by `pointers` noalias
/// pointers.
llvm::Function* begin_function(llvm::IRBuilder<>& ir, llvm::Module& module, const std::string& name,
                               size_t pointers, llvm::Function::LinkageTypes linkage) {
  std::vector<llvm::Type*> params{ir.getPtrTy(), ir.getInt64Ty(), ir.getInt64Ty()};
  params.insert(params.end(), pointers, ir.getPtrTy());
  auto* function = llvm::Function::Create(llvm::FunctionType::get(ir.getVoidTy(), params, false),
                                          linkage, name, module);
  for (size_t i = 3; i < params.size(); ++i) function->addParamAttr(i, llvm::Attribute::NoAlias);
  function->addFnAttr(llvm::Attribute::NoUnwind);
  function->addFnAttr(llvm::Attribute::NoInline);
  function->addFnAttr("no-builtins");
  function->addFnAttr("probe-stack", "inline-asm");
  ir.SetInsertPoint(llvm::BasicBlock::Create(ir.getContext(), "entry", function));
  return function;
}

Value* field(llvm::IRBuilder<>& ir, llvm::Function* function, size_t offset) {
  return ir.CreateLoad(ir.getPtrTy(),
                       ir.CreateConstGEP1_64(ir.getInt8Ty(), function->getArg(0), offset));
}

Value* element(llvm::IRBuilder<>& ir, llvm::Type* type, Value* array, size_t position) {
  return ir.CreateLoad(type, ir.CreateConstGEP1_64(type, array, position));
}

void bind_scalars(llvm::IRBuilder<>& ir, llvm::Function* function, const Kernel& kernel,
                  ExprEmitter& exprs) {
  Value* scalars = field(ir, function, offsetof(KernelArguments, scalars));
  for (size_t i = 0; i < kernel.scalars.size(); ++i) {
    exprs.bind(kernel.scalars[i],
               element(ir, register_type(ir, kernel.scalars[i].type()), scalars, i));
  }
}

llvm::Function* emit_body(llvm::IRBuilder<>& ir, llvm::Module& module, const Kernel& kernel,
                          const Target& target) {
  const Exprs memories =
      joined(kernel.buffers, mapped(kernel.scratch, [](const Scratch& s) { return s.memory; }));
  llvm::Function* body = begin_function(ir, module, kernel.name + ".body", memories.size(),
                                        llvm::Function::InternalLinkage);
  ExprEmitter exprs(ir, target, field(ir, body, offsetof(KernelArguments, math)));
  bind_scalars(ir, body, kernel, exprs);
  for (size_t i = 0; i < memories.size(); ++i) {
    exprs.bind(memories[i], ExprEmitter::Memory{body->getArg(3 + i)});
  }
  ir.CreateAssumption(ir.CreateIsNotNeg(body->getArg(1)));
  StmtEmitter(ir, exprs).emit_loop(kernel.task, body->getArg(1), body->getArg(2), kernel.body);
  ir.CreateRetVoid();
  return body;
}

}  // namespace

// The body is a function of its own because only parameters can be declared not to alias.
void emit_kernel(llvm::Module& module, const Kernel& kernel, const Target& target) {
  require(kernel.threads() == 1 && kernel.shared.empty(), kernel.name, " is a GPU's kernel");
  llvm::IRBuilder<> ir(module.getContext());
  llvm::Function* body = emit_body(ir, module, kernel, target);
  llvm::Function* entry =
      begin_function(ir, module, kernel.name, 0, llvm::Function::ExternalLinkage);
  std::vector<Value*> args{entry->getArg(0), entry->getArg(1), entry->getArg(2)};
  Value* buffers = field(ir, entry, offsetof(KernelArguments, buffers));
  for (size_t i = 0; i < kernel.buffers.size(); ++i) {
    args.push_back(element(ir, ir.getPtrTy(), buffers, i));
  }
  ExprEmitter exprs(ir, target, field(ir, entry, offsetof(KernelArguments, math)));
  bind_scalars(ir, entry, kernel, exprs);
  Value* scratch = field(ir, entry, offsetof(KernelArguments, scratch));
  for (const Expr& offset : part(scratch_offsets(kernel), 0, std::ssize(kernel.scratch))) {
    args.push_back(ir.CreatePtrAdd(scratch, exprs.evaluate(offset)));
  }
  ir.CreateCall(body, args);
  ir.CreateRetVoid();
}

}  // namespace flambeau
