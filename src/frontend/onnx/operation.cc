#include "frontend/onnx/operation.h"

#include "frontend/aten/support/shapes.h"
#include "frontend/onnx/import.h"

namespace flambeau::onnx {

Tensors aten_results(Builder& b, std::string_view name, const GivenArgs& args, int64_t count) {
  NamedArgs values;
  for (const auto& [key, given] : args) values.emplace(key, given.arg);
  return convert_as(name, b, std::move(values), count).tensors();
}

Tensors alike(Tensors tensors) {
  for (const Tensor& x : tensors) {
    require(x.dtype() == tensors[0].dtype(), "expected inputs of one type, got ",
            long_name(tensors[0].dtype()), " and ", long_name(x.dtype()));
  }
  return tensors;
}

bool follows_from_sizes(const Expr& number) {
  const auto is_an_inputs = [](const Expr& size) { return !size->label.empty(); };
  return std::ranges::all_of(free_variables(number), is_an_inputs);
}

int64_t checked_axis(int64_t axis, int64_t rank) {
  require(rank > 0, "a scalar has no axis ", axis);
  return wrap_axis(axis, rank);
}

Shape checked_shape(Builder& b, const Exprs& sizes) {
  require_countable(sizes);
  return mapped(sizes, [&](const Expr& size) {
    require(size.type() == DType::Index, "expected sizes that are integers");
    b.assume(size >= 0, "expected a size", {size}, "{}");
    // A number that is read from data has no bounds of its own, which the simplifier needs.
    return size.kind() == Kind::Var ? max(size, 0) : size;
  });
}

Tensor Operation::as(std::string_view op, const Tensors& inputs) {
  const int64_t version = integer("opset", kNewestOpset);
  const Convert* convert = find_converter(op, version);
  require(convert != nullptr, "there is no converter for ", op);
  Operation other(b, scope_, node_, Outputs(inputs).items, attributes_);
  other.opset_ = version;
  Tensor result = (*convert)(other).items.at(0).tensor();
  read_.merge(other.read_);
  return result;
}

Binding Operation::input(int64_t position) {
  read_inputs_.insert(position);
  return position < input_count() ? inputs_[position] : Binding();
}

Tensor Operation::tensor(int64_t position, int64_t least_rank, int64_t most_rank) {
  Tensor x = tensor(position);
  require(least_rank <= x.rank() && x.rank() <= most_rank, "expected input ", position,
          " to have rank ", least_rank,
          most_rank == least_rank   ? ""
          : most_rank == kAxes.most ? " or more"
                                    : cat(" to ", most_rank),
          ", got ", x.rank());
  return x;
}

std::optional<Tensor> Operation::optional(int64_t position) {
  return has(position) ? std::optional(tensor(position)) : std::nullopt;
}

Tensors Operation::tensors() {
  require(input_count() > 0, "expected at least one input");
  return alike(mapped(sequence(0, input_count()), [&](int64_t i) { return tensor(i); }));
}

Expr Operation::scalar(int64_t position) {
  return inlined(aten::view_as(b, tensor(position), {})).element();
}

Exprs Operation::numbers(int64_t position) {
  const Tensor x = aten::flattened(tensor(position));
  const int64_t count = fixed(x.size(0));
  require(count <= KnownNumbers::kMostElements, "input ", position, " has too many elements");
  return mapped(sequence(0, count), [&](int64_t k) { return b.item(pick(x, 0, k)); });
}

Expr Operation::number(int64_t position) { return b.item(aten::view_as(b, tensor(position), {})); }

Ints Operation::integers(int64_t position) {
  return mapped(numbers(position), [&](const Expr& e) { return fixed(e); });
}

double Operation::real(int64_t position) {
  const std::optional<double> value = number(position).as_real();
  if (!value) refuse({cat("a constant for input ", position), "one that is computed on each call"});
  return *value;
}

int64_t Operation::fixed(const Expr& number) const {
  if (const std::optional<int64_t> value = number.as_int()) return *value;
  if (is_float(number.type()) || !follows_from_sizes(number)) {
    refuse({"an axis, a count or a flag that is known when compiling", "one that depends on data",
            "store it in the model as a constant"});
  }
  if (!has_examples()) {
    throw DependsOnSizes(describe({"a fixed number", cat(number), std::string(kGiveShapes)}));
  }
  const Expr example = with_guesses(number);
  b.assume(eq(number, example),
           cat("the model was compiled for sizes where ", number, " is ", example));
  return flambeau::constant(cast(DType::Index, example));
}

Tensor Operation::inlined(const Tensor& x) const {
  if (!element_count(x.shape()).is(1)) return x;
  const Expr element = scope_.context().known->evaluate(b, x(Index(x.rank())));
  return element.kind() == Kind::Const ? full(x.shape(), element) : x;
}

template <class T>
const T& Operation::get(std::string_view name, std::string_view expected) {
  read_.emplace(name);
  const auto found = attributes_.find(name);
  require(found != attributes_.end(), "the attribute '", name, "' is missing");
  const T* value = std::get_if<T>(&found->second.value);
  require(value != nullptr, "expected the attribute '", name, "' to be ", expected);
  return *value;
}

template <class T>
std::vector<T> Operation::list(std::string_view name, std::string_view expected) {
  read_.emplace(name);
  const auto found = attributes_.find(name);
  const auto* integers =
      found == attributes_.end() ? nullptr : std::get_if<Ints>(&found->second.value);
  if (found == attributes_.end() || (integers != nullptr && integers->empty())) return {};
  return get<std::vector<T>>(name, expected);
}

int64_t Operation::integer(std::string_view name, std::optional<int64_t> fallback) {
  return fallback && !has(name) ? *fallback : get<int64_t>(name, "an integer");
}

double Operation::real(std::string_view name, double fallback) {
  return has(name) ? get<double>(name, "a float") : fallback;
}

std::string Operation::text(std::string_view name, const std::string& fallback) {
  return has(name) ? get<std::string>(name, "a string") : fallback;
}

int64_t Operation::choice(std::string_view name, const std::vector<std::string>& choices) {
  const std::string given = text(name, choices.at(0));
  if (!contains(choices, given)) refuse({cat("'", name, "' to be one of ", join(choices)), given});
  return position_of(choices, given);
}

Ints Operation::integers(std::string_view name, const Ints& fallback) {
  const Ints given = list<int64_t>(name, "integers");
  return given.empty() ? fallback : given;
}

std::vector<double> Operation::reals(std::string_view name) { return list<double>(name, "floats"); }

std::vector<std::string> Operation::texts(std::string_view name) {
  return list<std::string>(name, "strings");
}

DType Operation::dtype(std::string_view name, std::optional<DType> fallback) {
  const ElementType element{integer(name, 0)};
  const std::optional<DType> dtype = element.code == 0 ? fallback : element.dtype();
  if (!dtype) refuse({cat("a supported element type for '", name, "'"), element.name()});
  return *dtype;
}

int64_t Operation::axis(std::string_view name, int64_t rank, std::optional<int64_t> fallback) {
  return checked_axis(integer(name, fallback), rank);
}

Binding Operation::constant(std::string_view name) {
  return constant(get<StoredTensor>(name, "a tensor"));
}

Bindings Operation::run(std::string_view name, Builder& into, const Bindings& inputs) {
  Bindings results =
      scope_.run_nested(*get<std::shared_ptr<const Graph>>(name, "a graph"), into, inputs);
  if (std::ranges::any_of(results, &Binding::is_guess)) throw FollowsObstacle("");
  return results;
}

Exprs Operation::numbers(std::string_view name, std::optional<int64_t> position) {
  if (position && has(*position)) return numbers(*position);
  const Ints given = integers(name);
  return {given.begin(), given.end()};
}

Ints Operation::axes(std::string_view name, std::optional<int64_t> position, int64_t rank) {
  Ints axes;
  for (const Expr& given : numbers(name, position)) {
    const int64_t axis = checked_axis(fixed(given), rank);
    require(!contains(axes, axis), "the axis ", axis, " is repeated");
    axes.push_back(axis);
  }
  return axes;
}

void Operation::require_default(std::string_view name, int64_t usual) {
  const int64_t given = integer(name, usual);
  if (given != usual) refuse({cat(name, "=", usual), cat(name, "=", given)});
}

std::vector<std::string> Operation::unread() const {
  std::vector<std::string> reasons;
  for (const auto& [name, attribute] : attributes_) {
    if (!read_.contains(name)) {
      reasons.push_back(cat("its attribute '", name, "' is not supported"));
    }
  }
  for (int64_t i = 0; i < input_count(); ++i) {
    if (has(i) && !read_inputs_.contains(i)) {
      reasons.push_back(cat("its input ", i, " is not supported"));
    }
  }
  return reasons;
}

}  // namespace flambeau::onnx
