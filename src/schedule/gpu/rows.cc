// The generator for any formula. The axes that its reductions depend on are its rows, and the rest
// are its columns.
//   a thread group for each row
//     each reduction             a grid-stride loop, and then a block reduction
//     for each column            a grid-stride loop
// Without reductions, a row is the few neighbours that one thread takes.
#include "expr/traverse.h"
#include "loops/reduction.h"
#include "schedule/axes.h"
#include "schedule/gpu/generators.h"
#include "schedule/gpu/reduction.h"
#include "schedule/gpu/wide_copies.h"

namespace flambeau::gpu {
namespace {

/// With this many times more columns than terms, repeating the reduction for each column is faster
/// than a few long rows.
constexpr int64_t kMostColumnsForATerm = 16;
/// A formula with more nodes is not memory-bound, so it is not worth unrolling.
constexpr size_t kLargestUnrolledFormula = 128;

class Rows {
 public:
  /// `destination` says, from an element's index, what its store will need to know.
  Rows(const Context& context, const Tensor& value,
       const std::function<Exprs(const Index&)>& destination)
      : context_(context) {
    Axes axes;
    const Index index = mapped(value.shape(), [&](const Expr& n) {
      return n.is(1) ? 0 : axes.counters.emplace_back(counter("i", n));
    });
    axes.exprs = joined(destination(index), {value(index)});
    axes = split_and_coalesce(axes);
    exprs_ = axes.exprs;
    if (nodes_of(exprs_.back(), Kind::Reduce).empty()) {
      cut_into_neighbours(axes.counters);
    } else {
      cut_by_reductions(axes.counters);
    }
    if (layout_.across_rows) return;  // Another block size would reorder the sums.
    Ints choices{64, 128, kBlockThreads};
    std::erase_if(choices, [&](int64_t threads) { return threads < layout_.lanes; });
    layout_.threads = context.knobs.choose("threads", kBlockThreads, choices);
  }

  using Store = std::function<void(const Exprs& destination, const Expr& element)>;
  void write(const Store& store) const {
    ThreadGroup group(context_, extents_of(rows_), layout_);
    Axes row{columns_, Axes{rows_, exprs_}.at(group.row())};
    const Expr columns = element_count(row.extents());
    const int64_t neighbours = group.neighbours_for(row.exprs.back(), columns);
    row.exprs.back() = reduce_together(group, row.exprs.back());
    context_.w.branch(group.has_row(), [&] {
      group.stride_loop(columns, neighbours, [&](const Expr& column) {
        const Exprs exprs = row.at(unflatten(column, row.extents()));
        store(without(exprs, std::ssize(exprs) - 1), exprs.back());
      });
    });
  }

 private:
  void cut_into_neighbours(const Exprs& counters) {
    rows_ = counters;
    if (rows_.empty() || nodes_of(exprs_.back()).size() > kLargestUnrolledFormula) return;
    const Expr last = rows_.back();
    const int64_t most = elements_in_load(context_.target, exprs_.back(), last.extent());
    const int64_t count =
        context_.knobs.choose("neighbours", most, most == 1 ? Ints() : Ints{1, most});
    if (count == 1) return;
    rows_.back() = counter("i", last.extent() / count);
    columns_ = {counter("i", count)};
    exprs_ = Axes{{last}, exprs_}.at({rows_.back() * count + columns_[0]});
  }

  void cut_by_reductions(const Exprs& counters) {
    const Exprs reductions = nodes_of(exprs_.back(), Kind::Reduce);
    int64_t terms = 0;
    for (const Expr& r : reductions) terms += guess(element_count(extents_of(counters_of(r))));
    for (const Expr& k : counters) {
      const auto needs = [&](const Expr& reduction) { return depends_on(reduction, k); };
      (std::ranges::any_of(reductions, needs) ? rows_ : columns_).push_back(k);
    }
    if (guess(element_count(extents_of(columns_))) >= kMostColumnsForATerm * terms) {
      rows_ = counters;
      columns_.clear();
    }
    layout_ = GroupShape::choose(exprs_.back(), rows_, element_count(extents_of(columns_)));
  }

  const Context& context_;
  Exprs rows_, columns_;
  Exprs exprs_;  ///< The destination, and then the element.
  GroupShape layout_;
};

}  // namespace

void write_rows(const Context& context, const Tensor& value, const Array& out) {
  Rows(context, value, [&](const Index& i) {
    return Exprs{flatten(i, value.shape())};
  }).write([&](const Exprs& offset, const Expr& element) {
    context.w.store(out[offset[0]], element);
  });
}

void write_untiled(const Tensor& value, const Tiling& tiling) {
  Rows(tiling, value, std::identity()).write(tiling.epilogue);
}

}  // namespace flambeau::gpu
