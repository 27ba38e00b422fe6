// The generator for any formula: pointwise maps, gathers, reductions, norms and pools. The axes
// that its reductions depend on are its rows, and the rest its columns. It writes one of two nests,
// whichever reads memory in order.
//
// Vectors along the reductions, as for a softmax over the last axis:
//   parallel for each row
//     each reduction, once               vectorised
//     for each column                    vectorised
//
// Vectors across the last axis, as for a pointwise map or a sum over the first axis:
//   parallel for each outer index, and each block of the last axis
//     for each vector of the block
//       each lane's own reductions, and its element
#include <ranges>
#include "expr/polynomial.h"
#include "expr/traverse.h"
#include "loops/reduction.h"
#include "schedule/axes.h"
#include "schedule/cpu/generators.h"
#include "schedule/cpu/transposes.h"

namespace flambeau {
namespace {

constexpr int64_t kPointwiseLanes = 16;
constexpr int64_t kPointwiseBlock = 2048;  ///< The elements of the last axis in one task.
/// Wider, so that several accumulators hide the latency of each.
constexpr int64_t kAcrossLanes = 32;
constexpr int64_t kAcrossBlock = 128;
/// A task takes whole inner axes until it has this many elements.
constexpr int64_t kSmallestTask = 256;

/// The most ranges that `write_runs` cuts an axis into. Each range has its own copy of the formula.
constexpr int64_t kMostRuns = 64;

/// A place along an axis where a comparison changes, as between the parts of a concatenation.
struct Border {
  Expr test, position;
  bool holds_before;
};

std::optional<Border> border_of(const Expr& test, const Expr& k) {
  if (test.kind() == Kind::And || test.kind() == Kind::Not) {
    const std::optional<Border> first = border_of(test.arg(0), k);
    return first ? first : border_of(test.args().back(), k);
  }
  if ((test.kind() != Kind::Lt && test.kind() != Kind::Le) || test.arg(0).type() != DType::Index) {
    return std::nullopt;
  }
  const Expr excess =
      test.arg(0) - test.arg(1) - (test.kind() == Kind::Le ? 1 : 0);  // Negative where it holds.
  if (!nodes_of(excess, Kind::Load).empty()) return std::nullopt;
  const std::optional<Expr> stride = stride_along(excess, k);
  if (stride == Expr(1)) return Border{test, k - excess, true};
  if (stride == Expr(-1)) return Border{test, k + excess + 1, false};
  return std::nullopt;
}

/// The border of the outermost guard that has one. A short axis is not worth cutting.
std::optional<Border> border_in(const Expr& value, const Expr& k) {
  if (guess(k.extent()) <= 2 * kPointwiseLanes) return std::nullopt;
  const Exprs guards = nodes_of(value, Kind::Guard);
  for (const Expr& each : std::views::reverse(guards)) {
    if (std::optional<Border> border = border_of(each.arg(0), k)) return border;
  }
  return std::nullopt;
}

class NestWriter {
 public:
  NestWriter(Writer& w, const Tensor& value, const Stores& out) : w_(w), out_(out) {
    const Index index = mapped(value.shape(), [&](const Expr& n) {
      return n.is(1) ? 0 : axes_.counters.emplace_back(counter("i", n));
    });
    axes_.exprs = {flatten(index, value.shape()), value(index)};
    axes_ = split_and_coalesce(axes_);
    reductions_ = nodes_of(axes_.exprs[1], Kind::Reduce);
    put_cheapest_axis_last();
    if (reductions_.empty()) take_pairs_as_one_axis();
    for (const Expr& k : axes_.counters) {
      const auto needs = [&](const Expr& reduction) { return depends_on(reduction, k); };
      (std::ranges::any_of(reductions_, needs) ? rows_ : columns_).push_back(k);
    }
  }

  void write() {
    if (reductions_.empty() && !columns_.empty()) {
      if (try_transposing(w_, axes_, out_, work())) return;
      write_across(without(columns_, std::ssize(columns_) - 1), {}, kPointwiseLanes,
                   kPointwiseBlock);
    } else if (prefers_across()) {
      write_across(without(rows_, std::ssize(rows_) - 1), columns_, kAcrossLanes, kAcrossBlock);
    } else {
      write_columns(columns_, bind(axes_.exprs, rows_, w_.tasks(extents_of(rows_), work())));
    }
  }

 private:
  static Exprs bind(const Exprs& exprs, const Exprs& counters, const Index& values) {
    return Axes{counters, exprs}.at(values);
  }

  /// A reduction reads more than it writes. So if no axis is contiguous in both its operands and
  /// its result, the axis that suits the operands is vectorised.
  void put_cheapest_axis_last() {
    const auto cost = [&](const Expr& k) {
      int64_t scattered = 0;
      for (const Expr& reduction : reductions_) {
        if (!depends_on(reduction, k)) return INT64_MAX;
        scattered += scattered_loads(reduction, k);
      }
      return scattered;
    };
    Exprs& counters = axes_.counters;
    if (counters.empty() || cost(counters.back()) == INT64_MAX) return;
    const auto cheapest = std::ranges::min_element(counters, {}, cost);
    if (cost(*cheapest) < cost(counters.back())) {
      std::rotate(cheapest, cheapest + 1, counters.end());
    }
  }

