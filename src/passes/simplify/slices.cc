// Moves slices upstream, so that nothing computes what no output needs. For example, a classifier
// that reads one token computes one row of its last layer. The pass goes from the last node to the
// first. If every reader of a value is a Map that reads only a few positions along one axis, the
// value's node computes only those. That node then reads only a few positions of its own operands,
// and so on.
#include <ranges>

#include "expr/traverse.h"
#include "graph/builder.h"
#include "graph/formulas.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// The most distinct selections of one axis. Each one makes the index expressions longer.
constexpr size_t kMostSelections = 4;

/// Some positions along an axis.
struct Selection {
  Expr count;
  Expr position;  ///< Over `coordinate(0, count)`.

  bool operator==(const Selection&) const = default;
  Expr operator()(const Expr& i) const { return Tensor({count}, position)({i}); }
};

Selection concatenate(const Selection& a, const Selection& b) {
  const Expr count = a.count + b.count, i = coordinates({count})[0];
  return {count, select(i < a.count, a(i), b(i - a.count))};
}

Tensor take(const Tensor& x, int64_t axis, const Selection& selection) {
  return compute(with(x.shape(), axis, selection.count),
                 [&](const Index& i) { return x(with(i, axis, selection(i[axis]))); });
}

/// The positions that a read takes along one axis, and the read's index within those positions.
struct Read {
  Selection selection;
  Expr place;
};

class Slicer {
 public:
  explicit Slicer(const Function& function)
      : whole_(function.results.begin(), function.results.end()) {
    for (const Node& node : function.nodes) {
      for (const Expr& symbol : bound_symbols(node.op)) late_symbols_.insert(symbol);
    }
  }

  /// A slice is in bounds only after the checks of its sizes, so those come first.
  std::vector<Node> run(const std::vector<Node>& nodes) {
    const auto is_late = [&](const Expr& symbol) { return late_symbols_.contains(symbol); };
    const auto checks_sizes = [&](const Node& node) {
      return node.is<Assert>() && std::ranges::none_of(mentioned_symbols(node), is_late);
    };
    std::vector<Node> pending;
    std::ranges::copy_if(nodes, std::back_inserter(pending), checks_sizes);
    std::ranges::remove_copy_if(nodes, std::back_inserter(pending), checks_sizes);
    while (!pending.empty()) {
      Node node = std::move(pending.back());
      pending.pop_back();
      if (std::optional<Function> sliced = slice(node)) {
        std::ranges::move(sliced->nodes, std::back_inserter(pending));
      } else {
        keep(std::move(node));
      }
    }
    return {std::move_iterator(done_.rbegin()), std::move_iterator(done_.rend())};
  }

  bool has_sliced() const { return has_sliced_; }

 private:
  void keep(Node node) {
    Node& kept = done_.emplace_back(std::move(node));
    // Under a guard, an index may be out of bounds.
    const bool is_plain = kept.is<Map>() && nodes_of(kept.as<Map>()->body, Kind::Guard).empty();
    for (const Value& value : used_values(kept)) {
      if (!is_plain) whole_.insert(value);
      if (!contains(readers_[value], &kept)) readers_[value].push_back(&kept);
    }
  }

  /// Nodes that compute only the part of `node`'s result that is read, if that part is small.
  std::optional<Function> slice(const Node& node) {
    if (!has_formula(node.op) || whole_.contains(node.output())) return std::nullopt;
    for (const int64_t axis : sequence(0, node.output().rank())) {
      const std::vector<Selection> parts = selections(node.output(), axis);
      if (parts.empty()) continue;
      const Selection all =
          std::accumulate(parts.begin() + 1, parts.end(), parts.front(), concatenate);
      if (guess(all.count) == 0 || 2 * guess(all.count) > guess(node.output().size(axis))) continue;
      std::optional<Function> sliced = compute_part(node, axis, all);
      if (!sliced) continue;
      for (Node* reader : readers_[node.output()]) {
        redirect(*reader, node.output(), axis, parts, sliced->results[0]);
      }
      has_sliced_ = true;
      return sliced;
    }
    return std::nullopt;
  }

