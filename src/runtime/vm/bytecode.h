// What the VM's instructions compute, for the VM and for whatever predicts what it will do.
#pragma once

#include "abi/container.h"
#include "base/error.h"

namespace flambeau {

/// Bounds-checked indexing, for code that reads an untrusted header.
template <class Items>
auto& item(Items& items, int64_t position) {
  if (position < 0 || position >= std::ssize(items)) throw FormatError("the bytecode is malformed");
  return items[position];
}

/// Whether the instruction writes its register `a`.
bool sets_register(stored::Opcode opcode);

/// For the opcodes from Add to Equal. Throws an InputError if the result does not fit.
int64_t calculate(stored::Opcode opcode, int64_t x, int64_t y);

/// How many tasks run at once. On the CPU, that is a number of threads in proportion to the work.
/// On a GPU, it is the number of blocks in one grid.
int64_t workers_for(bool is_gpu, int threads, int64_t work, int64_t scratch_bytes);

}  // namespace flambeau
