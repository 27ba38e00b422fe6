// Sorting and selection, by a bottom-up merge sort that keeps ties in their order.
//   a thread group for each row, which is in shared memory if it fits
//     for each level               the runs double in length
//       each thread                finds where its few results start, by a binary search along the
//                                  merge path, and merges them
// A sorted run is cut off after the last rank that is wanted, so the levels of a top-k soon shrink.
#include <bit>

#include "schedule/gpu/generators.h"
#include "schedule/gpu/thread_group.h"

namespace flambeau::gpu {
namespace {

/// How many results a thread merges after each search, for rows in shared memory and in global
/// memory.
constexpr int64_t kShortStretch = 4, kLongStretch = 16;
constexpr int64_t kLongestSharedRow = kShortStretch * kBlockThreads;
constexpr int64_t kMostLevels = 48;

class SortWriter {
 public:
  SortWriter(const Argsort& op, const Context& context, const Tensors& in)
      : op_(op),
        w_(context.w),
        x_(widen(in[0])),
        length_(x_.size(op.axis)),
        fixed_(length_.as_int().value_or(INT64_MAX)),
        stretch_(fixed_ <= kLongestSharedRow ? kShortStretch : kLongStretch),
        layout_{lanes_for(1 + (fixed_ - 1) / stretch_)},
        group_(context, without(x_.shape(), op.axis), layout_),
        keys_(two_rows("keys", x_.dtype())),
        positions_(two_rows("positions", proved(length_ <= INT32_MAX) ? DType::I32 : DType::I64)),
        ranks_(op.wanted(in, group_.row())) {
    ranks_.first = w_.let("first", ranks_.first);
  }

  void write(const Array& out) {
    group_.stride_loop(length_, 1, [&](const Expr& k) {
      w_.store(keys_[k], x_(inserted(group_.row(), op_.axis, k)));
      w_.store(positions_[k], cast(positions_.memory.type(), k));
    });
    w_.barrier();
    const Expr side =
        w_.cell("side", 0);  // The offset of the current copy of the row: 0 or `length_`.
    const int64_t levels = std::min<int64_t>(std::bit_width<uint64_t>(fixed_), kMostLevels);
    w_.loop("level", levels, [&](const Expr& level) {
      const Expr width = w_.let("width", max(Expr(1) << level, 1));
      w_.branch(width < length_, [&] {
        merge_level(level, width, w_.let("from", side));
        w_.store(side, length_ - side);
        w_.barrier();
      });
    });
    const Shape shape = with(x_.shape(), op_.axis, ranks_.count);
    w_.branch(group_.has_row(), [&] {
      group_.stride_loop(ranks_.count, 1, [&](const Expr& k) {
        w_.store(out[flatten(inserted(group_.row(), op_.axis, k), shape)],
                 cast(DType::I64, positions_[side + ranks_.first + k]));
      });
    });
  }

 private:
  /// Room for two copies of the row. Each level merges from one copy into the other.
  Array two_rows(const std::string& name, DType type) {
    const Expr count = max(2 * length_ * layout_.rows_in_block(), 1);
    const Array all = fixed_ <= kLongestSharedRow ? w_.shared(name, type, count->value)
                                                  : w_.scratch(name, type, count);
    return {all.memory, 2 * length_ * group_.local_row()};
  }

  void merge_level(const Expr& level, const Expr& width, const Expr& from) {
    const Expr wanted = ranks_.first + ranks_.count, kept = min(width, wanted);
    const Expr stretches = w_.let("stretches", max(ceil_div(min(2 * width, wanted), stretch_), 1));
    group_.stride_loop(ceil_div(length_, 2 * width) * stretches, 1, [&](const Expr& item) {
      const Expr begin = w_.let("begin", item / stretches * 2 * width);
      const Range left{from + begin, w_.let("left", min(kept, length_ - begin))};
      const Range right{left.first + width,
                        w_.let("right", clamp(length_ - begin - width, 0, kept))};
      const Expr skipped = w_.let("skipped", item % stretches * stretch_);
      const Expr count = min(min(left.count + right.count, wanted) - skipped, stretch_);
      const Expr to = length_ - from + begin + skipped;
      w_.branch(count > 0, [&] {
        const Expr of_left = search(level + 1, left, right, skipped);
        merge({left.first + of_left, left.count - of_left},
              {right.first + skipped - of_left, right.count - skipped + of_left}, {to, count});
      });
    });
  }

  /// How many of the first `count` results come from the left run.
  Expr search(const Expr& steps, const Range& left, const Range& right, const Expr& count) {
    const Expr low = w_.cell("low", max(count - right.count, 0));
    const Expr high = w_.cell("high", min(count, left.count));
    w_.loop("step", steps, [&](const Expr& /*step*/) {
      w_.branch(low < high, [&] {
        const Expr middle = w_.let("middle", (low + high) / 2);
        w_.branch(
            op_.precedes(keys_[right.first + count - 1 - middle], keys_[left.first + middle]),
            [&] { w_.store(high, middle); }, [&] { w_.store(low, middle + 1); });
      });
    });
    return w_.let("found", low);
  }

  void merge(const Range& left, const Range& right, const Range& results) {
    const Expr of_left = w_.cell("of_left", 0);
    w_.loop("k", results.count, [&](const Expr& k) {
      const Expr a = left.first + of_left, b = right.first + k - of_left;
      const Expr has_right = k - of_left < right.count;
      const Expr takes_right = w_.let(
          "takes_right",
          guard(of_left < left.count && has_right, op_.precedes(keys_[b], keys_[a]), has_right));
      const Expr next = w_.let("next", select(takes_right, b, a));
      for (const Array& row : {keys_, positions_}) w_.store(row[results.first + k], row[next]);
      w_.store(of_left, of_left + cast(DType::Index, !takes_right));
    });
  }

  const Argsort& op_;
  Writer& w_;
  Tensor x_;
  Expr length_;
  int64_t fixed_;  ///< The length, or the highest int64 if it is dynamic.
  int64_t stretch_;
  GroupShape layout_;
  ThreadGroup group_;
  Array keys_, positions_;
  Range ranks_;
};

}  // namespace

void write_parallel(const Argsort& op, const Context& context, const Tensors& in,
                    const Arrays& out) {
  SortWriter(op, context, in).write(out[0]);
}

}  // namespace flambeau::gpu
