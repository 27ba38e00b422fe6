// Memory is read and written in whole cache lines only if both axes of a transpose are tiled.
//   parallel for each tile, and each index of the other axes
//     for each transposed operand        copy its tile to the stack, along its own last axis
//     for each row of the tile           the formula, which finds those operands in the cache
#include "schedule/cpu/transposes.h"

#include "expr/polynomial.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

constexpr int64_t kRun = 16, kSide = 64, kCacheLine = 64;
/// The row stride of a copied tile. With a power of two, the rows would map to few cache sets.
constexpr int64_t kPitch = kSide + kRun;
constexpr size_t kMostCopies = 4;

/// The one load in a read, or nothing if it has several.
std::optional<Expr> load_in(const Expr& read) {
  const Exprs loads = nodes_of(read, Kind::Load);
  return loads.size() == 1 ? std::optional(loads[0]) : std::nullopt;
}

/// The reads that are contiguous along `down`, and have a large or uneven stride along `across`. A
/// load under a guard, as in padding, is safe to make in advance only together with that guard.
Exprs transposed_reads(const Expr& value, const Expr& down, const Expr& across) {
  const Exprs guards = nodes_of(value, Kind::Guard);
  Exprs reads = joined(nodes_of(value, Kind::Load), guards);
  std::erase_if(reads, [&](const Expr& read) {
    const std::optional<Expr> load = read.kind() == Kind::Load ? read : load_in(read);
    if (!load) return true;
    const std::optional<Expr> leap = stride_along(load->arg(1), across);
    const auto encloses = [&](const Expr& guard) {
      return guard != read && depends_on(guard, read);
    };
    return (leap && proved(*leap <= kRun)) || stride_along(load->arg(1), down) != Expr(1) ||
           read.type() == DType::Index || std::ranges::any_of(guards, encloses);
  });
  reads.resize(std::min(reads.size(), kMostCopies));
  return reads;
}

void write_in_squares(Writer& w, const Axes& axes, const Stores& out, const Expr& work,
                      int64_t axis) {
  const Expr &down = axes.counters[axis], &across = axes.counters.back();
  const int64_t last = std::ssize(axes.counters) - 1;
  const Index task =
      w.tasks(with(axes.extents(), {axis, last},
                   {ceil_div(down.extent(), kSide), ceil_div(across.extent(), kSide)}),
              work);
  const Expr top = task[axis] * kSide, left = task[last] * kSide;
  const Expr height = clamp(down.extent() - top, 0, kSide),
             width = clamp(across.extent() - left, 0, kSide);
  const auto at = [&](const Expr& row, const Expr& column) {
    return with(task, {axis, last}, {top + row, left + column});
  };
  const Expr row = counter("row", height), column = counter("column", width);
  const Exprs reads = transposed_reads(axes.exprs[1], down, across);
  ExprMap copies;
  for (const Expr& read : reads) {
    const Array copy = w.allocate("tile", read.type(), kSide * kPitch);
    copies.emplace(read, copy[column * kPitch + row]);
    w.loop("column", width, [&](const Expr& j) {
      w.vector_loop(height, kRun, [&](const Expr& i) {
        w.store(copy[j * kPitch + i], substitute(read, axes.counters, at(i, j)));
      });
    });
  }
  const Axes in_tile{
      {row, column},
      Axes{axes.counters, {axes.exprs[0], substitute(axes.exprs[1], copies)}}.at(at(row, column))};
  // The hardware does not prefetch runs this short, so each row prefetches one run of the next
  // tile. That lies further across, or further down if one tile spans the width.
  const bool goes_down = proved(across.extent() <= kSide);
  const Index next = goes_down ? Index{kSide, 0} : Index{0, kSide};
  const auto prefetch = [&](const Expr& element, const Expr& row_in_tile,
                            const Expr& column_in_tile) {
    const Index place = at(next[0] + row_in_tile, next[1] + column_in_tile);
    for (int64_t line = 0; line < kSide; line += kCacheLine / size_of(element.type())) {
      w.prefetch(substitute(element, axes.counters, place), line);
    }
  };
  w.loop("row", height, [&](const Expr& i) {
    for (const Expr& place : out.places(axes.exprs[0])) prefetch(place, i, 0);
    for (const Expr& read : reads) prefetch(load_in(read).value_or(read), 0, i);
    w.vector_loop(width, kRun, [&](const Expr& j) {
      const Exprs element = in_tile.at({i, j});
      out(element[0], element[1]);
    });
  });
}

}  // namespace

bool try_transposing(Writer& w, const Axes& axes, const Stores& out, const Expr& work) {
  const Expr& across = axes.counters.back();
  if (guess(across.extent()) < kRun) {
    // A short last axis, such as the phases of a pixel shuffle, is taken with the one before it.
    return across.extent().as_int() > 1 && axes.counters.size() > 2 &&
           try_transposing(w, axes.with_last_two_merged(), out, work);
  }
  for (int64_t axis = std::ssize(axes.counters) - 2; axis >= 0; --axis) {
    const Expr& down = axes.counters[axis];
    if (guess(down.extent()) < kRun / 2 || transposed_reads(axes.exprs[1], down, across).empty()) {
      continue;
    }
    write_in_squares(w, axes, out, work, axis);
    return true;
  }
  return false;
}

}  // namespace flambeau
