#include "frontend/trace/tracing.h"

#include "abi/kv_cache_layout.h"
#include "expr/traverse.h"
#include "frontend/aten/support/shapes.h"
#include "loops/views.h"

namespace flambeau {
namespace {

constexpr const char* kBeginStep = "flambeau.cache.begin";

/// Where each of [tokens, keys and values, heads, width] goes, given a pool of its own offsets.
Tensor places_in_pool(const Tensors& operands, const Shape& shape) {
  const PagedOperands x(operands);
  return compute(shape, [&](const Index& i) {
    const Expr position = x.position(i[0]), place = position % kPageTokens,
               page = x.page(x.sequence(i[0]), position / kPageTokens);
    return select(eq(i[1], 0), x.key(page, i[2], place, i[3]), x.value(page, i[2], place, i[3]));
  });
}

}  // namespace

Value Method::input(const std::string& name, const TensorType& type, const std::string& object) {
  module_.parameters.push_back({.name = name, .object = object});
  return main_.parameter(type, name);
}

void Method::add_constant(const Constant& constant) { module_.constants.push_back(constant); }

Value Method::weight(const Constant& stored, DType dtype) {
  add_constant(stored);
  if (stored.value.dtype() == dtype) return stored.value;
  return module_.prepare.results.emplace_back(prepare_.emit(cast(dtype, stored.value)));
}

Value Method::state(const Constant& initial) {
  add_constant(initial);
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
  for (const Expr& size : shape) b.assume(size >= 0, "expected a size, got {}", {size});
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
  b.emit_all(Call{.function = "flambeau.print",
                  .objects = std::vector<std::string>(shown.size()),
                  .text = text},
             mapped(shown, [](const Tensor& x) {
               return cast(is_float(x.dtype()) ? DType::F64 : DType::I64, x);
             }));
}

CacheStepCalls::CacheStepCalls(Builder& b, const Tensor& cache, const Tensor& sequences,
                               const Tensor& counts, const Expr& tokens) {
  for (const Tensor& x : {sequences, counts}) {
    require(x.rank() == 1 && x.dtype() == DType::I64, "sequences and counts must be int64 vectors");
  }
  const Expr most_pages = symbol("pages", {1, Interval::kMax}), blocks = symbol("blocks");
  const auto table = [](Shape shape) { return TensorType{DType::I64, std::move(shape)}; };
  results_ = b.emit_all(
      Call{.function = kBeginStep,
           .results = {object_type(), table({tokens}), table({sequences.size(0), most_pages}),
                       table({tokens, 2}), table({blocks, 2})},
           .objects = {kCacheType, "", "", kStepType, "", "", "", ""},
           .sizes = {most_pages, blocks},
           .numbers = {tokens}},
      {cache, sequences, counts});
}

Value CacheStepCalls::attend(Builder& b, int64_t layer, const Tensors& query_key_value,
                             const PagedAttention& op, DType page_dtype) const {
  const Tensor &query = query_key_value.at(0), &key = query_key_value.at(1),
               &value = query_key_value.at(2);
  require(query.rank() == 3 && key.rank() == 3,
          "expected queries and keys of [tokens, heads, width]");
  const Expr pages = symbol("pages", {1, Interval::kMax});
  const Value &step = results_[0],
              empty = b.emit(Call{.function = "flambeau.cache.open",
                                  .results = {{page_dtype,
                                               {pages, 2, key.size(1), key.size(2) * kPageTokens}}},
                                  .objects = {kStepType, ""},
                                  .sizes = {pages},
                                  .numbers = joined({layer, op.window}, key.shape()),
                                  .writable = true},
                             {step});
  const Tensors tables = tensors_of(part(results_, 2));
  const Tensor updates =
      concat({unsqueeze(cast(page_dtype, key), 1),
              unsqueeze(cast(page_dtype, aten::with_shape(b, value, key.shape())), 1)},
             1);
  const Value pool =
      b.emit(Scatter{.parallel_axes = {0, 1, 2, 3}},
             {empty, places_in_pool(joined({key, iota(empty.shape())}, tables), updates.shape()),
              updates});
  b.emit_all(
      Call{.function = "flambeau.cache.close", .objects = {kStepType, ""}, .numbers = {layer}},
      {step, pool});
  return b.emit(cast(query.dtype(), b.emit(op, joined({query, pool}, tables))));
}

void commit_cache_steps(Function& function) {
  std::vector<Node> commits;
  for (const Node& node : function.nodes) {
    if (!node.is<Call>() || node.as<Call>()->function != kBeginStep) continue;
    commits.push_back(
        {Call{.function = "flambeau.cache.commit", .objects = {kStepType}}, {node.output()}});
  }
  function.nodes = joined(std::move(function.nodes), commits);
}

}  // namespace flambeau
