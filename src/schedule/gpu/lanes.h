// A launch's threads, and how some of them combine their values: by shuffles within a warp, and
// through shared memory beyond one.
#pragma once

#include <map>

#include "base/target.h"
#include "loops/writer.h"
#include "schedule/knobs.h"

namespace flambeau::gpu {

/// The most in a block.
inline constexpr int64_t kBlockThreads = 256;

/// What every generator works with.
struct Context {
  Writer& w;
  const Target& target;
  Knobs& knobs;
};

/// Where a thread stands in its launch.
struct ThreadId {
  Expr block, thread;

  int64_t threads() const { return thread.extent()->value; }
};

/// Declares the kernel's blocks and their threads.
ThreadId launch(Writer& w, const Expr& blocks, int64_t threads);

/// Each thread of a block is a lane of one set of `lanes`, whose threads are `stride` apart. Both
/// are powers of two. All threads of the block must make each call that combines.
class Lanes {
 public:
  Lanes(const Context& context, Expr thread, int64_t lanes, int64_t stride = 1);

  Writer& writer() const { return w_; }
  int64_t lanes() const { return lanes_; }
  Expr lane() const { return thread_ / stride_ % lanes_; }

  /// Replaces each of a thread's first `count` values with its combination over all lanes.
  void combine_each(Combiner combiner, const Array& values, int64_t count);
  /// Combines the `partial` of every lane, or of those before this one.
  Expr combine_all(Combiner combiner, const Expr& partial);
  Expr combine_earlier(Combiner combiner, const Expr& partial);

 private:
  /// With a cell for `earlier`, there is one value.
  void combine_in_rounds(Combiner combiner, const Array& values, int64_t count,
                         const std::optional<Expr>& earlier);
  const Array& exchange(DType type, int64_t count);

  Writer& w_;
  bool has_warps_;
  Expr thread_;
  int64_t lanes_, stride_;
  std::map<std::pair<DType, int64_t>, Array> exchanges_;
};

}  // namespace flambeau::gpu
