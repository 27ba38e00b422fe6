// What the converter of an ONNX operator sees of one node.
#pragma once

#include "frontend/aten/converter.h"
#include "frontend/onnx/scope.h"

namespace flambeau::onnx {

struct Outputs {
  Bindings items;

  // NOLINTBEGIN(google-explicit-constructor)
  Outputs(const Tensor& x) : items{{x}} {}
  Outputs(const Binding& one) : items{one} {}
  Outputs(Bindings all) : items(std::move(all)) {}
  Outputs(const Tensors& all) : items(mapped(all, [](const Tensor& x) { return Binding{x}; })) {}
  // NOLINTEND(google-explicit-constructor)
};

/// One argument for an ATen converter.
struct Given {
  Arg arg;

  // NOLINTBEGIN(google-explicit-constructor)
  Given(const Tensor& x) : arg{x} {}
  Given(const std::optional<Tensor>& x) : arg(x ? Arg{*x} : Arg()) {}
  Given(const Tensors& list) : arg(list_of(list)) {}
  Given(const Expr& number) : arg{number} {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Given(T number) : arg{Expr(number)} {}
  Given(const Exprs& list) : arg{mapped(list, [](const Expr& e) { return Arg{e}; })} {}
  Given(const Ints& list) : Given(Exprs(list.begin(), list.end())) {}
  Given(const std::string& text) : arg{text} {}
  Given(const char* text) : arg{std::string(text)} {}
  Given(DType dtype) : arg{dtype} {}
  // NOLINTEND(google-explicit-constructor)
};

using GivenArgs = std::vector<std::pair<std::string, Given>>;

/// The results of an ATen operator, of which there are to be `count`.
Tensors aten_results(Builder& b, std::string_view name, const GivenArgs& args, int64_t count);
inline Tensor aten_result(Builder& b, std::string_view name, const GivenArgs& args) {
  return aten_results(b, name, args, 1).at(0);
}

/// Thrown where a subgraph has an obstacle of its own, which has been reported.
struct FollowsObstacle : UnsupportedError {
  using UnsupportedError::UnsupportedError;
};

/// Inputs are read by position, and attributes by name. One that a converter does not read is an
/// obstacle, and so never a wrong answer.
class Operation {
 public:
  Operation(Builder& builder, const Scope& scope, const GraphNode& node, Bindings inputs,
            Attributes attributes)
      : b(builder),
        scope_(scope),
        node_(node),
        opset_(scope.opset(node)),
        inputs_(std::move(inputs)),
        attributes_(std::move(attributes)) {}

  Builder& b;

  int64_t opset() const { return opset_; }
  int64_t input_count() const { return std::ssize(inputs_); }
  int64_t output_count() const { return std::ssize(node_.outputs); }
  /// Whether anything reads that output.
  bool wants(int64_t output) const {
    return output < output_count() && scope_.is_used(node_.outputs[output]);
  }

  Tensor aten(std::string_view name, const GivenArgs& args) const {
    return aten_result(b, name, args);
  }
  /// Calls the converter of another ONNX operator with these inputs and this node's attributes.
  /// If those have `opset`, it is that operator's.
  Tensor as(std::string_view op, const Tensors& inputs);

  // Inputs.

  bool has(int64_t input) const { return input < input_count() && !inputs_[input].is_empty(); }
  Binding input(int64_t position);
  Tensor tensor(int64_t position) { return input(position).tensor(); }
  /// Checks that its rank is between the two.
  Tensor tensor(int64_t position, int64_t least_rank, int64_t most_rank = kAxes.most);
  std::optional<Tensor> optional(int64_t position);
  /// All the inputs, which must have one dtype.
  Tensors tensors();
  /// The one element of an input.
  Expr scalar(int64_t position);
  /// The elements of a short input, as indices or float64s. Those that do not follow from constants
  /// and sizes are read from the data on each call.
  Exprs numbers(int64_t position);
  Expr number(int64_t position);
  /// The same, where they must be known when compiling.
  Ints integers(int64_t position);
  int64_t integer(int64_t position) { return fixed(number(position)); }
  double real(int64_t position);

