// The threads of a block that work on one row together, in grid-stride loops.
#pragma once

#include "schedule/gpu/lanes.h"

namespace flambeau::gpu {

/// `least` rounded up to a power of two, and capped at the threads in a block.
int64_t lanes_for(int64_t least);

struct GroupShape {
  int64_t lanes = 1;  ///< The threads of one thread group: a power of two.
  /// Whether neighbouring threads take neighbouring rows, and not neighbouring lanes of one row.
  bool across_rows = false;
  int64_t threads = kBlockThreads;  ///< Of the block.

  /// The layout in which neighbouring threads read neighbouring memory. `rows` are the counters for
  /// the rows of `value`, and each row has `columns` results.
  static GroupShape choose(const Expr& value, const Exprs& rows, const Expr& columns = 1);

  int64_t rows_in_block() const { return threads / lanes; }
  Expr blocks(const Shape& rows) const { return ceil_div(element_count(rows), rows_in_block()); }
};

/// The last block may have thread groups to spare. They repeat the last row, so that every thread
/// reaches every barrier, and must store nothing.
class ThreadGroup : public Lanes {
 public:
  ThreadGroup(const Context& context, const ThreadId& id, const Shape& rows, GroupShape layout);
  /// For a kernel that consists only of these thread groups: this also declares its blocks.
  ThreadGroup(const Context& context, const Shape& rows, GroupShape layout)
      : ThreadGroup(context, launch(context.w, layout.blocks(rows), layout.threads), rows, layout) {
  }

  const Index& row() const { return row_; }
  const Expr& has_row() const { return has_row_; }
  /// The index of the group's row within its block.
  const Expr& local_row() const { return local_row_; }

  /// How many of `count` positions a lane should take at once, to read `e` by wide loads.
  int64_t neighbours_for(const Expr& e, const Expr& count) const;
  /// Deals the positions below `count` out to the lanes in turn, `neighbours` consecutive ones at a
  /// time.
  void stride_loop(const Expr& count, int64_t neighbours, const Writer::LoopBody& body) const;
  /// How many positions `stride_loop` gives this lane.
  Expr share_of(const Expr& count, int64_t neighbours) const {
    return ceil_div(count / neighbours - lane(), lanes()) * neighbours;
  }

 private:
  const Target& target_;
  GroupShape layout_;
  Expr local_row_, has_row_;
  Index row_;
};

}  // namespace flambeau::gpu
