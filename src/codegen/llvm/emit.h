// Loop IR as LLVM IR.
//
// In a vector loop an LLVM value is a vector if it differs between lanes, and a scalar if not, so
// what is the same for every lane is computed once. Bools are i1 in registers and i8 in memory;
// half types are i16 everywhere.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include <unordered_map>

#include "base/target.h"
#include "loops/ir.h"

namespace flambeau {

/// Adds the kernel's exported function to the module.
void emit_kernel(llvm::Module& module, const Kernel& kernel, const Target& target);

llvm::Type* register_type(llvm::IRBuilder<>& ir, DType type);

/// `value` in every lane of `like`, if that is a vector and `value` is not.
llvm::Value* spread_like(llvm::IRBuilder<>& ir, llvm::Value* value, llvm::Value* like);

/// Any operation that is a function of its operands' values, and is not a call.
llvm::Value* emit_arithmetic(llvm::IRBuilder<>& ir, const Expr& e, std::vector<llvm::Value*> args);

/// Emits expressions and the memory accesses in them.
class ExprEmitter {
 public:
  /// The vector loop that is being emitted.
  struct Lanes {
    Expr counter;
    unsigned count = 0;
    llvm::Value* mask = nullptr;  ///< Null if all are active. At least one always is.
  };

  struct Memory {
    llvm::Value* address;
    int64_t stack_count = 0;  ///< The element count, if it is on the stack.
    bool per_lane = false;    ///< Each element is a whole vector.
  };

  ExprEmitter(llvm::IRBuilder<>& ir, const Target& target, llvm::Value* math_table)
      : ir_(ir), target_(target), math_table_(math_table) {}

  void bind(const Expr& variable, llvm::Value* value) { variables_[variable] = value; }
  void bind(const Expr& buffer, const Memory& memory) { buffers_.insert_or_assign(buffer, memory); }
  void allocate(const Expr& buffer, int64_t count);
  void set_lanes(const Lanes& lanes) { lanes_ = lanes; }

  /// Each of these starts a statement: nothing read for an earlier one is reused.
  llvm::Value* evaluate(const Expr& e);
  llvm::Value* address_of(const Expr& element);
  void store(const Expr& element, const Expr& value);

  /// Runs `body` for each counter value in [begin, end).
  void emit_loop(llvm::Value* begin, llvm::Value* end,
                 const std::function<void(llvm::Value*)>& body);
  /// Gives the blocks that the two sides end in, and leaves the builder where they meet.
  std::array<llvm::BasicBlock*, 2> emit_branch(llvm::Value* condition,
                                               const std::function<void()>& then,
                                               const std::function<void()>& otherwise);

 private:
  /// Where the lanes' elements are. The address is a vector if there is no stride.
  struct Access {
    llvm::Type* element;
    llvm::Value* address;
    llvm::Value* stride = nullptr;
    bool uniform = false, contiguous = false;
    bool overrun_is_safe = false;  ///< Inactive lanes may be read, and written back.
  };

  llvm::Value* emit(const Expr& e);
  llvm::Value* emit_load(const Expr& element);
  llvm::Value* emit_call(const Expr& e);
  llvm::Value* emit_library_call(const Expr& e);
  llvm::Value* emit_word(const Expr& e);
  llvm::Value* emit_dot(const Expr& e);
  llvm::Value* emit_instruction(const DotInstruction& instruction, const Expr& e);
  llvm::Value* emit_mul_high(const Expr& e);
  llvm::Value* emit_lookup(const Expr& e);
  llvm::Value* emit_guard(const Expr& e);
  llvm::Value* emit_masked(const Expr& e, llvm::Value* condition);
  llvm::Value* emit_choice(llvm::Value* condition, const std::function<llvm::Value*()>& then,
                           const std::function<llvm::Value*()>& otherwise);
  Access locate(const Expr& element);
  llvm::Value* lane_address(const Access& access, unsigned lane);
  llvm::Value* read(const Access& access);
  /// Reads by contiguous loads and a shuffle. Null unless the lanes' elements are close together,
  /// at constant offsets.
  llvm::Value* read_by_shuffle(const Expr& element);
  llvm::Value* spread(llvm::Value* value);
  llvm::Type* memory_type(DType type);
  llvm::Value* stack(llvm::Type* type, int64_t count);

  llvm::IRBuilder<>& ir_;
  const Target& target_;
  llvm::Value* math_table_;
  Lanes lanes_;
  std::unordered_map<Expr, llvm::Value*> variables_, emitted_;
  std::unordered_map<Expr, Memory> buffers_;
};

}  // namespace flambeau