  /// The value of a number that must be known when compiling. If it follows from the sizes of the
  /// inputs, it is fixed at their examples, and each call checks it.
  int64_t fixed(const Expr& number) const;
  /// `x` as a literal if it has one element, which is a constant.
  Tensor inlined(const Tensor& x) const;
  bool has_examples() const { return scope_.context().has_examples; }

  // Attributes.

  bool has(std::string_view name) const { return attributes_.contains(name); }
  int64_t integer(std::string_view name, std::optional<int64_t> fallback = std::nullopt);
  bool flag(std::string_view name, bool fallback = false) {
    return integer(name, fallback ? 1 : 0) != 0;
  }
  double real(std::string_view name, double fallback);
  std::string text(std::string_view name, const std::string& fallback = {});
  /// The position of the attribute's text among `choices`. The first is the default.
  int64_t choice(std::string_view name, const std::vector<std::string>& choices);
  Ints integers(std::string_view name, const Ints& fallback = {});
  std::vector<double> reals(std::string_view name);
  std::vector<std::string> texts(std::string_view name);
  /// `fallback` is for an attribute that is missing or zero.
  DType dtype(std::string_view name, std::optional<DType> fallback = std::nullopt);
  int64_t axis(std::string_view name, int64_t rank, std::optional<int64_t> fallback = std::nullopt);
  Binding constant(std::string_view name);
  Binding constant(const StoredTensor& tensor) const {
    return scope_.context().constant(tensor, node_.label());
  }
  /// Imports the graph of that attribute into `into`.
  Bindings run(std::string_view name, Builder& into, const Bindings& inputs);

  /// A list that is an attribute. With a `position`, newer opsets have it as that input instead.
  Exprs numbers(std::string_view name, std::optional<int64_t> position = std::nullopt);
  /// Such a list of axes, each made non-negative. None may be repeated.
  Ints axes(std::string_view name, std::optional<int64_t> position, int64_t rank);

  /// Gives an attribute this value if the node has none, for `as`.
  void set_default(const std::string& name, int64_t value) {
    attributes_.try_emplace(name, Attribute{value});
  }
  /// Refuses any value but `usual`, which is also the default.
  void require_default(std::string_view name, int64_t usual = 0);
  /// Marks as read the attributes that cannot change the result.
  void ignore(const auto&... names) { (read_.emplace(names), ...); }

  /// A reason for each attribute and input that was not read.
  std::vector<std::string> unread() const;

 private:
  template <class T>
  const T& get(std::string_view name, std::string_view expected);
  template <class T>
  std::vector<T> list(std::string_view name, std::string_view expected);

  const Scope& scope_;
  const GraphNode& node_;
  int64_t opset_;
  Bindings inputs_;
  Attributes attributes_;
  std::set<std::string, std::less<>> read_;
  std::set<int64_t> read_inputs_;
};

/// Checks that the tensors have one dtype, since ONNX promotes nothing.
Tensors alike(Tensors tensors);
/// Whether `number` depends on nothing but the sizes of the model's inputs.
bool follows_from_sizes(const Expr& number);
/// A non-negative axis.
int64_t checked_axis(int64_t axis, int64_t rank);
/// Checks on each call that no size is negative.
Shape checked_shape(Builder& b, const Exprs& sizes);

using Convert = std::function<Outputs(Operation&)>;

struct Converter {
  /// Separated by spaces. "ms.Gelu" stands for "com.microsoft.Gelu".
  std::string_view names;
  Convert convert;
  /// Before this opset, the operator had another meaning that no attribute shows.
  int64_t since = 1;
};

using Converters = std::vector<Converter>;

/// Null if there is none for this version of the operator's domain.
const Convert* find_converter(std::string_view op, int64_t opset);

}  // namespace flambeau::onnx
