// The converters of ONNX operators, one file for each family. Most are a few lines over an ATen
// converter, which holds the operator's meaning.
#pragma once

#include <array>

#include "frontend/aten/support/indexing.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/onnx/operation.h"

namespace flambeau::onnx {

Converters attention();
Converters control_flow();
Converters creation();
Converters detection();
Converters elementwise();
Converters indexing();
Converters norms();
Converters products();
Converters quantisation();
Converters recurrent();
Converters reductions();
Converters resizing();
Converters sequences();
Converters shapes();
Converters signals();
Converters windows();

inline constexpr std::array kFamilies{
    attention,    control_flow, creation,   detection, elementwise, indexing, norms,   products,
    quantisation, recurrent,    reductions, resizing,  sequences,   shapes,   signals, windows};

// What several families share.

inline Tensor plus(Operation& op, const Tensor& x, const std::optional<Tensor>& y) {
  return y ? op.b.emit(op.aten("add", {{"self", x}, {"other", *y}})) : x;
}
inline Tensor times(Operation& op, const Tensor& x, const Given& y) {
  return op.b.emit(op.aten("mul", {{"self", x}, {"other", y}}));
}

/// An activation function by its ONNX name, as recurrent and fused operators give it. `take` gives
/// each of its parameters in turn, from that parameter's default.
aten::Unary named_activation(Builder& b, const std::string& name,
                             const std::function<double(int which, double usual)>& take);

/// A convolution by the node's attributes. The image is padded with `fill`, and `prepare` is
/// applied after that.
Tensor convolve(Operation& op, const Tensor& x, const Tensor& weight,
                const std::optional<Tensor>& bias, const Expr& fill = 0,
                const std::function<Tensor(const Tensor&)>& prepare = std::identity());

/// `x` quantised to uint8 over its own range, then the scale, and then the zero point.
Tensors quantise_by_range(Builder& b, const Tensor& x);
/// `(q - zero) * scale` in the scale's dtype. The two broadcast over `q`.
Tensor dequantised(Builder& b, const Tensor& q, const Tensor& scale,
                   const std::optional<Tensor>& zero);
/// The product of two quantised tensors, in float32. `right` has one grid, or one for each column.
Tensor quantised_product(Builder& b, const Tensor& left, const Tensor& left_scale,
                         const std::optional<Tensor>& left_zero, const Tensor& right,
                         const Tensor& right_scale, const std::optional<Tensor>& right_zero);

}  // namespace flambeau::onnx
