// Turns each complex value into two real ones, its *planes*, which fuse and vectorise like any
// others. Only inputs, outputs, state and constants keep the two parts side by side.
#include "expr/complex.h"

#include "expr/traverse.h"
#include "graph/builder.h"
#include "graph/formulas.h"
#include "loops/views.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

bool is_complex_value(const Value& value) { return is_complex(value.dtype()); }

Tensor from_planes(const Tensor& re, const Tensor& im) {
  return {re.shape(), complex(re.element(), im.element())};
}

/// One plane for each real tensor, and two for each complex one.
Tensors planes_of(const Tensors& tensors) {
  Tensors planes;
  for (const Tensor& x : tensors) {
    planes.push_back(transform(x, real));
    if (is_complex(x.dtype())) planes.push_back(transform(x, imag));
  }
  return planes;
}

/// A matmul or a convolution, as four real ones. A third operand is a bias.
Tensor bilinear_by_planes(Builder& b, const Op& op, const Tensors& in) {
  const Tensors planes = planes_of(in);
  const auto product = [&](int left, int right, int bias = -1) {
    Tensors operands{planes[left], planes[2 + right]};
    if (bias >= 0 && in.size() > 2) operands.push_back(planes[4 + bias]);
    return b.emit(op, operands);
  };
  const Value first = product(0, 0, 0);
  const Expr re = first.element() - product(1, 1).element(), cross = product(0, 1, 1).element();
  return {first.shape(), complex(re, cross + product(1, 0).element())};
}

/// A scan or a scatter. Sums go plane by plane, and products by magnitude and angle.
template <class Combining>
Tensor combine_by_planes(Builder& b, Combining op, const Tensors& in) {
  const auto apply = [&](const std::function<Expr(const Expr&)>& part) {
    return b.emit(op, mapped(in, [&](const Tensor& x) {
                    return is_complex(x.dtype()) ? transform(x, part) : x;
                  }));
  };
  if (op.combiner != Combiner::Product) {
    const Value re = apply(real);
    return from_planes(re, apply(imag));
  }
  const Value magnitude = apply([](const Expr& z) { return abs(cast(DType::C128, z)); });
  op.combiner = Combiner::Sum;
  const Value turn = apply([](const Expr& z) { return angle(cast(DType::C128, z)); });
  return {turn.shape(), cast(in[0].dtype(), polar(magnitude.element(), turn.element()))};
}

constexpr int64_t kDeepestInlined = 100;

/// The complex Maps to inline here: those with a single reader, which reads each element once, or
/// once for each plane. Fusion would store their planes, because it sees each plane read twice.
ValueSet read_once(const Function& function) {
  ByValue<int> uses = count_uses(function);
  ValueSet plain, found;
  for (const Node& node : function.nodes) {
    const auto* map = node.as<Map>();
    if (map == nullptr || !nodes_of(map->body, Kind::Reduce).empty()) continue;
    for (const Value& x : node.inputs) {
      const bool is_once = guess(element_count(map->shape)) <= 2 * guess(element_count(x.shape()));
      if (plain.contains(x) && is_once && reads_of(formula_of(node), x).size() == 1) {
        found.insert(x);
      }
    }
    if (is_complex_value(node.output()) && uses[node.output()] == 1) plain.insert(node.output());
  }
  for (const Value& result : function.results) {
    if (plain.contains(result)) found.insert(result);
  }
  return found;
}

class ComplexLowering {
 public:
  /// Returns a real value over the same memory, with the two parts interleaved.
  Value interleaved(const Value& value) {
    if (!is_complex_value(value)) return value;
    const Value pairs(value.type().as_real());
    formulas_.emplace(value, as_complex(pairs));
    return pairs;
  }

