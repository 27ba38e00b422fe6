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

/// The lines of one task, out of so many in all the images.
struct Lines {
  Range own;
  Expr most, all;
};

/// As many as fill `cache_bytes`, and fewer if the threads would not have even shares.
Expr lines_in_band(const Banding& lines, int64_t unit, const Expr& bytes, int64_t cache_bytes) {
  constexpr int64_t kLinesForSharedLine = 12;
  const Expr images = max(lines.images, 1), &threads = thread_count();
  Expr each = max(ceil_div(bytes, cache_bytes * threads), 2);  // The bands of one thread.
  // The lines that neighbouring bands share are computed twice, so they must stay few.
  if (const auto& window = lines.window; window && proved(window->span > window->stride)) {
    const Expr shared = window->span - window->stride;
    each = clamp(images * window->lines / (kLinesForSharedLine * shared * threads), 1, each);
  }
  return max(ceil_div(lines.rows, ceil_div(each * threads, images) * unit), 1) * unit;
}

}  // namespace

Kernel write_chain(const Function& body, const Target& target, Knobs& knobs) {
  const std::vector<Link> links = mapped(body.nodes, [](const Node& kernel) {
    const std::optional<Link> link = kernel.is<Fused>() ? as_link(kernel.regions[0]) : std::nullopt;
    if (!link) throw Error("a chain holds a kernel that cannot compute a band");
    return *link;
  });
  const std::optional<Banding> found = lines_of_chain(links);
  if (!found) throw Error("the kernels of a chain have different rows");
  const Banding& cut = *found;

  Expr largest = 0;
  for (const Node& kernel : part(body.nodes, 0, std::ssize(links) - 1)) {
    largest = max(largest, kernel.output().type().bytes());
  }
  const int64_t kilobytes = knobs.choose("band_kb", 512, {128, 256, 512, 1024});
  constexpr int64_t kWholeTiles = 24;  // Of 4, 6 or 8 rows.
  const int64_t unit = cut.window ? 1 : kWholeTiles;
  const Expr most = lines_in_band(cut, unit, largest, kilobytes << 10);

  constexpr int64_t kOperationsInWork = 8;  // As for a lone product.
  Writer w;
  const Index task = w.tasks({cut.images, ceil_div(cut.rows, most)},
                             cost_of(body).operations / kOperationsInWork + largest);
  const Expr top = task[1] * most, height = min(cut.rows - top, most);
  const auto lines_from = [&](const Expr& first, const Expr& count, const Expr& in_image,
                              const Expr& at_most) {
    return Lines{
        {w.let("first", (task[0] * in_image + first) / unit) * unit, w.let("count", max(count, 0))},
        at_most,
        cut.images * in_image};
  };
  const Lines after = lines_from(top, height, cut.rows, most);
  Lines lines = after;
  if (const std::optional<Banding::Window>& window = cut.window) {
    const auto reach = [&](const Expr& count) {
      return (count - 1) * window->stride + window->span;
    };
    const Expr start = top * window->stride - window->padding,
               first = clamp(start, 0, window->lines);
    lines = lines_from(first, min(start + reach(height), window->lines) - first, window->lines,
                       reach(most));
  }

  std::string name;  // That of the kernel whose lines are cut.
  Exprs buffers;
  ByValue<Array> memory;
  for (const Value& value : joined(body.params, body.results)) {
    const bool is_result = value == body.results[0];
    memory.emplace(value,
                   Array{buffers.emplace_back(buffer(is_result ? "out" : "in", value.dtype()))});
  }
  for (size_t i = 0; i < links.size(); ++i) {
    const Node& kernel = body.nodes[i];
    const std::optional<Banding>& banding = links[i].banding;
    if (banding && banding->window) lines = after;
    const Value& result = kernel.output();
    if (!memory.contains(result)) {
      const Expr line = element_count(result.shape()) / lines.all;
      memory.emplace(result, Array{w.allocate("band", result.dtype(), lines.most * line).memory,
                                   lines.own.first * line});
    }
    const Expr rows = banding ? banding->images * banding->rows : lines.all,
               in_line = rows / lines.all;
    const Band band{{lines.own.first * in_line, lines.own.count * in_line},
                    rows,
                    mapped(kernel.inputs, [&](const Value& x) { return memory.at(x); }),
                    memory.at(result)};
    Kernel loops = cpu_band(kernel.regions[0], band, target, knobs);
    if (!cut.window || (banding && banding->window)) name = loops.name;
    w.run(std::move(loops));
  }
  return w.finish("chain_" + name, buffers);
}

}  // namespace flambeau
