#include "tracer.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "expr/syntax.h"
#include "frontend/trace/kv_cache.h"
#include "frontend/trace/stored_weight.h"
#include "frontend/trace/tracing.h"
#include "io/tensor_files.h"
#include "loops/views.h"

namespace nb = nanobind;

namespace flambeau {
namespace {

DType dtype_named(const std::string& name) {
  const std::optional<DType> dtype = parse_dtype(name);
  if (!dtype || *dtype == DType::Index) throw InputError(cat("there is no dtype '", name, "'"));
  return *dtype;
}

/// Wraps a dtype among a converter's arguments, where a plain string would be taken as text.
struct DTypeArgument {
  DType dtype;
};

Arg to_arg(nb::handle value) {
  if (value.is_none()) return {};
  if (nb::isinstance<Tensor>(value)) return {nb::cast<Tensor>(value)};
  if (nb::isinstance<Expr>(value)) return {nb::cast<Expr>(value)};
  if (nb::isinstance<DTypeArgument>(value)) return {nb::cast<DTypeArgument>(value).dtype};
  if (nb::isinstance<nb::str>(value)) return {nb::cast<std::string>(value)};
  return {mapped(nb::cast<std::vector<nb::object>>(value), to_arg)};
}

nb::object from_arg(const Arg& arg) {
  return std::visit(
      Overloaded{
          [](std::monostate) { return nb::object(nb::none()); },
          [](DType dtype) { return nb::cast(std::string(long_name(dtype))); },
          [](const std::vector<Arg>& items) { return nb::cast(mapped(items, from_arg)); },
          [](const Opaque& opaque) { return nb::cast(opaque.text); },
          [](const auto& plain) { return nb::cast(plain, nb::rv_policy::copy); },
      },
      arg.value);
}

nb::object value_of(const Expr& e) {
  if (e.kind() != Kind::Const) return nb::none();
  if (e.type() == DType::Bool) return nb::bool_(e.is(1));
  return is_float(e.type()) ? nb::cast(e.as_real()) : nb::cast(e.as_int());
}

void bind_expressions(nb::module_& module) {
  nb::class_<Expr>(module, "Expr")
      .def(nb::init<bool>())
      .def(nb::init<int64_t>())
      .def(nb::init<double>())
      .def_prop_ro("value", value_of)
      .def_prop_ro("dtype", [](const Expr& e) { return std::string(long_name(e.type())); })
      .def_prop_ro("is_float", [](const Expr& e) { return is_float(e.type()); })
      .def_prop_ro("is_index", [](const Expr& e) { return e.type() == DType::Index; })
      .def("cast",
           [](const Expr& e, const std::string& dtype) { return cast(dtype_named(dtype), e); })
      .def("__str__", [](const Expr& e) { return cat(e); });
  module.def(
      "symbol",
      [](const std::string& name, int64_t least, std::optional<int64_t> most) {
        return symbol(name, {least, most.value_or(Interval::kMax)});
      },
      nb::arg(), nb::arg(), nb::arg().none());
  module.def("apply", [](const std::string& name, Exprs args) {
    const auto* syntax = std::ranges::find(kSyntax, name, &Syntax::spelling);
    if (syntax == kSyntax.end()) return call(name, std::move(args));
    require(syntax->arity == std::ssize(args), name, " takes ", syntax->arity, " operands");
    return make(syntax->kind, std::move(args));
  });
  module.def("counter", [](const Expr& extent) { return counter("k", extent); });
  module.def("reduce", [](const std::string& combiner, const Exprs& counters, const Expr& body) {
    require(contains(kCombiners, combiner), "expected one of ", join(kCombiners), ", got '",
            combiner, "'");
    return reduce(static_cast<Combiner>(position_of(kCombiners, combiner)), counters, body);
  });
}

void bind_tensors(nb::module_& module) {
  nb::class_<DTypeArgument>(module, "DType")
      .def("__init__", [](DTypeArgument* self, const std::string& name) {
        new (self) DTypeArgument{dtype_named(name)};
      });
  nb::class_<TensorType>(module, "TensorType")
      .def("__init__", [](TensorType* self, const std::string& dtype, Shape shape) {
        for (const Expr& size : shape) {
          require(size.type() == DType::Index && !refuted(size >= 0), size, " is not a size");
        }
        new (self) TensorType{dtype_named(dtype), std::move(shape)};
      });
  nb::class_<Tensor>(module, "Tensor")
      .def_prop_ro("shape", [](const Tensor& x) { return x.shape(); })
      .def_prop_ro("dtype", [](const Tensor& x) { return std::string(long_name(x.dtype())); })
      .def("read", read_element, nb::arg(), nb::arg().none());
  nb::class_<Constant>(module, "Constant")
      .def("__init__",
           [](Constant* self, const std::string& name, const TensorType& type,
              const HostArray& bytes) { new (self) Constant{Value(type), name, bytes_of(bytes)}; })
      .def_prop_ro("shape",
                   [](const Constant& c) {
                     return mapped(c.value.shape(), [](const Expr& n) { return n->value; });
                   })
      .def_prop_ro("dtype",
                   [](const Constant& c) { return std::string(long_name(c.value.dtype())); });
  module.def("read_safetensors", [](const std::filesystem::path& path) {
    std::map<std::string, Constant> constants;
    for (const auto& [name, stored] : read_tensors(path)) {
      require(!stored.is_column_major, "the weight '", name, "' is in Fortran's order");
      const Value value(TensorType{stored.dtype, {stored.shape.begin(), stored.shape.end()}});
      constants.emplace(name, Constant{value, name, stored.data});
    }
    return constants;
  });
}

void bind_builder(nb::module_& module) {
  module.def("levels_of", [](const std::string& codes) {
    return number_format("f32").storing(codes).codes->levels();
  });
  nb::class_<Builder>(module, "Builder")
      .def("convert",
           [](Builder& b, const std::string& name, const nb::dict& given) {
             NamedArgs args;
             for (const auto& [key, value] : given) {
               args[nb::cast<std::string>(key)] = to_arg(value);
             }
             return convert_to_values(b, name, std::move(args));
           })
      .def("compute",
           [](Builder& b, const Exprs& counters, const Expr& element, const std::string& dtype) {
             return tensor_over(b, counters, cast(dtype_named(dtype), element));
           })
      .def("item", [](Builder& b, const Tensor& scalar) { return b.item(scalar); })
      .def("assume", [](Builder& b, const Expr& condition,
                        const std::string& message) { b.assume(condition, message); })
      .def("locate",
           [](Builder& b, const std::string& op, const std::string& path,
              const std::string& location) {
             b.set_origin(std::make_shared<const Origin>(Origin{op, path, location, ""}));
           })
      .def("print", print_when_run)
      .def("dequantise",
           [](Builder& b, const Tensors& parts, const std::string& codes, int64_t bias,
              int64_t depth, int64_t block, int64_t super_block, bool has_zeros,
              bool is_reordered) -> Tensor {
             const StoredWeight weight{codes,       bias,      depth,       block,
                                       super_block, has_zeros, is_reordered};
             return weight.dequantise(b, parts);
           })
      .def("ragged_attention",
           [](Builder& b, const Tensors& in, double scale, bool causal) -> Tensor {
             return b.emit(RaggedAttention{scale, causal}, in);
           })
      .def("call", [](Builder& b, const std::string& function, const Tensors& operands,
                      Types results, std::vector<std::string> objects) {
        return tensors_of(
            b.emit_all(Call{function, std::move(results), std::move(objects)}, operands));
      });
  nb::class_<CacheStepCalls>(module, "CacheStep")
      .def(nb::init<Builder&, const Tensor&, const Tensor&, const Tensor&, const Expr&>())
      .def_prop_ro("positions",
                   [](const CacheStepCalls& step) -> Tensor { return step.positions(); })
      .def("append",
           [](const CacheStepCalls& step, Builder& b, int64_t layer, const Tensors& tables,
              const Tensor& key, const Tensor& value, int64_t window,
              const std::string& dtype) -> Tensor {
             return step.append(b, layer, tables, key, value, window, dtype_named(dtype));
           })
      .def("attend",
           [](const CacheStepCalls& step, Builder& b, const Tensors& in, const Tensors& ahead,
              double scale, int64_t window, double softcap, bool causal, bool has_bias,
              bool has_sinks, bool chunked) -> Tensor {
             return step.attend(b, {scale, window, softcap, causal, has_bias, has_sinks, chunked},
                                in, ahead.empty() ? std::nullopt : std::optional(ahead[0]));
           })
      .def_static("products", &CacheStepCalls::products)
      .def_static(
          "top_k",
          [](Builder& b, const Tensor& rows, const Tensor& padding, int64_t count) -> Tensor {
            return b.emit(Argsort{1, true, count, true}, {rows, padding});
          })
      .def("history",
           [](const CacheStepCalls& step, Builder& b, int64_t layer, const Tensors& tables,
              const Tensor& x,
              int64_t count) -> Tensor { return step.history(b, layer, tables, x, count); })
      .def("recur",
           [](const CacheStepCalls& step, Builder& b, int64_t layer, const Tensors& tables,
              const Tensors& in) -> Tensor { return step.recur(b, layer, tables, in); })
      .def("state_tables", &CacheStepCalls::state_tables)
      .def("own_tables", &CacheStepCalls::own_tables)
      .def("tables_of_sources", &CacheStepCalls::tables_of_sources);
  nb::class_<Method>(module, "Method")
      .def(nb::init<std::string>())
      .def_prop_ro("builder", &Method::builder)
      .def("input",
           [](Method& m, const std::string& name, const TensorType& type,
              const std::string& object) -> Tensor { return m.input(name, type, object); })
      .def("weight",
           [](Method& m, const Constant& stored, const std::string& dtype) -> Tensor {
             return m.weight(stored, dtype_named(dtype));
           })
      .def("state", [](Method& m, const Constant& initial) -> Tensor { return m.state(initial); })
      .def("finish", &Method::finish);
}

}  // namespace

Bytes bytes_of(const HostArray& array) {
  return {{static_cast<const char*>(array.data()), array.nbytes()},
          std::make_shared<HostArray>(array)};
}

Convert python_converter(const nb::callable& function) {
  return [function](Builder& b, Args& args) -> Results {
    nb::dict given;
    for (const auto& [name, arg] : args.read_all()) given[name.c_str()] = from_arg(arg);
    return nb::cast<Tensors>(function(nb::cast(b, nb::rv_policy::reference), given));
  };
}

void bind_tracer(nb::module_& module) {
  bind_expressions(module);
  bind_tensors(module);
  bind_builder(module);
}

}  // namespace flambeau
