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
#include "expr/traverse.h"
#include "loops/reduction.h"
#include "schedule/axes.h"
#include "schedule/cpu/generators.h"

namespace flambeau {
namespace {

constexpr int64_t kPointwiseLanes = 16;
constexpr int64_t kPointwiseBlock = 2048;  ///< The elements of the last axis in one task.
/// Wider, so that several accumulators hide the latency of each.
constexpr int64_t kAcrossLanes = 32;
constexpr int64_t kAcrossBlock = 128;
/// A task takes whole inner axes until it has this many elements.
constexpr int64_t kSmallestTask = 256;

class NestWriter {
 public:
  NestWriter(Writer& w, const Tensor& value, const Array& out) : w_(w), out_(out) {
    const Index index = mapped(value.shape(), [&](const Expr& n) {
      return n.is(1) ? 0 : axes_.counters.emplace_back(counter("i", n));
    });
    axes_.exprs = {flatten(index, value.shape()), value(index)};
    axes_ = split_and_coalesce(axes_);
    reductions_ = nodes_of(axes_.exprs[1], Kind::Reduce);
    put_cheapest_axis_last();
    for (const Expr& k : axes_.counters) {
      const auto needs = [&](const Expr& reduction) { return depends_on(reduction, k); };
      (std::ranges::any_of(reductions_, needs) ? rows_ : columns_).push_back(k);
    }
  }

  void write() {
    if (reductions_.empty() && !columns_.empty()) {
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

  /// A reduction reads more than it writes, so the lanes follow its operands if they cannot follow
  /// both.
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

  /// This sets the order of the sums, so it goes by the ranges of sizes and never by their hints.
  bool prefers_across() const {
    if (rows_.empty() || rows_.back() != axes_.counters.back()) return false;
    const Expr& last = rows_.back();
    if (!can_vectorise(axes_.exprs[1], last)) return false;
    for (const Expr& reduction : reductions_) {
      for (const Expr& k : part(reduction.args(), 1)) {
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

  /// `exprs` are the offset and the value of an element, over `columns`.
  void write_columns(const Exprs& columns, Exprs exprs) {
    exprs[1] = lower_reductions(w_, exprs[1], Reductions::Vectorised);
    if (columns.empty()) return w_.store(out_[exprs[0]], exprs[1]);
    const Expr& k = columns[0];
    const auto rest = [&](const Expr& i) {
      write_columns(part(columns, 1), bind(exprs, {k}, {i}));
    };
    if (columns.size() > 1 || w_.in_vector()) return w_.loop("i", k.extent(), rest);
    w_.vector_loop(k.extent(), kPointwiseLanes,
                   [&](const Expr& first, const Expr& lane) { rest(first + lane); });
  }

  Expr work() const {
    constexpr int64_t kCallCost = 16;
    const Expr& value = axes_.exprs[1];
    const int64_t cost = 1 + std::ssize(nodes_of(value, Kind::Load)) +
                         kCallCost * std::ssize(nodes_of(value, Kind::Call));
    Expr count = element_count(axes_.extents());
    for (const Expr& reduction : reductions_) {
      const Expr terms = element_count(extents_of(part(reduction.args(), 1)));
      if (w_.can_evaluate(terms) && nodes_of(terms, Kind::Load).empty()) {
        count = count + element_count(extents_of(rows_)) * terms;
      }
    }
    return count * cost;
  }

  Writer& w_;
  const Array& out_;
  Axes axes_;
  Exprs reductions_, rows_, columns_;
};

}  // namespace

void write_nest(Writer& w, const Tensor& value, const Array& out) {
  NestWriter(w, value, out).write();
}

}  // namespace flambeau
