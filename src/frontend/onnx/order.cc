#include "frontend/onnx/order.h"

namespace flambeau::onnx {
namespace {

constexpr int64_t kNoNode = -1;

/// For each name that the graph defines, the position of its node.
std::map<std::string, int64_t> definitions_in(const Graph& graph) {
  std::map<std::string, int64_t> definitions;
  const auto define = [&](const std::string& name, int64_t node) {
    if (!name.empty() && !definitions.emplace(name, node).second) {
      throw FormatError(cat("the graph defines '", name, "' twice"));
    }
  };
  for (const Port& input : graph.inputs) define(input.name, kNoNode);
  for (const StoredTensor& tensor : graph.initializers) define(tensor.name, kNoNode);
  for (int64_t i = 0; i < std::ssize(graph.nodes); ++i) {
    for (const std::string& name : graph.nodes[i].outputs) define(name, i);
  }
  return definitions;
}

/// A depth-first search, with a stack of its own since a chain may be long. `sources` has, for each
/// node, those that it reads from.
Ints after_sources(const Graph& graph, const std::vector<Ints>& sources, const Ints& roots) {
  enum class State : uint8_t { New, Open, Done };
  std::vector<State> states(sources.size());
  Ints order;
  for (const int64_t root : roots) {
    std::vector<std::pair<int64_t, size_t>> path;
    if (states[root] == State::New) path.emplace_back(root, 0);
    while (!path.empty()) {
      const auto [node, next] = path.back();
      states[node] = State::Open;
      if (next == sources[node].size()) {
        states[node] = State::Done;
        order.push_back(node);
        path.pop_back();
        continue;
      }
      const int64_t source = sources[node][path.back().second++];
      if (states[source] == State::Open) {
        throw FormatError(
            cat("the graph has a cycle through the node '", graph.nodes[source].label(), "'"));
      }
      if (states[source] == State::New) path.emplace_back(source, 0);
    }
  }
  return order;
}

}  // namespace

Orders::Orders(const Model& model) {
  measure(model, model.graph, 0);
  add(model.graph);
  for (const auto& [name, function] : model.functions) add(function.body);
}

Orders::Extent Orders::measure(const Model& model, const Graph& graph, int64_t depth) {
  kGraphNesting.check(depth);
  if (const auto [entry, is_new] = extents_.try_emplace(&graph); !is_new) {
    const std::optional<Extent>& known = entry->second;
    if (!known) throw FormatError(cat("the function '", graph.name, "' calls itself"));
    return *known;
  }
  Extent extent{std::ssize(graph.nodes)};
  for (const GraphNode& node : graph.nodes) {
    std::vector<const Graph*> inner = node.subgraphs();
    if (const LocalFunction* function = model.function_of(node)) inner.push_back(&function->body);
    for (const Graph* each : inner) {
      const Extent nested = measure(model, *each, depth + 1);
      extent = {extent.nodes + nested.nodes, std::max(extent.depth, nested.depth + 1)};
    }
    kGraphNodes.check(extent.nodes);
    kGraphNesting.check(extent.depth);
  }
  return extents_[&graph].emplace(extent);
}

const Order& Orders::add(const Graph& graph) {
  const std::map<std::string, int64_t> definitions = definitions_in(graph);
  const auto nodes_behind = [&](const std::vector<std::string>& names) {
    Ints nodes;
    for (const std::string& name : names) {
      const auto found = definitions.find(name);
      if (found != definitions.end() && found->second != kNoNode) nodes.push_back(found->second);
    }
    return nodes;
  };
  const auto reads = mapped(graph.nodes, [&](const GraphNode& node) {
    std::vector<std::string> names = node.inputs;
    for (const Graph* nested : node.subgraphs()) {
      std::ranges::copy(add(*nested).free, std::back_inserter(names));
    }
    return names;
  });
  const auto outputs = mapped(graph.outputs, [](const Port& port) { return port.name; });
  const std::vector<Ints> sources = mapped(reads, nodes_behind);
  // The second search keeps the file's own order, wherever that is valid.
  Ints needed = after_sources(graph, sources, nodes_behind(outputs));
  std::ranges::sort(needed);
  Order order{.used = {outputs.begin(), outputs.end()}};
  for (const int64_t node : after_sources(graph, sources, needed)) {
    order.nodes.push_back(&graph.nodes[node]);
    order.used.insert(reads[node].begin(), reads[node].end());
  }
  order.used.erase("");
  for (const std::string& name : order.used) {
    if (!definitions.contains(name)) order.free.insert(name);
  }
  return orders_[&graph] = std::move(order);
}

}  // namespace flambeau::onnx
