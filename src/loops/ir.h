// Loop IR: statements over flat buffers. See docs/ir.md.
#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "expr/expr.h"

namespace flambeau {

struct Stmt;
using Block = std::vector<Stmt>;

/// Runs `body` for each value of `counter`. With `lanes` set, the iterations are the lanes of one
/// vector: there are at most that many, they advance in step, and each has its own copy of what
/// the body allocates. Loops, branches and local indices inside must be the same for every lane.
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

/// Waits for all threads of the block, whose stores to shared memory and scratch can then be read.
/// They must all reach it.
struct Barrier {};

/// The threads that go in step on a GPU, if its target has warps.
inline constexpr int64_t kWarpLanes = 32;

/// Binds `name` to the `value` of the thread whose number is ours XOR `mask`, in the same warp.
struct Shuffle {
  Expr name, value;
  int64_t mask;
};

/// A warp adds the product of two matrices, of 16 rows and of 8 columns, to float32 sums. They are
/// 8 words deep, and a word is an int32 that holds `factors`. Lane 4g + t gives
///   left    the word t of the rows g and g + 8, and then their word t + 4
///   right   the words t and t + 4 of the column g
///   sums    the columns 2t and 2t + 1 of the row g, and then of the row g + 8. They are Loads
struct Mma {
  DType factors;
  Exprs sums, left, right;
};

/// Copies `count` elements by one load or store of 4, 8 or 16 bytes, between a GPU thread's own
/// array and other memory. The offset in that must be a multiple of the count. Both are Loads.
struct WideCopy {
  Expr to, from;
  int64_t count;
};

struct Stmt {
  std::variant<For, If, Let, Allocate, Store, Prefetch, Barrier, Shuffle, Mma, WideCopy> node;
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
  Exprs scalars;  ///< The symbols that it mentions.
  std::vector<Scratch> scratch;
  Expr task;
  Expr work;  ///< Roughly, the operations in the whole launch; small launches stay on one thread.
  Block body;
  /// On a GPU a task is a block of threads, which run `body` at once, one for each value of this.
  Expr thread = counter("thread", 1);
  std::vector<Allocate> shared = {};  ///< What they have in common.

  int64_t threads() const { return thread.extent()->value; }
};

/// A symbol for the threads that the model runs on. It may decide how a result is cut into tasks,
/// but never the order of a sum.
const Expr& thread_count();

/// Where each scratch buffer starts, in bytes, and then their total size.
Exprs scratch_offsets(const Kernel& kernel);

/// Throws an Error if a name is unbound or a rule above is broken.
void verify(const Kernel& kernel);

/// Sets `scalars` to the symbols that the kernel mentions.
void collect_scalars(Kernel& kernel);

std::string print(const Kernel& kernel);
Kernel parse_kernel(std::string_view text);

}  // namespace flambeau
