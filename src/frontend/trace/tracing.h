// What flambeau.nn builds programs with, beside the converters.
#pragma once

#include "frontend/aten/converter.h"

namespace flambeau {

/// One method of a model, while it is traced.
class Method {
 public:
  explicit Method(std::string name) { module_.name = std::move(name); }

  Builder& builder() { return main_; }
  Value input(const std::string& name, const TensorType& type, const std::string& object);
  /// If it is stored in a dtype other than `dtype`, it is converted at compile time.
  Value weight(const Constant& stored, DType dtype);
  /// The state's value on entry. Methods that pass the same initial constant share the state.
  Value state(const Constant& initial);

  /// `objects` is as `Module::output_objects`. `states` are the final values of the states, in
  /// order.
  Module finish(const Tensors& outputs, std::vector<std::string> objects, const Tensors& states,
                std::string structure);

 private:
  Builder main_, prepare_;
  Module module_;
  Values states_;
};

/// Calls the converter of that name, and gives a value for each result.
Tensors convert_to_values(Builder& b, const std::string& name, NamedArgs args);

/// The tensor that has `element` at each value of the counters. If it depends on an index of an
/// enclosing formula, it is not a graph value, and can only be read inside that formula.
Tensor tensor_over(Builder& b, const Exprs& counters, const Expr& element);

/// An element, widened. Throws unless the index is proved to be in bounds, or there is a fallback.
Expr read_element(const Tensor& x, const Index& index, const std::optional<Expr>& fallback);

/// Each "{}" in the text stands for the next tensor.
void print_when_run(Builder& b, const std::string& text, const Tensors& shown);

}  // namespace flambeau
