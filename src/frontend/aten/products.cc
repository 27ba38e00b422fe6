#include "frontend/aten/products.h"

#include "frontend/aten/families.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/statistics.h"

namespace flambeau::aten {
namespace {

/// Requires equal dtypes, as PyTorch does. The graph itself would allow float32 times a half type.
Value emit_product(Builder& b, const Op& op, const Tensors& in) {
  require(in[0].dtype() == in[1].dtype(), "expected factors of one dtype, got ",
          long_name(in[0].dtype()), " and ", long_name(in[1].dtype()));
  return b.emit(op, in);
}

/// The leading axes of `x` become rows, so that there is one large product.
Tensor by_matrix(Builder& b, const Tensor& x, const Tensor& matrix, bool transposed) {
  const Shape leading = without(x.shape(), x.rank() - 1);
  const Tensor y = emit_product(b, Matmul{transposed},
                                {reshape(x, {element_count(leading), x.size(-1)}), matrix});
  return reshape(y, joined(leading, {y.size(1)}));
}

Results product(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  return cast(x.dtype(),
              matmul(b, x, args.tensor(args.either({"mat2", "vec", "tensor", "other"}))));
}

Results linear_layer(Builder& b, Args& args) {
  const Tensor x = args.tensor("input");
  return cast(x.dtype(), linear(b, x, args.tensor("weight"), args.optional_tensor("bias")));
}

/// Multiplies float8 matrices. Each has one scale, or one for each row or column.
Results scaled_product(Builder& b, Args& args) {
  args.ignore("use_fast_accum");
  const auto with_operand = [&](const Tensor& x, const char* name, const Binary& function) {
    if (!args.has(name)) return x;
    const Tensor operand = broadcast_to(b, cast(DType::F32, args.tensor(name)), x.shape());
    return Tensor(x.shape(), function(cast(DType::F32, x.element()), operand.element()));
  };
  const Tensor left = args.tensor("self");
  const Tensor product = matmul(b, with_operand(left, "scale_a", std::multiplies()),
                                with_operand(args.tensor("mat2"), "scale_b", std::multiplies()));
  const Tensor sum = with_operand(product, "bias", std::plus());
  const DType dtype = args.dtype("out_dtype").value_or(left.dtype());
  args.ignore("scale_result");
  return cast(dtype, is_float8(dtype) ? with_operand(sum, "scale_result", std::divides()) : sum);
}

/// `beta * self + alpha * term`. With a beta of zero, `self` is not read, even if it is NaN.
Tensor scale_and_add(Builder& b, Args& args, const Tensor& term, DType dtype) {
  const Tensor self = broadcast_to(b, args.tensor("self"), term.shape());
  const Expr alpha = args.number("alpha", 1), beta = args.number("beta", 1);
  return cast(dtype, elementwise(b, {self, term}, widened(dtype), [&](const Exprs& e) {
                return proved(eq(beta, 0)) ? as(e[1], alpha) * e[1]
                                           : as(e[0], beta) * e[0] + as(e[1], alpha) * e[1];
              }));
}

Results add_product(Builder& b, Args& args) {
  const Tensor left = args.tensor(args.either({"batch1", "mat", "mat1"}));
  return scale_and_add(
      b, args, matmul(b, left, args.tensor(args.either({"batch2", "vec", "mat2"}))), left.dtype());
}

Tensor outer(Builder& b, const Tensor& x, const Tensor& y) {
  return elementwise(b, {unsqueeze(x, 1), y}, Common, [](const Exprs& e) { return e[0] * e[1]; });
}

Results add_outer(Builder& b, Args& args) {
  const Tensors in = promoted({args.tensor("vec1"), args.tensor("vec2"), args.tensor("self")});
  return scale_and_add(b, args, outer(b, widen(in[0]), widen(in[1])), in[0].dtype());
}

// Rows past the last end are zeros, where PyTorch's own operator leaves them uninitialised.
Results grouped_product(Builder& b, Args& args) {
  const Tensor x = args.tensor(args.either({"input", "self"})),
               weight = args.tensor(args.either({"weight", "mat2"}));
  const DType dtype = args.dtype("out_dtype").value_or(x.dtype());
  if (!args.has("offs")) return cast(dtype, matmul(b, x, weight));
  if (x.rank() != 2 || weight.rank() != 3) {
    refuse({"groups of rows, and a matrix for each", "other groups"});
  }
  const Tensor ends = b.emit(cast(DType::I64, args.tensor("offs")));
  check_all(b,
            compute(ends.shape(),
                    [&](const Index& i) {
                      return read_or(ends, {i[0] - 1}, 0) <= ends(i) &&
                             as_index(ends(i)) <= x.size(0);
                    }),
            "expected offsets that do not fall, and that lie within the rows");
  const Value y = emit_product(b, GroupedMatmul(), {x, weight, ends});
  return compute(y.shape(), [&](const Index& i) {
    return cast(dtype, select(i[0] < as_index(ends({ends.size(0) - 1})), y(i), 0));
  });
}

/// A tensor with a label on each axis, as in einsum.
struct Labelled {
  Tensor tensor;
  Ints labels;