  /// A last axis of two, such as the parts of complex numbers, would leave most lanes idle. Where
  /// the pairs read neighbouring elements, a shuffle gives a whole vector of them.
  void take_pairs_as_one_axis() {
    const int64_t last = std::ssize(axes_.counters) - 1;
    if (last < 1 || !axes_.counters[last].extent().is(2)) return;
    const Expr pair = axes_.counters[last - 1], side = axes_.counters[last];
    const auto is_near = [&](const Expr& load) {
      return std::ranges::all_of(Exprs{pair, side}, [&](const Expr& k) {
        const std::optional<Expr> stride = stride_along(load.arg(1), k);
        return stride && proved(0 <= *stride && *stride <= 2);
      });
    };
    if (!std::ranges::all_of(nodes_of(axes_.exprs[1], Kind::Load), is_near)) return;
    axes_ = axes_.with_last_two_merged();
  }

  /// This choice sets the order of the sums, so it depends on the ranges of dynamic sizes, and
  /// never on their example values.
  bool prefers_across() const {
    if (rows_.empty() || rows_.back() != axes_.counters.back()) return false;
    const Expr& last = rows_.back();
    if (!can_vectorise(axes_.exprs[1], last)) return false;
    for (const Expr& reduction : reductions_) {
      for (const Expr& k : counters_of(reduction)) {
        const auto waste = [&](const Expr& along) {
          return std::pair(scattered_loads(reduction, along),
                           -std::min(along.extent()->range.hi, kPointwiseLanes));
        };
        if (!proved(k.extent() < kPointwiseLanes / 2) && waste(k) < waste(last)) return false;
      }
    }
    return true;
  }

  /// Each lane computes elements of its own, with the last axis across the lanes.
  void write_across(Exprs outer, const Exprs& inside_lane, int64_t lanes, int64_t block) {
    const Expr& last = axes_.counters.back();
    const Expr& length = last.extent();
    const bool blocked = !proved(length <= block);
    Exprs serial;
    while (!outer.empty() &&
           proved(length * element_count(extents_of(serial)) * outer.back().extent() <=
                  kSmallestTask)) {
      serial.insert(serial.begin(), outer.back());
      outer.pop_back();
    }
    const Index task =
        w_.tasks(joined(extents_of(outer), {blocked ? ceil_div(length, block) : 1}), work());
    const Exprs exprs = bind(axes_.exprs, outer, task);
    w_.loops(extents_of(serial), [&](const Index& i) {
      const Exprs row = bind(exprs, serial, i);
      if (reductions_.empty() && border_in(row[1], last)) {
        const Expr begin = task.back() * block;
        return write_runs(row, begin, blocked ? min(begin + block, length) : length, kMostRuns);
      }
      const auto vector = [&](const Expr& first, const Expr& count) {
        w_.vector(count, lanes, [&](const Expr& lane) {
          write_columns(inside_lane, bind(row, {last}, {first + lane}));
        });
      };
      const Expr whole = length / lanes, skipped = task.back() * (block / lanes);
      w_.loop("v", blocked ? min(whole - skipped, block / lanes) : whole,
              [&](const Expr& v) { vector((skipped + v) * lanes, lanes); });
      if ((length % lanes).is(0)) return;
      w_.branch(!blocked || eq(task.back(), whole / (block / lanes)),
                [&] { vector(whole * lanes, length % lanes); });
    });
  }

  /// Cuts [begin, end) of the last axis at each border, so that no vector tests which side it is
  /// on.
  void write_runs(const Exprs& row, const Expr& begin, const Expr& end, int64_t most) {
    const Expr& last = axes_.counters.back();
    if (proved(end <= begin)) return;
    if (const std::optional<Border> border = most > 1 ? border_in(row[1], last) : std::nullopt) {
      const auto side = [&](bool holds) {
        return with(row, 1, substitute(row[1], {{border->test, holds}}));
      };
      write_runs(side(border->holds_before), begin, min(end, border->position), most / 2);
      write_runs(side(!border->holds_before), max(begin, border->position), end, most / 2);
      return;
    }
    const Expr start = w_.let("start", begin);
    w_.vector_loop(w_.let("count", max(end - begin, 0)), kPointwiseLanes,
                   [&](const Expr& i) { write_columns({}, bind(row, {last}, {start + i})); });
  }

  /// `exprs` are the offset and the value of an element, over `columns`.
  void write_columns(const Exprs& columns, Exprs exprs) {
    exprs[1] = lower_reductions(w_, exprs[1], Reductions::Vectorised);
    if (columns.empty()) return out_(exprs[0], exprs[1]);
    const Expr& k = columns[0];
    const auto rest = [&](const Expr& i) {
      write_columns(part(columns, 1), bind(exprs, {k}, {i}));
    };
    if (columns.size() > 1 || w_.in_vector()) return w_.loop("i", k.extent(), rest);
    w_.vector_loop(k.extent(), kPointwiseLanes, rest);
  }

  Expr work() const {
    constexpr int64_t kCallCost = 16;
    const Expr& value = axes_.exprs[1];
    const int64_t cost = 1 + std::ssize(nodes_of(value, Kind::Load)) +
                         kCallCost * std::ssize(nodes_of(value, Kind::Call));
    Expr count = element_count(axes_.extents());
    for (const Expr& reduction : reductions_) {
      const Expr terms = element_count(extents_of(counters_of(reduction)));
      if (w_.can_evaluate(terms) && nodes_of(terms, Kind::Load).empty()) {
        count = count + element_count(extents_of(rows_)) * terms;
      }
    }
    return count * cost;
  }

  Writer& w_;
  const Stores& out_;
  Axes axes_;
  Exprs reductions_, rows_, columns_;
};

}  // namespace

void write_nest(Writer& w, const Tensor& value, const Stores& out) {
  NestWriter(w, value, out).write();
}

}  // namespace flambeau
