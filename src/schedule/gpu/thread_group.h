// The threads of a block that work on one row together: grid-stride loops, and block reductions.
#pragma once

#include <map>

#include "loops/writer.h"

namespace flambeau::gpu {

inline constexpr int64_t kBlockThreads = 256;

/// Where a thread stands in its launch.
struct ThreadId {
  Expr block, thread;
};

/// Declares the kernel's blocks and their threads.
ThreadId launch(Writer& w, const Expr& blocks);

struct GroupShape {
  int64_t lanes = 1;  ///< The threads of one thread group: a power of two.
  /// Whether neighbouring threads take neighbouring rows, and not neighbouring lanes of one row.
  bool across_rows = false;

  /// The layout in which neighbouring threads read neighbouring memory, for a `value` with these
  /// counters for its rows, each of which then has `columns` results.
  static GroupShape choose(const Expr& value, const Exprs& rows, const Expr& columns = 1);

  int64_t rows_in_block() const { return kBlockThreads / lanes; }
  Expr blocks(const Shape& rows) const { return ceil_div(element_count(rows), rows_in_block()); }
};

/// The last block may have thread groups to spare. They repeat the last row, so that every thread
/// reaches every barrier, and must store nothing.
class ThreadGroup {
 public:
  ThreadGroup(Writer& w, const ThreadId& id, const Shape& rows, GroupShape layout);

  Writer& writer() const { return w_; }
  const Index& row() const { return row_; }
  const Expr& has_row() const { return has_row_; }
  const Expr& lane() const { return lane_; }
  int64_t lanes() const { return layout_.lanes; }

  /// Deals the positions below `count` out to the lanes in turn.
  void stride_loop(const Expr& count, const Writer::LoopBody& body) const;
  /// How many of them this lane gets.
  Expr iterations(const Expr& count) const { return ceil_div(count - lane_, lanes()); }

  /// Combines the `partial` of every lane, or of those before this one. All threads of the block
  /// must make the call.
  Expr combine_all(Combiner combiner, const Expr& partial);
  Expr combine_earlier(Combiner combiner, const Expr& partial);

 private:
  struct Exchange {
    Array lanes, runs;
  };

  /// Stores each lane's partial result, and then that of each group of neighbouring lanes.
  const Exchange& store_partials(Combiner combiner, const Expr& partial);
  Expr combine_run(Combiner combiner, const Array& from, const Expr& first,
                   const Expr& count) const;
  /// The thread that has this lane of our row.
  Expr thread_of(const Expr& lane) const;

  Writer& w_;
  GroupShape layout_;
  int64_t run_;  ///< Lanes in a group: about the square root of all.
  Expr lane_, local_row_, has_row_;
  Index row_;
  std::map<DType, Exchange> exchanges_;
};

}  // namespace flambeau::gpu
