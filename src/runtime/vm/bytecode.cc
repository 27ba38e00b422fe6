#include "runtime/vm/bytecode.h"

#include "base/arithmetic.h"
#include "base/containers.h"
#include "base/error.h"

namespace flambeau {

using stored::Opcode;

bool sets_register(Opcode opcode) {
  using enum Opcode;
  return contains(
      std::array{Add, Multiply, Divide, Remainder, Minimum, Maximum, Less, Equal, Move, Read},
      opcode);
}

int64_t calculate(Opcode opcode, int64_t x, int64_t y) {
  int64_t result = 0;
  switch (opcode) {
    case Opcode::Add:
      if (!__builtin_add_overflow(x, y, &result)) return result;
      break;
    case Opcode::Multiply:
      if (!__builtin_mul_overflow(x, y, &result)) return result;
      break;
    case Opcode::Divide: return floor_div(x, y);
    case Opcode::Remainder: return floor_mod(x, y);
    case Opcode::Minimum: return std::min(x, y);
    case Opcode::Maximum: return std::max(x, y);
    case Opcode::Less: return x < y ? 1 : 0;
    case Opcode::Equal: return x == y ? 1 : 0;
    default:
      throw FormatError("the model has an instruction that this release lacks; upgrade Flambeau");
  }
  throw InputError("a size that follows from these inputs does not fit in 64 bits");
}

int64_t workers_for(bool is_gpu, int threads, int64_t work, int64_t scratch_bytes) {
  // With fewer operations than this for each worker, starting one costs more than it saves.
  constexpr int64_t kLeastWorkForWorker = 12'000;
  constexpr int64_t kLargestGrid = 1 << 22, kMostScratchBytes = 1 << 28;
  if (!is_gpu) return std::clamp<int64_t>(work / kLeastWorkForWorker, 1, threads);
  return std::clamp<int64_t>(kMostScratchBytes / std::max<int64_t>(scratch_bytes, 1), 1,
                             kLargestGrid);
}

}  // namespace flambeau
