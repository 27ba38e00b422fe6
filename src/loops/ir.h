// Loop IR: statements over flat buffers. See docs/ir.md.
#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "base/containers.h"
#include "expr/expr.h"

namespace flambeau {

struct Stmt;
using Block = std::vector<Stmt>;

/// Runs `body` for each value of `counter`. If `lanes` is not zero, the iterations are the lanes of
/// one vector: there are at most `lanes` of them, they run in lockstep, and each has its own copy
/// of what the body allocates. Loops, branches and local indices inside must be the same for every
/// lane.
struct For {
  Expr counter;
  int64_t lanes = 0;
  Block body;
};

struct If {
  Expr condition;
  Block then, otherwise;
};

/// Let and Allocate bind their names for the rest of the block.
struct Let {
  Expr name, value;
};

/// Uninitialised stack memory. It becomes registers where every index is a constant.
struct Allocate {
  Expr memory;
  int64_t count;
};

/// `element` is a Load.
struct Store {
  Expr element, value;
};

/// A hint that `element` will be read. It may lie outside its buffer.
struct Prefetch {
  Expr element;
};

/// Waits for all threads of the block, after which their stores to shared memory and scratch are
/// visible. Every thread must reach the barrier.
struct Barrier {};

/// The threads in a warp, on GPU targets that have warps.
inline constexpr int64_t kWarpLanes = 32;

/// Binds `name` to `value` from the thread in this warp whose number is this thread's XOR `mask`.
struct Shuffle {
  Expr name, value;
  int64_t mask;
};

/// A warp-level matrix multiply-add: a left matrix of 16 rows times a right one of 8 columns, added
/// to float32 sums. K is 8 words, each an int32 packed with elements of type `factors`.
/// Lane 4g + t supplies:
///   left    word t of rows g and g + 8, and then word t + 4 of the same rows
///   right   words t and t + 4 of column g
///   sums    columns 2t and 2t + 1 of row g, and then of row g + 8, as Loads
struct Mma {
  DType factors;
  Exprs sums, left, right;
};

/// Copies `count` elements with one load or store of 4, 8 or 16 bytes, between a GPU thread's
/// private array and other memory. The offset into the other memory must be a multiple of `count`.
/// `to` and `from` are Loads.
struct WideCopy {
  Expr to, from;
  int64_t count;
};

/// One AMX instruction, by LLVM's name for it. Its operands are tile registers, then perhaps a Load
/// that gives an address, and then perhaps the bytes between the rows that start there.
struct Amx {
  std::string intrinsic;
  Ints registers = {};
  Exprs memory = {};
};

struct Stmt {
  std::variant<For, If, Let, Allocate, Store, Prefetch, Barrier, Shuffle, Mma, WideCopy, Amx> node;
};

/// Uninitialised memory that each running task has to itself. A block's threads share it.
struct Scratch {
  Expr memory, count;
};

/// What one launch runs: `body`, once for each value of the counter `task`, in any order and on
/// any thread. No two buffers overlap, unless both are only read.
struct Kernel {
  std::string name;
  Exprs buffers;
  Exprs scalars;  ///< The symbols that the kernel uses.
  std::vector<Scratch> scratch;
  Expr task;
  Expr work;  ///< Roughly, the operations in the whole launch; small launches stay on one thread.
  Block body;
  /// On a GPU a task is a block of threads, which run `body` concurrently. This is the thread
  /// index.
  Expr thread = counter("thread", 1);
  std::vector<Allocate> shared = {};  ///< The block's shared memory.

  int64_t threads() const { return thread.extent()->value; }
};

/// A symbol for the number of threads that the model runs on. It may decide how a result is split
/// into tasks, but never the order of a sum.
const Expr& thread_count();

/// Where each scratch buffer starts, in bytes, and then their total size.
Exprs scratch_offsets(const Kernel& kernel);

/// Throws an Error if a counter or a buffer is unbound, or a rule above is broken. Returns the
/// other variables that nothing binds, which must be the kernel's `scalars`.
Exprs verify(const Kernel& kernel);

std::string print(const Kernel& kernel);

}  // namespace flambeau
