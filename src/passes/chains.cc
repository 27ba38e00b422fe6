// Chains through the cache. Where a kernel passes the next one much of what a cache holds, the two
// become one launch, whose tasks each take a band of rows through both. So go a mobile network's
// expand, depthwise and project, an MLP's two layers, a norm or a scaling with the product after
// it, and Winograd's windows with their products. schedule/cpu/chain.cc writes the loops.
#include "expr/traverse.h"
#include "graph/bands.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// With fewer, too much of each band would be the lines that it shares with its neighbours.
constexpr int64_t kFewestLines = 28;

int64_t likely_bytes(const Value& value) { return guess(value.type().bytes()); }

class ChainFinder {
 public:
  ChainFinder(const Function& function, const ValueSet& constants, int64_t cache_bytes)
      : uses_(count_uses(function)), constants_(constants), cache_bytes_(cache_bytes) {}

  void add(Node node) {
    const std::optional<Link> link = as_link(node);
    if (!link || !continues(node, *link)) end_chain();
    (link ? kernels_ : nodes_).push_back(std::move(node));
    if (link) links_.push_back(*link);
  }

  std::vector<Node> finish() && {
    end_chain();
    return std::move(nodes_);
  }

 private:
  bool continues(const Node& kernel, const Link& link) const {
    if (links_.empty() || !feeds(links_.back(), link, uses_)) return false;
    const Value& passed = links_.back().result;
    const std::optional<Banding> lines = lines_of_chain(joined(links_, {link}));
    if (!lines) return false;
    // Each band fetches all the weights, where each task of a lone product fetches only a part.
    int64_t weights = 0;
    for (const Node& each : joined(kernels_, {kernel})) {
      for (const Value& input : each.inputs) {
        if (constants_.contains(input)) weights += likely_bytes(input);
      }
    }
    if (lines->window && guess(lines->rows) < kFewestLines) return false;
    return likely_bytes(passed) >= std::max(cache_bytes_ / 4, weights);
  }

  void end_chain() {
    if (kernels_.size() == 1) nodes_.push_back(std::move(kernels_[0]));
    if (kernels_.size() > 1) {
      const auto tiled =
          std::ranges::find_if(links_, [](const Link& link) { return link.banding.has_value(); });
      const auto origin = kernels_[tiled - links_.begin()].origin;
      nodes_.emplace_back(make_kernel(std::move(kernels_))).origin = origin;
    }
    kernels_.clear();
    links_.clear();
  }

  ByValue<int> uses_;
  const ValueSet& constants_;
  int64_t cache_bytes_;
  std::vector<Node> nodes_, kernels_;
  std::vector<Link> links_;  ///< Of `kernels_`, the chain so far.
};

}  // namespace

Module chain_kernels(Module module, int64_t cache_bytes) {
  const Values constants = constants_of(module);
  const ValueSet is_constant(constants.begin(), constants.end());
  ChainFinder finder(module.main, is_constant, cache_bytes);
  for (Node& node : module.main.nodes) finder.add(std::move(node));
  module.main.nodes = std::move(finder).finish();
  return module;
}

}  // namespace flambeau
