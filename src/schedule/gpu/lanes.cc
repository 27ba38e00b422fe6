#include "schedule/gpu/lanes.h"

#include "loops/reduction.h"

namespace flambeau::gpu {
namespace {

/// The most values that a thread reads from shared memory in one round.
constexpr int64_t kLargestRadix = 16;

}  // namespace

ThreadId launch(Writer& w, const Expr& blocks, int64_t threads) {
  return {w.tasks({blocks}, 0)[0], w.threads(threads)};
}

Lanes::Lanes(const Context& context, Expr thread, int64_t lanes, int64_t stride)
    : w_(context.w),
      has_warps_(context.target.has_warps()),
      thread_(std::move(thread)),
      lanes_(lanes),
      stride_(stride) {}

const Array& Lanes::exchange(DType type, int64_t count) {
  const std::pair key(type, count);
  if (!exchanges_.contains(key)) exchanges_.emplace(key, w_.shared("exchange", type, count));
  return exchanges_.at(key);
}

// A butterfly. After each round, a thread has the total of `radix` times as many lanes as before.
void Lanes::combine_in_rounds(Combiner combiner, const Array& values, int64_t count,
                              const std::optional<Expr>& earlier) {
  const int64_t threads = thread_.extent()->value;
  for (int64_t done = 1, radix = 0; done < lanes_; done *= radix) {
    const int64_t distance = done * stride_;
    const bool is_in_warp = has_warps_ && distance < kWarpLanes;
    radix = is_in_warp ? 2 : std::min(lanes_ / done, kLargestRadix);
    const Expr place = thread_ / distance % radix;
    if (is_in_warp) {
      w_.loop("i", count, [&](const Expr& i) {
        const Expr other = w_.shuffle(values[i], distance);
        if (earlier) {
          w_.store(*earlier, select(eq(place, 1), combine(combiner, other, *earlier), *earlier));
        }
        w_.store(values[i], combine(combiner, values[i], other));
      });
      continue;
    }
    const Array& shared = exchange(values.memory.type(), count * threads);
    const auto of_first = [&](const Expr& places, const Expr& i) {
      const Expr all = reduce_over(combiner, {places}, [&](const Index& k) {
        return shared[i * threads + thread_ + (k[0] - place) * distance];
      });
      return lower_reductions(w_, all, Reductions::Serial);
    };
    w_.loop("i", count, [&](const Expr& i) { w_.store(shared[i * threads + thread_], values[i]); });
    w_.barrier();
    if (earlier) w_.store(*earlier, combine(combiner, of_first(place, 0), *earlier));
    w_.loop("i", count, [&](const Expr& i) { w_.store(values[i], of_first(radix, i)); });
    w_.barrier();
  }
}

void Lanes::combine_each(Combiner combiner, const Array& values, int64_t count) {
  combine_in_rounds(combiner, values, count, std::nullopt);
}

Expr Lanes::combine_all(Combiner combiner, const Expr& partial) {
  const Expr total = w_.cell("all", partial);
  combine_each(combiner, {total.arg(0)}, 1);
  return w_.let("all", total);
}

Expr Lanes::combine_earlier(Combiner combiner, const Expr& partial) {
  const Expr earlier = w_.cell("earlier", identity(combiner, partial.type()));
  combine_in_rounds(combiner, {w_.cell("all", partial).arg(0)}, 1, earlier);
  return w_.let("earlier", earlier);
}

}  // namespace flambeau::gpu
