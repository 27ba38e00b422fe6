// PyTorch's rules for dtypes, and the elementwise operators that follow them.
#pragma once

#include "frontend/aten/support/shapes.h"

namespace flambeau::aten {

using OperandList = std::vector<Operand>;

DType promote(DType a, DType b);
/// As torch.result_type. Tensors of rank zero, and then Python numbers, only count if they are of a
/// higher category (bool, integer, float, complex) than the rest.
DType result_type(const OperandList& operands);
/// Each tensor in the dtype that all of them promote to, whatever their ranks.
Tensors promoted(const Tensors& tensors);
/// Whether it is bool or an integer type.
inline bool is_whole(DType dtype) { return !is_float(dtype) && !is_complex(dtype); }
/// Integers become float32.
inline DType floating(DType dtype) { return is_whole(dtype) ? DType::F32 : dtype; }
/// Float64 or complex128.
inline DType widest(DType dtype) { return is_complex(dtype) ? DType::C128 : DType::F64; }
/// As `x.to(dtype)`, which unlike `cast` may drop an imaginary part.
inline Tensor converted(DType dtype, const Tensor& x) {
  return cast(dtype, is_complex(dtype) || dtype == DType::Bool ? x : transform(x, real));
}

enum class Promotion : uint8_t { Common, Floating };
using enum Promotion;

/// Rounds the operands to `dtype`, widens them, applies `function` and rounds once. If `function`
/// returns a bool, so does the result; if it returns a real number for complex operands, the result
/// is real. Bool operands arrive as uint8.
Tensor elementwise(Builder& b, const OperandList& operands, DType dtype, const Formula& function);
Tensor elementwise(Builder& b, const OperandList& operands, Promotion promotion,
                   const Formula& function);

using Unary = std::function<Expr(const Expr&)>;
using Binary = std::function<Expr(const Expr&, const Expr&)>;

/// The converter of `f(self)`.
Convert unary(Promotion promotion, const Unary& function);
/// The converter of `f(self, other)`, either of which may be a number.
Convert binary(Promotion promotion, const Binary& function);
/// `function` of the argument `self`, in its floating dtype.
Tensor map_self(Builder& b, Args& args, const Unary& function);

/// A Python number, in the type of `like`.
inline Expr as(const Expr& like, const Expr& number) { return cast(like.type(), number); }

}  // namespace flambeau::aten
