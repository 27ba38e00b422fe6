// Matrix products.
#include "frontend/aten/products.h"

#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

Tensor transposed_if(bool condition, const Tensor& x) {
  return condition ? aten::transposed(x) : x;
}

Tensor general_product(Operation& op) {
  const Tensors in = alike({op.tensor(0, 1), op.tensor(1, 2, 2)});
  const Tensor x = transposed_if(op.flag("transA"), in[0]);
  Tensor y = op.flag("transB") ? aten::linear(op.b, x, in[1]) : aten::matmul(op.b, x, in[1]);
  const auto scaled = [&](const Tensor& t, double factor) {
    return factor == 1 ? t : times(op, t, factor);
  };
  y = scaled(y, op.real("alpha", 1));
  const std::optional<Tensor> bias = op.optional(2);
  if (const double beta = op.real("beta", 1); bias && beta != 0) {
    y = plus(op, y, aten::broadcast_to(op.b, scaled(widen(*bias), beta), y.shape()));
  }
  return cast(x.dtype(), y);
}

Outputs product_and_activation(Operation& op) {
  const aten::Unary activation =
      named_activation(op.b, op.text("activation"), [&](int which, double usual) {
        return op.real(which == 0 ? "activation_alpha" : "activation_beta", usual);
      });
  const Tensor y = op.b.emit(general_product(op));
  return cast(y.dtype(), transform(widen(y), activation));
}

Outputs transposed_product(Operation& op) {
  const auto operand = [&](int64_t input, const std::string& side) {
    Tensor x = op.tensor(input, 1);
    if (op.flag("transBatch" + side)) x = move_axis(x, 0, op.tensor(input, 3).rank() - 2);
    return transposed_if(op.flag("trans" + side), x);
  };
  const Tensor left = operand(0, "A");
  return cast(left.dtype(),
              times(op, aten::matmul(op.b, left, operand(1, "B")), op.real("alpha", 1)));
}

Outputs sum_of_products(Operation& op) {
  const Tensors in = op.tensors();
  return cast(in[0].dtype(),
              op.aten("einsum", {{"equation", op.text("equation")}, {"tensors", in}}));
}

/// Each row is multiplied by the matrices that its indices choose.
Outputs product_with_chosen(Operation& op) {
  const Tensor x = op.tensor(0, 2, 2),
               matrices = widen(transposed_if(op.flag("transB"), op.tensor(1, 3, 3)));
  const Tensor given = op.tensor(2, 2, 2),
               rows = aten::with_shape(op.b, widen(x), {given.size(0), matrices.size(1)});
  const Tensor groups = aten::checked_positions(op.b, given, matrices.size(0));
  const Tensor chosen = aten::take_along(matrices, 0, groups);
  const Tensor y = compute(joined(groups.shape(), {matrices.size(2)}), [&](const Index& i) {
    return reduce_over(Combiner::Sum, {rows.size(1)}, [&](const Index& k) {
      return rows({i[0], k[0]}) * chosen({i[0], i[1], k[0], i[2]});
    });
  });
  if (!op.has(3)) return cast(x.dtype(), y);
  const Tensor bias = aten::with_shape(op.b, op.tensor(3), without(matrices.shape(), 1));
  return cast(x.dtype(), aten::add_bias(op.b, y, aten::take_along(bias, 0, groups)));
}

}  // namespace

Converters products() {
  return {
      {"MatMul",
       [](Operation& op) {
         return op.aten("matmul", {{"self", op.tensor(0, 1)}, {"other", op.tensor(1, 1)}});
       }},
      {"Gemm", general_product},
      {"ms.FusedGemm", product_and_activation},
      {"ms.FusedMatMul ms.TransposeMatMul", transposed_product},
      {"Einsum", sum_of_products},
      {"GroupedMatMul", product_with_chosen},
      {"Det", [](Operation& op) { return op.aten("linalg_det", {{"A", op.tensor(0, 2)}}); }},
  };
}

}  // namespace flambeau::onnx
