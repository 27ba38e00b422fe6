// The arguments of one call of an operator, read by name.
#pragma once

#include <map>
#include <variant>

#include "frontend/opaque.h"
#include "graph/builder.h"

namespace flambeau {

struct Arg {
  /// std::monostate is None. An Expr is a Python bool, int or float, literal or symbolic.
  std::variant<std::monostate, Tensor, Expr, std::string, DType, std::vector<Arg>, Opaque> value;

  template <class T>
  const T* as() const {
    return std::get_if<T>(&value);
  }
};

using NamedArgs = std::map<std::string, Arg>;

inline Arg list_of(const Tensors& tensors) {
  return {mapped(tensors, [](const Tensor& x) { return Arg{x}; })};
}

/// An argument that may be a tensor or a Python number. A number is a tensor of rank zero here, but
/// has lower priority in type promotion.
struct Operand {
  Tensor tensor;
  bool is_number = false;

  Operand(Tensor from) : tensor(std::move(from)) {}  // NOLINT(google-explicit-constructor)
  explicit Operand(const Expr& number);
};

/// A reinterpreting view, such as `x.view(dtype)`, `z.real` or `z.conj()`, as a pair of functions:
/// `show` reads the view from its source, and `update` applies a write to the source.
struct Reinterpretation {
  std::function<Tensor(const Tensor& source)> show;
  /// The source's new value, after a write to the view.
  std::function<Tensor(const Tensor& source, const Tensor& shown)> update;
  bool conjugates = false;
};

/// Tracks which arguments were read, so that one that a converter forgets is an error and never a
/// wrong answer. An export omits arguments that have their default, so getters take a fallback.
class Args {
 public:
  Args(std::string overload, NamedArgs values, int64_t result_count = 1)
      : overload_(std::move(overload)), values_(std::move(values)), result_count_(result_count) {}

  /// The number of results that PyTorch recorded, with lists flattened.
  int64_t result_count() const { return result_count_; }

  /// "Tensor", for aten.add.Tensor.
  const std::string& overload() const { return overload_; }
  /// Whether it is given, and not None.
  bool has(const std::string& name) const;
  /// The first of the names that is given, or else the last. Overloads differ in their spelling.
  std::string either(std::initializer_list<const char*> names) const;
  bool is_tensor(const std::string& name) const {
    return has(name) && values_.at(name).as<Tensor>() != nullptr;
  }

  Tensor tensor(const std::string& name);
  std::optional<Tensor> optional_tensor(const std::string& name);
  Tensors tensors(const std::string& name);
  std::vector<std::optional<Tensor>> optional_tensors(const std::string& name);
  Operand operand(const std::string& name);

  /// These may be symbolic.
  Expr number(const std::string& name, const std::optional<Expr>& fallback = std::nullopt);
  /// A lone number counts as a list of one, and None as an empty list.
  Exprs numbers(const std::string& name);

  /// These must be literals.
  int64_t integer(const std::string& name, std::optional<int64_t> fallback = std::nullopt);
  double real(const std::string& name, std::optional<double> fallback = std::nullopt);
  bool flag(const std::string& name, bool fallback = false) {
    return integer(name, fallback ? 1 : 0) != 0;
  }
  Ints integers(const std::string& name);
  /// One for each of `count` axes; a lone integer serves them all.
  Ints per_axis(const std::string& name, int64_t count, const Ints& fallback = {});
  std::string text(const std::string& name, const std::string& fallback = {});
  std::optional<DType> dtype(const std::string& name = "dtype");
  /// For an operator that computes in its result's dtype: `dtype`, or else that of `out`.
  DType result_dtype(DType usual);

  /// A non-negative axis. A tensor of rank zero accepts the axis 0.
  int64_t axis(const std::string& name, int64_t rank,
               std::optional<int64_t> fallback = std::nullopt);
  /// Sorted. Every axis, if none is given.
  Ints axes(const std::string& name, int64_t rank);

  /// In the order given. Empty for a tensor of rank zero.
  Ints ordered_axes(const std::string& name, int64_t rank);

  /// Writes to a tensor argument other than the first, as batch norm does to its statistics.
  void write(const std::string& name, const Tensor& value) {
    writes_.insert_or_assign(name, value);
  }
  const std::map<std::string, Tensor>& writes() const { return writes_; }
  /// Marks the result as valid only if the first argument has the recorded strides.
  void depend_on_strides() { depends_on_strides_ = true; }
  bool depends_on_strides() const { return depends_on_strides_; }

  /// Returns a reinterpreting view of the argument `self`, and records `reinterpretation` so that
  /// later writes to the view reach `self`.
  Tensor view_through(Reinterpretation reinterpretation) {
    return reinterpretation_.emplace(std::move(reinterpretation)).show(tensor("self"));
  }
  const std::optional<Reinterpretation>& reinterpretation() const { return reinterpretation_; }

  /// Swaps the arguments of these names with the ones given.
  void exchange(NamedArgs& others);

  /// Marks as read the arguments that cannot change the result.
  void ignore(const auto&... names) { (read_.insert(names), ...); }
  void require_all_read() const;
  const NamedArgs& read_all();

 private:
  template <class T>
  const T& get(const std::string& name, std::string_view expected);

  std::string overload_;
  NamedArgs values_;
  int64_t result_count_;
  std::map<std::string, Tensor> writes_;
  std::unordered_set<std::string> read_;
  bool depends_on_strides_ = false;
  std::optional<Reinterpretation> reinterpretation_;
};

int64_t wrap_axis(int64_t axis, int64_t rank);

/// Reports a call that is valid in PyTorch but that Flambeau does not support.
[[noreturn]] void refuse(const Mismatch& mismatch);

}  // namespace flambeau
