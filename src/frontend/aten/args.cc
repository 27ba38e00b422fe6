#include "frontend/aten/args.h"

#include "graph/settings.h"

namespace flambeau {
namespace {

std::string describe(const Arg& arg) {
  return std::visit(Overloaded{
                        [](std::monostate) -> std::string { return "None"; },
                        [](const Tensor&) -> std::string { return "a tensor"; },
                        [](const std::vector<Arg>&) -> std::string { return "a list"; },
                        [](const Opaque& opaque) {
                          return opaque.kind == "dtype" ? opaque.text : "a " + opaque.kind;
                        },
                        [](const auto& plain) { return cat(plain); },
                    },
                    arg.value);
}

template <class T>
const T& expect(const Arg& arg, const std::string& name, std::string_view expected) {
  if (arg.as<T>() == nullptr) refuse({cat(expected, " for '", name, "'"), describe(arg)});
  return *arg.as<T>();
}

int64_t literal_integer(const Expr& number, const std::string& name) {
  const std::optional<int64_t> value = number.as_int();
  if (!value) {
    refuse({cat("a fixed integer for '", name, "'"), cat(number), "export with this size static"});
  }
  return checked_setting(*value);
}

}  // namespace

void refuse(const Mismatch& mismatch) { throw UnsupportedError(describe(mismatch)); }

int64_t wrap_axis(int64_t axis, int64_t rank) {
  const int64_t count = std::max<int64_t>(rank, 1);
  require(-count <= axis && axis < count, "axis ", axis, " is out of range for rank ", rank);
  return axis < 0 ? axis + count : axis;
}

Operand::Operand(const Expr& number)
    : tensor({}, number.type() == DType::Index ? cast(DType::I64, number) : number),
      is_number(true) {}

bool Args::has(const std::string& name) const {
  return values_.contains(name) && values_.at(name).as<std::monostate>() == nullptr;
}

std::string Args::either(std::initializer_list<const char*> names) const {
  return *std::find_if(names.begin(), names.end() - 1, [&](const char* name) { return has(name); });
}

template <class T>
const T& Args::get(const std::string& name, std::string_view expected) {
  read_.insert(name);
  return expect<T>(values_[name], name, expected);
}

Tensor Args::tensor(const std::string& name) { return get<Tensor>(name, "a tensor"); }

std::optional<Tensor> Args::optional_tensor(const std::string& name) {
  return has(name) ? std::optional(tensor(name)) : std::nullopt;
}

Tensors Args::tensors(const std::string& name) {
  return mapped(get<std::vector<Arg>>(name, "a list"),
                [&](const Arg& item) { return expect<Tensor>(item, name, "tensors"); });
}

std::vector<std::optional<Tensor>> Args::optional_tensors(const std::string& name) {
  return mapped(get<std::vector<Arg>>(name, "a list"), [&](const Arg& item) {
    return item.as<std::monostate>() != nullptr
               ? std::nullopt
               : std::optional(expect<Tensor>(item, name, "tensors"));
  });
}

Operand Args::operand(const std::string& name) {
  return is_tensor(name) ? tensor(name) : Operand(number(name));
}

Expr Args::number(const std::string& name, const std::optional<Expr>& fallback) {
  return fallback && !has(name) ? *fallback : get<Expr>(name, "a number");
}

Exprs Args::numbers(const std::string& name) {
  if (!has(name)) return {};
  if (values_.at(name).as<Expr>() != nullptr) return {number(name)};
  return mapped(get<std::vector<Arg>>(name, "a list"),
                [&](const Arg& item) { return expect<Expr>(item, name, "numbers"); });
}

int64_t Args::integer(const std::string& name, std::optional<int64_t> fallback) {
  return fallback && !has(name) ? *fallback : literal_integer(number(name), name);
}

double Args::real(const std::string& name, std::optional<double> fallback) {
  if (fallback && !has(name)) return *fallback;
  const std::optional<double> value = number(name).as_real();
  if (!value) refuse({cat("a fixed number for '", name, "'"), cat(number(name))});
  return *value;
}

Ints Args::integers(const std::string& name) {
  return mapped(numbers(name), [&](const Expr& e) { return literal_integer(e, name); });
}

Ints Args::per_axis(const std::string& name, int64_t count, const Ints& fallback) {
  Ints given = integers(name);
  if (given.empty()) given = fallback;
  if (given.size() == 1) given.resize(count, Ints::value_type{given[0]});
  require(std::ssize(given) == count, "expected ", count, " values for '", name, "', got ",
          given.size());
  return given;
}

std::string Args::text(const std::string& name, const std::string& fallback) {
  return has(name) ? get<std::string>(name, "a string") : fallback;
}

std::optional<DType> Args::dtype(const std::string& name) {
  return has(name) ? std::optional(get<DType>(name, "a supported dtype")) : std::nullopt;
}

DType Args::result_dtype(DType usual) {
  return dtype().value_or(dtype("out_dtype").value_or(usual));
}

int64_t Args::axis(const std::string& name, int64_t rank, std::optional<int64_t> fallback) {
  return wrap_axis(integer(name, fallback), rank);
}

Ints Args::ordered_axes(const std::string& name, int64_t rank) {
  const Ints given = mapped(integers(name), [&](int64_t axis) { return wrap_axis(axis, rank); });
  return rank == 0 ? Ints() : given;
}

void Args::exchange(NamedArgs& others) {
  for (auto& [name, value] : others) std::swap(value, values_[name]);
}

Ints Args::axes(const std::string& name, int64_t rank) {
  Ints given = ordered_axes(name, rank);
  std::ranges::sort(given);
  require(std::ranges::adjacent_find(given) == given.end(), "an axis is repeated in '", name, "'");
  return given.empty() ? sequence(0, rank) : given;
}

const NamedArgs& Args::read_all() {
  for (const auto& [name, arg] : values_) read_.insert(name);
  return values_;
}

void Args::require_all_read() const {
  // These say where and how a tensor is stored. That only affects whether two tensors alias, which
  // is taken from the recorded strides instead.
  constexpr std::array<std::string_view, 5> kPlacement{"device", "layout", "pin_memory",
                                                       "memory_format", "non_blocking"};
  for (const auto& [name, arg] : values_) {
    if (!has(name) || read_.contains(name) || contains(kPlacement, name)) continue;
    refuse(
        {cat("no argument '", name, "', which is not implemented"), cat(name, "=", describe(arg))});
  }
}

}  // namespace flambeau
