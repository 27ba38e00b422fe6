// Memory accesses, calls and guards: the expressions that care about lanes.
#include <llvm/IR/MDBuilder.h>

#include <bit>

#include "abi/math_library.h"
#include "base/containers.h"
#include "codegen/llvm/emit.h"
#include "expr/polynomial.h"
#include "expr/traverse.h"
#include "loops/vector_math.h"

namespace flambeau {
namespace {

using llvm::Value;

bool is_vector(Value* value) { return value->getType()->isVectorTy(); }
bool reads_memory(const Expr& e) { return !nodes_of(e, Kind::Load).empty(); }
llvm::Align alignment(llvm::Type* element) {
  return llvm::Align(element->getScalarSizeInBits() / 8);
}

}  // namespace

Value* ExprEmitter::evaluate(const Expr& e) {
  emitted_.clear();
  return emit(e);
}

Value* ExprEmitter::address_of(const Expr& element) {
  emitted_.clear();
  return locate(element).address;
}

Value* ExprEmitter::emit(const Expr& e) {
  if (e.kind() == Kind::Var) return variables_.at(e);
  if (const auto found = emitted_.find(e); found != emitted_.end()) return found->second;
  Value* value = nullptr;
  if (e.kind() == Kind::Load) {
    value = emit_load(e);
  } else if (e.kind() == Kind::Call) {
    value = emit_call(e);
  } else if (e.kind() == Kind::Dot) {
    value = emit_dot(e);
  } else if (e.kind() == Kind::MulHigh) {
    value = emit_mul_high(e);
  } else if (e.kind() == Kind::Lookup) {
    value = emit_lookup(e);
  } else if (e.kind() == Kind::Word) {
    value = emit_word(e);
  } else if (e.kind() == Kind::Guard && (reads_memory(e.arg(1)) || reads_memory(e.arg(2)))) {
    value = emit_guard(e);
  } else {
    value = emit_arithmetic(ir_, e, mapped(e.args(), [&](const Expr& arg) { return emit(arg); }));
  }
  return emitted_[e] = value;
}

llvm::Type* ExprEmitter::memory_type(DType type) {
  return register_type(ir_, type == DType::Bool ? DType::U8 : type);
}

Value* ExprEmitter::spread(Value* value) {
  return is_vector(value) ? value : ir_.CreateVectorSplat(lanes_.count, value);
}

Value* ExprEmitter::stack(llvm::Type* type, int64_t count) {
  llvm::BasicBlock& entry = ir_.GetInsertBlock()->getParent()->getEntryBlock();
  llvm::AllocaInst* memory =
      llvm::IRBuilder<>(&entry, entry.begin()).CreateAlloca(llvm::ArrayType::get(type, count));
  memory->setAlignment(llvm::Align(64));
  return memory;
}

void ExprEmitter::allocate(const Expr& buffer, int64_t count) {
  const bool per_lane = lanes_.count != 0;
  bind(buffer, Memory{stack(memory_type(buffer.type()), count * (per_lane ? lanes_.count : 1)),
                      count, per_lane});
}

ExprEmitter::Access ExprEmitter::locate(const Expr& element) {
  const Memory& memory = buffers_.at(element.arg(0));
  const Expr& index = element.arg(1);
  llvm::Type* type = memory_type(element.type());
  const auto at = [&](Value* offset) { return ir_.CreateGEP(type, memory.address, offset); };
  if (memory.per_lane) {
    return {type, at(emit(index * lanes_.count)), nullptr, false, true, true};
  }
  const std::optional<Expr> stride =
      lanes_.count == 0 ? std::nullopt : stride_along(index, lanes_.counter);
  if (stride && !stride->is(0)) {
    Value *first = emit(substitute(index, {{lanes_.counter, 0}})), *step = emit(*stride);
    const bool whole_array = index == lanes_.counter && memory.stack_count >= lanes_.count;
    if (!is_vector(first) && !is_vector(step) && (stride->is(1) || lanes_.mask == nullptr)) {
      return {type, at(first), step, false, stride->is(1), whole_array};
    }
  }
  Value* offset = emit(index);
  return {type, at(offset), nullptr, !is_vector(offset)};
}

Value* ExprEmitter::lane_address(const Access& access, unsigned lane) {
  return ir_.CreateGEP(access.element, access.address,
                       ir_.CreateMul(access.stride, ir_.getInt64(lane)));
}

Value* ExprEmitter::read(const Access& access) {
  if (access.uniform) return ir_.CreateLoad(access.element, access.address);
  const llvm::Align align = alignment(access.element);
  auto* type = llvm::FixedVectorType::get(access.element, lanes_.count);
  Value* lanes = llvm::Constant::getNullValue(type);
  if (access.contiguous) {
    if (lanes_.mask == nullptr || access.overrun_is_safe) {
      return ir_.CreateAlignedLoad(type, access.address, align);
    }
    return ir_.CreateMaskedLoad(type, access.address, align, lanes_.mask, lanes);
  }
  if (access.stride == nullptr) {
    return ir_.CreateMaskedGather(type, access.address, align, lanes_.mask, lanes);
  }
  for (unsigned lane = 0; lane < lanes_.count; ++lane) {
    lanes = ir_.CreateInsertElement(
        lanes, ir_.CreateLoad(access.element, lane_address(access, lane)), lane);
  }
  return lanes;
}

// Two overlapping vector loads cover the first element to the last, and read nothing outside them.
Value* ExprEmitter::read_by_shuffle(const Expr& element) {
  constexpr int64_t kWidestSpread = 4;
  const Expr& index = element.arg(1);
  if (lanes_.count < kWidestSpread || lanes_.mask != nullptr ||
      buffers_.at(element.arg(0)).per_lane) {
    return nullptr;
  }
  const std::optional<Expr> stride = stride_along(index, lanes_.counter);
  if (stride && (stride->is(0) || stride->is(1))) return nullptr;
  const auto in_lane = [&](int64_t lane) { return substitute(index, {{lanes_.counter, lane}}); };
  Ints offsets;
  for (const int64_t lane : sequence(0, lanes_.count)) {
    const std::optional<int64_t> offset = (in_lane(lane) - in_lane(0)).as_int();
    if (!offset || std::abs(*offset) >= kWidestSpread * lanes_.count) return nullptr;
    offsets.push_back(*offset);
  }
  const auto [least, most] = std::ranges::minmax(offsets);
  const auto width = static_cast<int64_t>(std::bit_floor<uint64_t>(most - least + 1));
  Value* first = emit(in_lane(0));
  if (is_vector(first)) return nullptr;
  llvm::Type* type = memory_type(element.type());
  const auto vector_at = [&](int64_t offset) {
    Value* address = ir_.CreateGEP(type, buffers_.at(element.arg(0)).address,
                                   ir_.CreateAdd(first, ir_.getInt64(offset)));
    return ir_.CreateAlignedLoad(llvm::FixedVectorType::get(type, width), address, alignment(type));
  };
  const int64_t second = most + 1 - width;
  Value* low = vector_at(least);
  return ir_.CreateShuffleVector(
      low, vector_at(second), mapped(offsets, [&](int64_t offset) {
        return static_cast<int>(offset - least < width ? offset - least : width + offset - second);
      }));
}

Value* ExprEmitter::emit_load(const Expr& element) {
  Value* value = read_by_shuffle(element);
  if (value == nullptr) value = read(locate(element));
  return element.type() == DType::Bool ? ir_.CreateIsNotNull(value) : value;
}

void ExprEmitter::store(const Expr& element, const Expr& value) {
  Value* data = evaluate(value);
  const Access access = locate(element);
  const llvm::Align align = alignment(access.element);
  if (element.type() == DType::Bool) {
    data = ir_.CreateZExt(data, data->getType()->getWithNewBitWidth(8));
  }
  if (access.uniform && !is_vector(data)) {
    ir_.CreateStore(data, access.address);
    return;
  }
  data = spread(data);
  if (access.contiguous && lanes_.mask != nullptr && !access.overrun_is_safe) {
    ir_.CreateMaskedStore(data, access.address, align, lanes_.mask);
  } else if (access.contiguous) {
    if (lanes_.mask != nullptr) data = ir_.CreateSelect(lanes_.mask, data, read(access));
    ir_.CreateAlignedStore(data, access.address, align);
  } else if (access.stride == nullptr) {
    ir_.CreateMaskedScatter(data, spread(access.address), align, lanes_.mask);
  } else {
    for (unsigned lane = 0; lane < lanes_.count; ++lane) {
      ir_.CreateStore(ir_.CreateExtractElement(data, lane), lane_address(access, lane));
    }
  }
}

Value* ExprEmitter::emit_call(const Expr& e) {
  const std::optional<InlineCall> formula = inline_call(e);
  if (!formula) return emit_library_call(e);
  Value* value = emit(formula->value);
  if (proved(formula->holds)) return value;
  Value* holds = emit(formula->holds);
  Value* in_all = is_vector(holds) ? ir_.CreateAndReduce(holds) : holds;
  llvm::BasicBlock* before = ir_.GetInsertBlock();
  Value* mended = emit_choice(
      in_all, [&] { return value; },
      [&] {
        Value* exact = emit_library_call(e);
        return ir_.CreateSelect(holds, spread_like(ir_, value, exact), exact);
      });
  // Marks the inline path as likely, so that registers are saved only on the path that calls.
  before->getTerminator()->setMetadata(
      llvm::LLVMContext::MD_prof, llvm::MDBuilder(ir_.getContext()).createLikelyBranchWeights());
  return mended;
}

// Calls the function through the runtime's table, one lane at a time.
Value* ExprEmitter::emit_library_call(const Expr& e) {
  Value *x = emit(cast(DType::F64, e.args().front())), *y = emit(cast(DType::F64, e.args().back()));
  llvm::Type* real = ir_.getDoubleTy();
  const int64_t position = find_math_function(e->name) - math_library().data();
  Value* function =
      ir_.CreateLoad(ir_.getPtrTy(), ir_.CreateConstGEP1_64(ir_.getPtrTy(), math_table_, position));
  const auto apply = [&](Value* a, Value* b) {
    return ir_.CreateCall(llvm::FunctionType::get(real, {real, real}, false), function, {a, b});
  };
  Value* result = nullptr;
  if (is_vector(x) || is_vector(y)) {
    Value *xs = stack(real, lanes_.count), *ys = stack(real, lanes_.count);
    ir_.CreateAlignedStore(spread(x), xs, alignment(real));
    ir_.CreateAlignedStore(spread(y), ys, alignment(real));
    emit_loop(ir_.getInt64(0), emit(lanes_.counter.extent()), [&](Value* lane) {
      Value* slot = ir_.CreateGEP(real, xs, lane);
      Value* first = ir_.CreateLoad(real, slot);
      ir_.CreateStore(apply(first, ir_.CreateLoad(real, ir_.CreateGEP(real, ys, lane))), slot);
    });
    result =
        ir_.CreateAlignedLoad(llvm::FixedVectorType::get(real, lanes_.count), xs, alignment(real));
  } else {
    result = apply(x, y);
  }
  return ir_.CreateFPCast(result, result->getType()->getWithNewType(register_type(ir_, e.type())));
}

Value* ExprEmitter::emit_guard(const Expr& e) {
  Value* condition = emit(e.arg(0));
  if (!is_vector(condition)) {
    return emit_choice(condition, [&] { return emit(e.arg(1)); }, [&] { return emit(e.arg(2)); });
  }
  Value* then = emit_masked(e.arg(1), condition);
  return ir_.CreateSelect(condition, then, emit_masked(e.arg(2), ir_.CreateNot(condition)));
}

/// `e` in the lanes where `condition` holds. It is skipped if there are none, which is what makes
/// it safe to read, unmasked, an address that every lane shares.
Value* ExprEmitter::emit_masked(const Expr& e, Value* condition) {
  if (!reads_memory(e)) return spread(emit(e));
  const Lanes outer = lanes_;
  lanes_.mask = outer.mask == nullptr ? condition : ir_.CreateAnd(outer.mask, condition);
  Value* value = emit_choice(
      ir_.CreateOrReduce(lanes_.mask), [&] { return emit(e); },
      [&] { return llvm::Constant::getNullValue(register_type(ir_, e.type())); });
  lanes_ = outer;
  return spread(value);
}

Value* ExprEmitter::emit_choice(Value* condition, const std::function<Value*()>& then,
                                const std::function<Value*()>& otherwise) {
  std::array<Value*, 2> sides{};
  const auto dominating = emitted_;
  const auto side = [&](size_t i, const std::function<Value*()>& make) {
    sides[i] = make();
    emitted_ = dominating;
  };
  const auto ends = emit_branch(condition, [&] { side(0, then); }, [&] { side(1, otherwise); });
  for (size_t i = 0; i < 2; ++i) {
    llvm::IRBuilder<> at_end(ends[i]->getTerminator());
    sides[i] = spread_like(at_end, sides[i], sides[1 - i]);
  }
  llvm::PHINode* chosen = ir_.CreatePHI(sides[0]->getType(), 2);
  for (size_t i = 0; i < 2; ++i) chosen->addIncoming(sides[i], ends[i]);
  return chosen;
}

void ExprEmitter::emit_loop(Value* begin, Value* end, const std::function<void(Value*)>& body) {
  llvm::BasicBlock* before = ir_.GetInsertBlock();
  auto* top = llvm::BasicBlock::Create(ir_.getContext(), "loop", before->getParent());
  auto* after = llvm::BasicBlock::Create(ir_.getContext(), "done", before->getParent());
  ir_.CreateCondBr(ir_.CreateICmpSLT(begin, end), top, after);
  ir_.SetInsertPoint(top);
  llvm::PHINode* counter = ir_.CreatePHI(ir_.getInt64Ty(), 2);
  counter->addIncoming(begin, before);
  body(counter);
  Value* next = ir_.CreateNSWAdd(counter, ir_.getInt64(1));
  counter->addIncoming(next, ir_.GetInsertBlock());
  ir_.CreateCondBr(ir_.CreateICmpSLT(next, end), top, after);
  ir_.SetInsertPoint(after);
}

std::array<llvm::BasicBlock*, 2> ExprEmitter::emit_branch(Value* condition,
                                                          const std::function<void()>& then,
                                                          const std::function<void()>& otherwise) {
  const auto block = [&](const char* name) {
    return llvm::BasicBlock::Create(ir_.getContext(), name, ir_.GetInsertBlock()->getParent());
  };
  std::array sides{block("then"), block("else")};
  llvm::BasicBlock* after = block("joined");
  ir_.CreateCondBr(condition, sides[0], sides[1]);
  for (size_t i = 0; i < 2; ++i) {
    ir_.SetInsertPoint(sides[i]);
    (i == 0 ? then : otherwise)();
    sides[i] = ir_.GetInsertBlock();
    ir_.CreateBr(after);
  }
  ir_.SetInsertPoint(after);
  return sides;
}

}  // namespace flambeau