  /// Gives the function's results, as formulas over real values.
  Tensors lower_nodes(Builder& b, const Function& function) {
    const ValueSet inlined = read_once(function);
    for (const Node& node : function.nodes) {
      b.set_origin(node.origin);
      const Tensors in = current(node.inputs);
      const bool has_complex =
          std::ranges::any_of(joined(node.inputs, node.outputs), is_complex_value);
      if (has_complex && is_computation(node.op)) {
        const Tensor y = lower_computation(b, node, in);
        if (inlined.contains(node.output()) && y.element()->depth < kDeepestInlined) {
          formulas_.emplace(node.output(), y);
        } else {
          define(node.outputs, mapped(planes_of({y}), [&](const Tensor& x) { return b.emit(x); }));
        }
        continue;
      }
      if (has_complex && node.is<Call>()) {
        throw UnsupportedError(
            cat(node.as<Call>()->function, " cannot take or give complex tensors"));
      }
      Node kept{node.op,
                mapped(planes_of(in), [&](const Tensor& x) { return b.emit(x); }),
                new_planes(node.outputs),
                {},
                node.origin};
      for (const Function& region : node.regions) kept.regions.push_back(lower_region(b, region));
      b.append(std::move(kept));
    }
    return current(function.results);
  }

 private:
  Tensors current(const Values& values) const {
    return mapped(values, [&](const Value& value) {
      return formulas_.contains(value) ? formulas_.at(value) : Tensor(value);
    });
  }

  void define(const Values& values, const Values& planes) {
    auto next = planes.begin();
    for (const Value& value : values) {
      const Value& first = *next++;
      formulas_.emplace(value,
                        is_complex_value(value) ? from_planes(first, *next++) : Tensor(first));
    }
  }

  /// Makes two new planes for each complex value. A real value is returned unchanged.
  Values new_planes(const Values& values) {
    Values planes;
    for (const Value& value : values) {
      const TensorType type{real_type(value.dtype()), value.shape()};
      planes = joined(std::move(planes),
                      is_complex_value(value) ? Values{Value(type), Value(type)} : Values{value});
    }
    define(values, planes);
    return planes;
  }

  Function lower_region(const Builder& parent, const Function& region) {
    Builder b(&parent);
    const Values params = new_planes(region.params);
    Function lowered = b.finish(planes_of(lower_nodes(b, region)));
    lowered.params = params;
    return lowered;
  }

  static Tensor lower_computation(Builder& b, const Node& node, const Tensors& in) {
    if (node.is<Matmul>() || node.is<Conv>()) return bilinear_by_planes(b, node.op, in);
    if (const auto* scan = node.as<Scan>()) return combine_by_planes(b, *scan, in);
    if (const auto* scatter = node.as<Scatter>()) return combine_by_planes(b, *scatter, in);
    if (has_formula(node.op)) return flambeau::define(node.op, in);
    throw UnsupportedError(cat(name_of(node.op), " does not take complex tensors"));
  }

  ByValue<Tensor> formulas_;
};

bool has_complex_values(const Function& function) {
  return std::ranges::any_of(function.params, is_complex_value) ||
         std::ranges::any_of(function.nodes, [](const Node& node) {
           return std::ranges::any_of(node.outputs, is_complex_value) ||
                  std::ranges::any_of(node.regions, has_complex_values);
         });
}

}  // namespace

Module lower_complex(Module module) {
  if (!has_complex_values(module.main) &&
      std::ranges::none_of(module.constants, is_complex_value, &Constant::value)) {
    return module;
  }
  require(!has_complex_values(module.prepare), "prepare cannot compute complex tensors");
  ComplexLowering lowering;
  ByValue<Value> stored;
  for (Constant& constant : module.constants) {
    constant.value =
        stored.emplace(constant.value, lowering.interleaved(constant.value)).first->second;
  }
  Values params;
  for (Parameter& parameter : module.parameters) {
    const Value& param = module.main.params[params.size()];
    parameter.is_complex |= is_complex_value(param);
    if (parameter.initial && parameter.is_complex) {
      parameter.initial = stored.at(*parameter.initial);
    }
    params.push_back(lowering.interleaved(param));
  }
  Builder b;
  Tensors results = lowering.lower_nodes(b, module.main);
  for (int64_t i = 0; i < std::ssize(results); ++i) {
    if (!is_complex(results[i].dtype())) continue;
    results[i] = as_real(results[i]);
    if (i < std::ssize(module.outputs)) module.complex_outputs.push_back(i);
  }
  module.main = b.finish(results);
  module.main.params = params;
  return module;
}

}  // namespace flambeau
