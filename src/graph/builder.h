// Builds a function node by node, inferring types as it goes.
#pragma once

#include <deque>
#include <functional>

#include "graph/known_numbers.h"

namespace flambeau {

class Builder {
 public:
  Builder() = default;
  /// For a region of the function that `parent` is building.
  explicit Builder(const Builder* parent)
      : parent_(parent), origin_(parent->origin_), known_(parent->known_) {}
  /// For a program that computes its sizes as tensors. `item` then reads from the data only what
  /// does not follow from constants and sizes, and reads each such number once.
  explicit Builder(std::shared_ptr<KnownNumbers> known) : known_(std::move(known)) {}

  /// Error messages use `name` to say which input a value was computed from.
  Value parameter(const TensorType& type, const std::string& name = {});

  /// Adds a Map that computes `formula`. If the formula is just an existing value, returns that.
  Value emit(const Tensor& formula);
  /// Adds an operator with one result. A size condition that its type rule cannot prove becomes an
  /// Assert.
  Value emit(const Op& op, const Tensors& operands) { return emit_all(op, operands).at(0); }
  Values emit_all(const Op& op, const Tensors& operands, std::vector<Function> regions = {});
  /// Adds a node as it is. One that has no origin gets the current one.
  void append(Node node);

  /// Throws now if the condition is false, and checks it on each call if it cannot be proved.
  /// The arguments are the fields of an Assert.
  void assume(const Expr& condition, const std::string& message, const Exprs& shown = {},
              const std::string& got = {});
  /// A new symbol for the one element of `scalar`, which the caller knows to lie in `range`.
  Expr item(const Tensor& scalar, Interval range = {});
  /// Tells `item` that `size` is not negative. A region may not run, so it proves nothing.
  void note_size(const Expr& size) {
    if (known_ && parent_ == nullptr) known_->add_size(size);
  }

  int64_t node_count() const { return std::ssize(nodes_); }
  /// Removes and returns all nodes after the first `count`.
  std::vector<Node> take_nodes(int64_t count);

  /// Null for a parameter or a constant.
  const Node* producer(const Value& value) const;
  /// The named parameters that `formula` is computed from, sorted: the first few, for a message.
  std::vector<std::string> inputs_behind(const Tensor& formula) const;

  /// Sets the origin of the nodes that are added from now on.
  void set_origin(std::shared_ptr<const Origin> origin) { origin_ = std::move(origin); }
  const std::shared_ptr<const Origin>& origin() const { return origin_; }

  Function finish(const Tensors& results);

 private:
  std::vector<std::string> names_behind(const Values& values) const;
  bool is_asserted(const Expr& condition) const;
  Expr read(const Expr& element, Interval range, std::optional<int64_t> hint = {});
  Expr follow(const Expr& element, Interval range);
  Expr read_once(const Expr& element, Interval range);

  const Builder* parent_ = nullptr;
  std::shared_ptr<const Origin> origin_;
  std::shared_ptr<KnownNumbers> known_;
  ExprMap items_;  ///< With `known_`: the symbol of each number that has been read.
  Values params_;
  ByValue<std::vector<std::string>> inputs_behind_;  ///< Of the values that have any.
  std::deque<Node> nodes_;  // Growing it moves no node, so producers_ stays valid.
  ByValue<const Node*> producers_;
  std::unordered_set<Expr> asserted_;
};

inline Tensors tensors_of(const Values& values) { return {values.begin(), values.end()}; }

/// Gives the values that replace a node's outputs, or nothing to keep the node. The node's inputs
/// and regions have been rewritten already.
using RewriteRule = std::function<std::optional<Values>(Builder&, const Node&)>;

/// Applies `rule` to each node, those in branches and loops too. `replacements` seeds the map from
/// old values to new.
Function rewrite(const Function& function, const RewriteRule& rule,
                 ByValue<Value> replacements = {});

}  // namespace flambeau
