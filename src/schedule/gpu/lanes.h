// A launch's threads, and how some of them combine their values: by shuffles within a warp, and
// through shared memory beyond one.
#pragma once

#include <map>

#include "base/target.h"
#include "loops/writer.h"
#include "schedule/knobs.h"

namespace flambeau::gpu {

/// The most threads in a block.
inline constexpr int64_t kBlockThreads = 256;

/// What every generator works with.
struct Context {
  Writer& w;
  const Target& target;
  Knobs& knobs;
};

/// A thread's position in its launch.
struct ThreadId {
  Expr block, thread;
};

/// Declares the kernel's blocks and their threads.
ThreadId launch(Writer& w, const Expr& blocks, int64_t threads);

/// Divides a block's threads into sets of `lanes` threads that are `stride` apart; each thread is
/// one lane of its set. Both numbers are powers of two. Every thread of the block must reach each
/// call of a `combine_` method.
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
  /// If `earlier` is given, `count` must be one, and `earlier` receives the exclusive scan.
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