  /// Nothing if the index depends on data, or on a size that is not known from the start.
  std::optional<Read> read_by(const Expr& index) const {
    const auto is_late = [&](const Expr& e) {
      return e.kind() == Kind::Load || late_symbols_.contains(e) ||
             (e.is_counter() && std::ranges::any_of(nodes_of(e.extent()), &Expr::is_counter));
    };
    if (std::ranges::any_of(nodes_of(index), is_late)) return std::nullopt;
    Exprs counters = nodes_of(index, Kind::Var);
    std::erase_if(counters, [](const Expr& v) { return !v.is_counter(); });
    std::ranges::sort(counters, {},
                      [](const Expr& v) { return std::pair(placeholder_position(v), v->value); });
    const Shape extents = extents_of(counters);
    const Expr count = element_count(extents);
    return Read{{count, substitute(index, counters, unflatten(coordinates({count})[0], extents))},
                flatten(counters, extents)};
  }

  /// The selections that the readers take along `axis`. Empty unless all of them are known.
  std::vector<Selection> selections(const Value& value, int64_t axis) {
    std::vector<Selection> found;
    for (const Node* reader : readers_[value]) {
      const Map& map = *reader->as<Map>();
      for (const Expr& element : nodes_of(map.body, Kind::Load)) {
        if (reader->inputs[placeholder_position(element.arg(0)).value_or(0)] != value) continue;
        const Expr& index = element.arg(axis + 1);
        if (index.is_counter() && index.extent() == value.size(axis)) return {};
        const std::optional<Read> read = read_by(index);
        if (read && contains(found, read->selection)) continue;
        if (!read || found.size() == kMostSelections) return {};
        found.push_back(read->selection);
      }
    }
    return found;
  }

  static std::optional<Function> compute_part(const Node& node, int64_t axis,
                                              const Selection& selection) {
    Builder b;
    b.set_origin(node.origin);
    if (node.is<Map>()) return b.finish({take(formula_of(node), axis, selection)});
    const OperandAxes axes = operand_axes(node.op, axis, node.output().rank());
    if (axes.empty()) return std::nullopt;
    Tensors operands = tensors_of(node.inputs);
    for (const auto& [operand, own_axis] : axes) {
      if (operand >= std::ssize(operands)) continue;
      operands[operand] = take(operands[operand], own_axis, selection);
    }
    return b.finish({b.emit(node.op, operands)});
  }

  /// Makes a map read `part`, which holds these selections of `value`.
  void redirect(Node& reader, const Value& value, int64_t axis, const std::vector<Selection>& parts,
                const Value& part) {
    Map& map = std::get<Map>(reader.op);
    const auto from_part = [&](const Expr& element) {
      const std::optional<Read> read = read_by(element.arg(axis + 1));
      invariant(read.has_value());
      Expr place = read->place;
      for (size_t i = 0; parts.at(i) != read->selection; ++i) place = place + parts[i].count;
      return rebuild(element, with(element.args(), axis + 1, place));
    };
    ExprMap replacements;
    for (const Expr& element : nodes_of(map.body, Kind::Load)) {
      if (reader.inputs[placeholder_position(element.arg(0)).value_or(0)] == value) {
        replacements.emplace(element, from_part(element));
      }
    }
    map.body = substitute(map.body, replacements);
    std::ranges::replace(reader.inputs, value, part);
    if (!contains(readers_[part], &reader)) readers_[part].push_back(&reader);
  }

  ValueSet whole_;  ///< The values that must be computed in full.
  std::unordered_set<Expr> late_symbols_;
  std::deque<Node> done_;  ///< In reverse order.
  ByValue<std::vector<Node*>> readers_;
  bool has_sliced_ = false;
};

}  // namespace

Module move_slices_upstream(Module module) {
  Slicer slicer(module.main);
  std::vector<Node> nodes = slicer.run(module.main.nodes);
  if (!slicer.has_sliced()) return module;
  module.main.nodes = std::move(nodes);
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
