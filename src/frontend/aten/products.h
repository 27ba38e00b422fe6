// Matrix products, for the converters that are built on them. Half types give float32.
#pragma once

#include "frontend/aten/support/shapes.h"

namespace flambeau::aten {

/// As torch.matmul.
Tensor matmul(Builder& b, const Tensor& left, const Tensor& right);
/// As torch.nn.functional.linear.
Tensor linear(Builder& b, const Tensor& x, const Tensor& weight,
              const std::optional<Tensor>& bias = std::nullopt);
/// Adds the bias, if there is one, to a product.
Tensor add_bias(Builder& b, const Tensor& y, const std::optional<Tensor>& bias);

}  // namespace flambeau::aten
