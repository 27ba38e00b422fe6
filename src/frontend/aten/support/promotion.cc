#include "frontend/aten/support/promotion.h"

namespace flambeau::aten {
namespace {

int kind_of(DType dtype) {
  return is_complex(dtype) ? 3 : is_float(dtype) ? 2 : is_integer(dtype) ? 1 : 0;
}

}  // namespace

DType promote(DType a, DType b) {
  if (is_complex(a) || is_complex(b)) return complex_type(promote(real_type(a), real_type(b)));
  if (is_float(a) != is_float(b)) return is_float(a) ? a : b;
  const auto [low, high] = std::minmax(a, b);
  if (low == DType::U8 && high == DType::I8) return DType::I16;
  return low == DType::F16 && high == DType::BF16 ? DType::F32 : high;
}

DType result_type(const OperandList& operands) {
  std::array<std::optional<DType>, 3> classes;  // Rank above 0, rank 0, Python numbers.
  for (const auto& [tensor, is_number] : operands) {
    DType dtype = tensor.dtype();
    if (is_number && !is_whole(dtype)) dtype = is_complex(dtype) ? DType::C64 : DType::F32;
    std::optional<DType>& so_far = classes[is_number ? 2 : tensor.rank() == 0 ? 1 : 0];
    so_far = promote(so_far.value_or(dtype), dtype);
  }
  std::optional<DType> result;
  for (const std::optional<DType>& dtype : classes) {
    if (!dtype || (result && kind_of(*dtype) <= kind_of(*result))) continue;
    result = result && is_float(*result) ? complex_type(*result) : dtype;
  }
  return result.value_or(DType::F32);
}

Tensors promoted(const Tensors& tensors) {
  DType dtype = DType::Bool;
  for (const Tensor& x : tensors) dtype = promote(dtype, x.dtype());
  return mapped(tensors, [&](const Tensor& x) { return cast(dtype, x); });
}

Tensor elementwise(Builder& b, const OperandList& operands, DType dtype, const Formula& function) {
  const DType working = dtype == DType::Bool ? DType::U8 : widened(dtype);
  const Tensor result = zip(
      b, mapped(operands, [&](const Operand& x) { return cast(working, cast(dtype, x.tensor)); }),
      function);
  if (result.dtype() == DType::Bool) return result;
  return cast(is_complex(result.dtype()) ? dtype : real_type(dtype), result);
}

Tensor elementwise(Builder& b, const OperandList& operands, Promotion promotion,
                   const Formula& function) {
  const DType common = result_type(operands);
  return elementwise(b, operands, promotion == Floating ? floating(common) : common, function);
}

Convert unary(Promotion promotion, const Unary& function) {
  return [=](Builder& b, Args& args) {
    return elementwise(b, {args.operand(args.either({"input", "x", "self"}))}, promotion,
                       [&](const Exprs& x) { return function(x[0]); });
  };
}

Convert binary(Promotion promotion, const Binary& function) {
  return [=](Builder& b, Args& args) {
    return elementwise(b, {args.operand("self"), args.operand("other")}, promotion,
                       [&](const Exprs& x) { return function(x[0], x[1]); });
  };
}

Tensor map_self(Builder& b, Args& args, const Unary& function) {
  return elementwise(b, {args.tensor("self")}, Floating,
                     [&](const Exprs& x) { return function(x[0]); });
}

}  // namespace flambeau::aten