  Expr size(int64_t label) const {
    return contains(labels, label) ? tensor.size(position_of(labels, label)) : 1;
  }
  Shape sizes(const Ints& order) const {
    return mapped(order, [&](int64_t label) { return size(label); });
  }

  /// The tensor with one axis for each label of `order`. A label that it repeats takes the
  /// diagonal.
  Tensor arranged(const Ints& order) const {
    return compute(sizes(order), [&](const Index& i) {
      return tensor(mapped(labels, [&](int64_t label) { return i.at(position_of(order, label)); }));
    });
  }

  /// Sums over each label that is not in `wanted`, and keeps the rest in that order.
  Labelled keeping(Builder& b, const Ints& wanted) const {
    Ints order;
    for (const int64_t label : joined(wanted, labels)) {
      if (contains(labels, label) && !contains(order, label)) order.push_back(label);
    }
    const int64_t kept =
        std::ranges::count_if(order, [&](int64_t label) { return contains(wanted, label); });
    const Ints summed = sequence(kept, std::ssize(order));
    const Tensor all = arranged(order);
    return {summed.empty() ? all : b.emit(cast(all.dtype(), squeeze(sum(all, summed), summed))),
            part(order, 0, kept)};
  }
};

/// One batched matmul, which sums over the shared labels that are not in `wanted`.
Labelled contract(Builder& b, Labelled x, Labelled y, const Ints& wanted) {
  x = x.keeping(b, joined(wanted, y.labels));
  y = y.keeping(b, joined(wanted, x.labels));
  Ints batch, rows, depth, columns;
  for (const int64_t label : x.labels) {
    (!contains(y.labels, label) ? rows : contains(wanted, label) ? batch : depth).push_back(label);
  }
  std::ranges::copy_if(y.labels, std::back_inserter(columns),
                       [&](int64_t label) { return !contains(x.labels, label); });
  const auto sizes = [&](const Ints& labels) {
    return broadcast_shape(b, {x.sizes(labels), y.sizes(labels)});
  };
  const auto matrices = [&](const Labelled& t, const Ints& down, const Ints& across) {
    const Ints order = joined(joined(batch, down), across);
    return reshape(
        broadcast_to(b, t.arranged(order), sizes(order)),
        joined(sizes(batch), {element_count(sizes(down)), element_count(sizes(across))}));
  };
  const Tensor result =
      emit_product(b, Matmul(), {matrices(x, rows, depth), matrices(y, depth, columns)});
  const Ints labels = joined(joined(batch, rows), columns);
  return {reshape(cast(x.tensor.dtype(), result), sizes(labels)), labels};
}

Tensor sum_of_products(Builder& b, const std::vector<Labelled>& factors, const Ints& result) {
  Labelled total = factors.at(0);
  for (size_t next = 1; next < factors.size(); ++next) {
    Ints wanted = result;
    for (size_t later = next + 1; later < factors.size(); ++later) {
      wanted = joined(std::move(wanted), factors[later].labels);
    }
    total = contract(b, total, factors[next], wanted);
  }
  // PyTorch sums a lone operand as `sum` does, which gives int64 for integers.
  const auto is_summed = [&](int64_t label) { return !contains(result, label); };
  if (factors.size() == 1 && is_whole(total.tensor.dtype()) &&
      std::ranges::any_of(total.labels, is_summed)) {
    total.tensor = cast(DType::I64, total.tensor);
  }
  return total.keeping(b, result).tensor;
}

/// A letter's label is its character code. The axes of an ellipsis get negative labels, up to -1.
Ints labels_of(std::string term, int64_t ellipsis_rank) {
  std::erase(term, ' ');
  const size_t dots = term.find("...");
  if (dots == std::string::npos) return {term.begin(), term.end()};
  return joined(joined(labels_of(term.substr(0, dots), 0), sequence(-ellipsis_rank, 0)),
                labels_of(term.substr(dots + 3), 0));
}

Results einsum(Builder& b, Args& args) {
  args.ignore("path");  // It only suggests an order.
  const std::string equation = args.text("equation");
  const size_t arrow = equation.find("->");
  std::istringstream terms(equation.substr(0, arrow));
  std::vector<Labelled> factors;
  Ints all;
  for (const Tensor& x : promoted(args.tensors("tensors"))) {
    std::string term;
    std::getline(terms, term, ',');
    factors.push_back({x, labels_of(term, x.rank() - std::ssize(labels_of(term, 0)))});
    all = joined(std::move(all), factors.back().labels);
  }
  std::ranges::sort(all);
  const int64_t ellipsis_rank = all.empty() ? 0 : std::max<int64_t>(-all[0], 0);
  if (arrow != std::string::npos) {
    return sum_of_products(b, factors, labels_of(equation.substr(arrow + 2), ellipsis_rank));
  }
  Ints result = sequence(-ellipsis_rank, 0);
  std::ranges::copy_if(all, std::back_inserter(result), [&](int64_t label) {
    return label > 0 && std::ranges::count(all, label) == 1;
  });
  return sum_of_products(b, factors, result);
}

Tensor dot_over(Builder& b, const Tensor& x, const Tensor& y, const Ints& x_axes,
                const Ints& y_axes) {
  Ints labels = sequence(x.rank(), x.rank() + y.rank());
  const Ints result =
      joined(other_axes(x_axes, x.rank()), picked(labels, other_axes(y_axes, y.rank())));
  for (size_t k = 0; k < y_axes.size(); ++k) labels.at(y_axes[k]) = x_axes.at(k);
  return sum_of_products(b, {{x, every_axis(x)}, {y, labels}}, result);
}

Results tensordot(Builder& b, Args& args) {
  const Tensor x = args.tensor("self"), y = args.tensor("other");
  return dot_over(b, x, y, args.ordered_axes("dims_self", x.rank()),
                  args.ordered_axes("dims_other", y.rank()));
}

Results inner(Builder& b, Args& args) {
  const Tensor x = args.tensor("self"), y = args.tensor("other");
  return x.rank() == 0 || y.rank() == 0 ? convert_with("mul", b, args, {})
                                        : dot_over(b, x, y, {x.rank() - 1}, {y.rank() - 1});
}

Results dot_along(Builder& b, Args& args) {
  const Tensors in = promoted({args.tensor("x"), args.tensor("y")});
  const Tensor terms =
      zip(b, {widen(in[0]), widen(in[1])}, [](const Exprs& e) { return conj(e[0]) * e[1]; });
  const Ints axes{args.axis("dim", terms.rank(), -1)};
  return cast(in[0].dtype(), squeeze(sum(at_least(1, terms), axes), axes));
}

Results bilinear(Builder& b, Args& args) {
  const Tensor x = args.tensor("input1");
  const Ints batch = sequence(1 - x.rank(), 0);
  const Tensor y = sum_of_products(b,
                                   {{widen(x), joined(batch, {1})},
                                    {widen(args.tensor("weight")), {0, 1, 2}},
                                    {widen(args.tensor("input2")), joined(batch, {2})}},
                                   joined(batch, {0}));
  return cast(x.dtype(), add_bias(b, y, args.optional_tensor("bias")));
}

Results kronecker(Builder& b, Args& args) {
  const int64_t rank = std::max(args.tensor("self").rank(), args.tensor("other").rank());
  Tensor x = at_least(rank, args.tensor("self")), y = at_least(rank, args.tensor("other"));
  const Shape shape =
      mapped(every_axis(x), [&](int64_t axis) { return x.size(axis) * y.size(axis); });
  for (int64_t axis = 0; axis < rank; ++axis) {
    x = unsqueeze(x, 2 * axis + 1);
    y = unsqueeze(y, 2 * axis);
  }
  return reshape(elementwise(b, {x, y}, Common, [](const Exprs& e) { return e[0] * e[1]; }), shape);
}

Convert cross(bool finds_axis) {
  return [=](Builder& b, Args& args) {
    const Tensors in = broadcast(b, {args.tensor("self"), args.tensor("other")});
    const int64_t axis =
        args.axis("dim", in[0].rank(), finds_axis ? position_of(in[0].shape(), Expr(3)) : -1);
    return compute(in[0].shape(), [&](const Index& i) {
      const auto at = [&](int operand, int shift) {
        return widen(in[operand](with(i, axis, (i[axis] + shift) % 3)));
      };
      return cast(in[0].dtype(), at(0, 1) * at(1, 2) - at(0, 2) * at(1, 1));
    });
  };
}

}  // namespace

Tensor matmul(Builder& b, const Tensor& left, const Tensor& right) {
  if (right.rank() == 1) return linear(b, left, right);
  if (right.rank() == 2) return by_matrix(b, left, right, false);
  const Tensor x = at_least(2, left);
  const Shape batch = broadcast_shape(b, {batch_of(x), batch_of(right)});
  const Tensor y =
      emit_product(b, Matmul(), {broadcast_batch(b, x, batch), broadcast_batch(b, right, batch)});
  return left.rank() == 1 ? squeeze(y, {y.rank() - 2}) : y;
}

Tensor linear(Builder& b, const Tensor& x, const Tensor& weight,
              const std::optional<Tensor>& bias) {
  Tensor y = by_matrix(b, x, at_least(2, weight), true);
  if (weight.rank() == 1) y = squeeze(y, {y.rank() - 1});
  return add_bias(b, y, bias);
}

Tensor add_bias(Builder& b, const Tensor& y, const std::optional<Tensor>& bias) {
  return bias ? zip(b, {y, widen(*bias)}, [](const Exprs& e) { return e[0] + e[1]; }) : y;
}

Converters products() {
  return {
      {"matmul mm bmm mv dot linalg_matmul", product},
      {"vdot",
       [](Builder& b, Args& args) {
         return convert_with("dot", b, args, {{"self", {transform(args.tensor("self"), conj)}}});
       }},
      {"linalg_vecdot", dot_along},
      {"linear", linear_layer},
      {"_grouped_mm transformers.grouped_mm_fallback", grouped_product},
      {"_scaled_mm", scaled_product},
      {"_int_mm",
       [](Builder& b, Args& args) {
         return matmul(b, cast(DType::I32, args.tensor("self")),
                       cast(DType::I32, args.tensor("mat2")));
       }},
      {"_weight_int8pack_mm",
       [](Builder& b, Args& args) {
         const Tensor x = args.tensor("self");
         const Tensor y = linear(b, widen(x), cast(DType::F32, args.tensor("mat2")));
         return zip(b, {y, widen(args.tensor("scales"))},
                    [&](const Exprs& e) { return cast(x.dtype(), e[0] * e[1]); });
       }},
      {"addmm addmv baddbmm", add_product},
      {"addbmm",
       [](Builder& b, Args& args) {
         const Tensor left = args.tensor("batch1");
         return scale_and_add(
             b, args, dot_over(b, widen(left), widen(args.tensor("batch2")), {0, 2}, {0, 1}),
             left.dtype());
       }},
      {"addr", add_outer},
      {"outer ger",
       [](Builder& b, Args& args) { return outer(b, args.tensor("self"), args.tensor("vec2")); }},
      {"einsum", einsum},
      {"tensordot", tensordot},
      {"inner", inner},
      {"bilinear", bilinear},
      {"kron", kronecker},
      {"cross", cross(true)},
      {"linalg_cross", cross(false)},
  };
}

}  // namespace flambeau::aten
