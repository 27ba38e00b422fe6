#include "frontend/trace/tracing.h"

#include "expr/traverse.h"
#include "frontend/trace/kv_cache.h"
#include "loops/views.h"

namespace flambeau {

Value Method::input(const std::string& name, const TensorType& type, const std::string& object) {
  module_.parameters.push_back({.name = name, .object = object});
  return main_.parameter(type, name);
}

Value Method::weight(const Constant& stored, DType dtype) {
  module_.constants.push_back(stored);
  if (stored.value.dtype() == dtype) return stored.value;
  return module_.prepare.results.emplace_back(prepare_.emit(cast(dtype, stored.value)));
}

Value Method::state(const Constant& initial) {
  module_.constants.push_back(initial);
  module_.parameters.push_back({.name = initial.name, .initial = initial.value});
  return states_.emplace_back(main_.parameter(initial.value.type(), initial.name));
}

Module Method::finish(const Tensors& outputs, std::vector<std::string> objects,
                      const Tensors& states, std::string structure) {
  Tensors results = outputs;
  size_t next = 0;
  for (Parameter& parameter : module_.parameters) {
    if (!parameter.initial) continue;
    parameter.written = Value::behind(states.at(next)) != states_[next];
    if (parameter.written) results.push_back(states[next]);
    ++next;
  }
  module_.prepare = prepare_.finish(tensors_of(module_.prepare.results));
  module_.main = main_.finish(results);
  commit_cache_steps(module_.main);
  module_.outputs =
      mapped(sequence(0, std::ssize(outputs)), [](int64_t i) { return cat("output_", i); });
  module_.output_objects = std::move(objects);
  module_.structure = std::move(structure);
  return std::move(module_);
}

Tensors convert_to_values(Builder& b, const std::string& name, NamedArgs args) {
  require(find_conversion("aten." + name).has_value(), "there is no converter for ", name);
  return mapped(convert_as(name, b, std::move(args)).tensors(),
                [&](const Tensor& x) -> Tensor { return b.emit(x); });
}

Tensor tensor_over(Builder& b, const Exprs& counters, const Expr& element) {
  const Shape shape = extents_of(counters);
  const Tensor formula(shape, substitute(element, counters, coordinates(shape)));
  const auto is_outer = [&](const Expr& v) { return v.is_counter() && !contains(counters, v); };
  for (const Expr& part : joined(shape, {element})) {
    if (std::ranges::any_of(free_variables(part), is_outer)) return formula;
  }
  for (const Expr& size : shape) b.assume(size >= 0, "expected a size", {size}, "{}");
  return b.emit(formula);
}

Expr read_element(const Tensor& x, const Index& index, const std::optional<Expr>& fallback) {
  const Index at = mapped(index, [](const Expr& i) {
    require(is_integer(i.type()), "an index must be an integer, not ", i.type());
    return cast(DType::Index, i);
  });
  require(std::ssize(at) == x.rank(), "a tensor of rank ", x.rank(), " is read with ", at.size(),
          " indices");
  if (fallback) return read_or(widen(x), at, cast(widened(x.dtype()), *fallback));
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    require(proved(in_range(at[axis], x.size(axis))), "the index ", at[axis],
            " may be outside axis ", axis, ", of size ", x.size(axis),
            "; give a value for that case with `otherwise`");
  }
  return widen(x(at));
}

void print_when_run(Builder& b, const std::string& text, const Tensors& shown) {
  const Values wide = mapped(shown, [&](const Tensor& x) {
    return b.emit(cast(is_float(x.dtype()) ? DType::F64 : DType::I64, x));
  });
  b.append(call_node<builtin::Print>({.text = text, .shown = wide}));
}

}  // namespace flambeau
