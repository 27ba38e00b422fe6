// A converter turns one ATen operator, in all its overloads, into graph IR.
#pragma once

#include "frontend/aten/args.h"

namespace flambeau {

/// The tensors and numbers that an operator gives, with lists flattened.
struct Results {
  std::vector<Arg> items;

  Results() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  Results(const Tensor& tensor) : items{{tensor}} {}
  Results(const Expr& number) : items{{number}} {}
  Results(const Tensors& tensors) : items(*list_of(tensors).as<std::vector<Arg>>()) {}
  // NOLINTEND(google-explicit-constructor)

  Tensors tensors() const {
    return mapped(items, [](const Arg& item) { return std::get<Tensor>(item.value); });
  }
  Tensor tensor() const { return tensors().at(0); }
};

using Convert = std::function<Results(Builder&, Args&)>;

/// Whether a result shares memory with the first argument. It can only do so where the converter's
/// formula is a plain read of that argument.
enum class Aliasing : uint8_t {
  Never,
  Always,
  /// If PyTorch's recorded strides say so, as for `reshape` and `contiguous`.
  ByStrides,
};

struct Converter {
  /// Operator names, separated by spaces. They have no overload, and no library prefix for aten.
  std::string_view names;
  Convert convert;
  Aliasing aliasing = Aliasing::Never;
};

using Converters = std::vector<Converter>;

/// A user's converters for operators that write to no argument, by names such as
/// "mylib.op.default".
using CustomOperators = std::map<std::string, Convert>;

/// The converter for a call, found by name or derived by rule: `add_` is `add` written to its first
/// argument, and `slice_copy` is `slice` that never aliases.
struct Conversion {
  Convert convert;
  Aliasing aliasing;
  bool in_place;
};

/// `op` is as in "aten.add.Tensor".
std::optional<Conversion> find_conversion(std::string_view op);

/// The names of the operators that have converters, sorted.
std::vector<std::string> supported_operators();

/// For a converter that is built on another.
Results convert_as(std::string_view name, Builder& b, NamedArgs values, int64_t result_count = 1);
/// Like `convert_as`, with the caller's own arguments overridden by `changes`.
Results convert_with(std::string_view name, Builder& b, Args& args, NamedArgs changes);

/// "add" for "aten.add.Tensor".
std::string base_name(std::string_view op);

/// Whether a call of `op` may write to an argument, by its name alone.
bool is_in_place(std::string_view op);

}  // namespace flambeau
