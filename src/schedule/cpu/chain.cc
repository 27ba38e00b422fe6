// A chain of kernels, which pass their results through the cache.
//   parallel for each band of lines
//     for each kernel of the chain
//       all its tasks for that band      into the task's scratch, unless it is the last
// Each kernel keeps the coordinates of the whole tensors, and only the memory is folded. Those
// before a window also compute the lines that it reaches beyond the band.
#include "schedule/cpu/chain.h"

#include "expr/traverse.h"
#include "graph/bands.h"
#include "graph/kernel_cost.h"
#include "schedule/schedule.h"

namespace flambeau {
namespace {

constexpr int64_t kWholeTiles = 24;  ///< Of 4, 6 or 8 rows.

/// The lines of one task, the most that any task has, and those of all the images.
struct Lines {
  Range own;
  Expr most, all;
};

/// Bands are multiples of this.
int64_t unit_of(const Banding& lines) { return lines.window ? 1 : kWholeTiles; }

/// As many as fill `cache_bytes`, and fewer if the threads would not have even shares.
Expr lines_in_band(const Banding& lines, const Expr& bytes, int64_t cache_bytes) {
  constexpr int64_t kLinesForSharedLine = 12;
  const int64_t unit = unit_of(lines);
  const Expr images = max(lines.images, 1), &threads = thread_count();
  Expr each = max(ceil_div(bytes, cache_bytes * threads), 2);  // The bands of one thread.
  // The lines that neighbouring bands share are computed twice, so they must stay few.
  if (const auto& window = lines.window; window && proved(window->span > window->stride)) {
    const Expr shared = window->span - window->stride;
    each = clamp(images * window->lines / (kLinesForSharedLine * shared * threads), 1, each);
  }
  return max(ceil_div(lines.rows, ceil_div(each * threads, images) * unit), 1) * unit;
}

std::vector<Link> links_of(const Function& body) {
  const ByValue<int> uses = count_uses(body);
  std::vector<Link> links;
  for (const Node& kernel : body.nodes) {
    const std::optional<Link> link = as_link(kernel);
    if (!link || !(links.empty() || feeds(links.back(), *link, uses))) {
      throw Error("each kernel of a chain must take a band from the one before");
    }
    links.push_back(*link);
  }
  return links;
}

/// The lines of the task at [image, band]: those before the chain's window, and those from it on.
std::pair<Lines, Lines> lines_of_task(Writer& w, const Banding& cut, const Index& task,
                                      const Expr& most) {
  const auto lines = [&](const Expr& first, const Expr& end, const Expr& at_most,
                         const Expr& in_image) {
    const Expr units = w.let("first", (task[0] * in_image + first) / unit_of(cut));
    return Lines{{units * unit_of(cut), w.let("count", max(min(end, in_image) - first, 0))},
                 at_most,
                 cut.images * in_image};
  };
  const Expr top = task[1] * most, bottom = min(top + most, cut.rows);
  const Lines own = lines(top, bottom, most, cut.rows);
  if (!cut.window) return {own, own};
  const auto& [count, stride, padding, span] = *cut.window;
  return {lines(clamp(top * stride - padding, 0, count), (bottom - 1) * stride - padding + span,
                (most - 1) * stride + span, count),
          own};
}

}  // namespace

Kernel write_chain(const Function& body, const Target& target, Knobs& knobs) {
  constexpr int64_t kOperationsInWork = 8;  // As for a lone product.
  const std::vector<Link> links = links_of(body);
  const std::optional<Banding> cut = lines_of_chain(links);
  if (!cut) throw Error("the kernels of a chain have different rows");
  Expr largest = 0;
  for (const Link& link : without(links, std::ssize(links) - 1)) {
    largest = max(largest, link.result.type().bytes());
  }
  const Expr most =
      lines_in_band(*cut, largest, knobs.choose("band_kb", 512, {128, 256, 512, 1024}) << 10);

  Writer w;
  const Index task = w.tasks({cut->images, ceil_div(cut->rows, most)},
                             cost_of(body).operations / kOperationsInWork + largest);
  auto [lines, after_window] = lines_of_task(w, *cut, task, most);
  Exprs buffers;
  ByValue<Array> memory;
  for (const Value& value : joined(body.params, body.results)) {
    buffers.push_back(buffer(value == body.results[0] ? "out" : "in", value.dtype()));
    memory.emplace(value, Array{buffers.back()});
  }
  std::string name;  // That of the kernel whose lines are cut.
  for (size_t i = 0; i < links.size(); ++i) {
    const Value& result = links[i].result;
    const std::optional<Banding>& banding = links[i].banding;
    const bool has_window = banding && banding->window;
    if (has_window) lines = after_window;
    if (!memory.contains(result)) {
      const Expr line = element_count(result.shape()) / lines.all;
      memory.emplace(result, Array{w.allocate("band", result.dtype(), lines.most * line).memory,
                                   lines.own.first * line});
    }
    const Expr rows = banding ? banding->images * banding->rows : lines.all;
    const Expr in_line = rows / lines.all;
    const Band band{{lines.own.first * in_line, lines.own.count * in_line},
                    rows,
                    mapped(body.nodes[i].inputs, [&](const Value& x) { return memory.at(x); }),
                    memory.at(result)};
    Kernel loops = cpu_band(body.nodes[i].regions[0], band, target, knobs);
    if (has_window || !cut->window) name = loops.name;
    w.run(std::move(loops));
  }
  return w.finish("chain_" + name, buffers);
}

}  // namespace flambeau
