// Operators that make a tensor from numbers, or at random.
#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

template <class T>
Binding list_constant(Operation& op, const std::vector<T>& items, bool is_scalar) {
  constexpr ElementType kFloat{1}, kInt64{7};
  const std::string data(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T));
  return op.constant({"", std::same_as<T, float> ? kFloat : kInt64,
                      is_scalar ? Ints() : Ints{std::ssize(items)}, Bytes::own(data)});
}

Outputs given_constant(Operation& op) {
  const auto singles = [](const std::vector<double>& reals) {
    return std::vector<float>(reals.begin(), reals.end());
  };
  if (op.has("value_int")) return list_constant(op, Ints{op.integer("value_int")}, true);
  if (op.has("value_ints")) return list_constant(op, op.integers("value_ints"), false);
  if (op.has("value_float")) return list_constant(op, singles({op.real("value_float", 0)}), true);
  if (op.has("value_floats")) return list_constant(op, singles(op.reals("value_floats")), false);
  if (!op.has("value")) refuse({"a dense constant of numbers", "strings or a sparse tensor"});
  return op.constant("value");
}

Outputs filled(Operation& op) {
  const Tensor value =
      op.has("value") ? op.constant("value").tensor() : full({}, cast(DType::F32, 0));
  return full(checked_shape(op.b, op.numbers(0)),
              op.inlined(aten::view_as(op.b, value, {})).element());
}

// A range that ends behind its start is empty.
Outputs range(Operation& op) {
  op.ignore("stash_type");  // It is computed in float64.
  const DType dtype = op.tensors().at(0).dtype();
  const Expr start = op.number(0), end = op.number(1), step = op.number(2);
  op.b.assume(ne(step, 0), "the step of a range is 0");
  return op.aten("arange", {{"start", start},
                            {"end", select(step > 0, max(end, start), min(end, start))},
                            {"step", step},
                            {"dtype", dtype}});
}

Outputs eye_like(Operation& op) {
  const Tensor x = op.tensor(0, 2, 2);
  const Expr diagonal = std::clamp(op.integer("k", 0), -kElements.most, kElements.most);
  return compute(x.shape(), [&](const Index& i) {
    return cast(op.dtype("dtype", x.dtype()), eq(i[1] - i[0], diagonal));
  });
}

// An index that is out of range gives a row of the "off" value.
Outputs one_hot(Operation& op) {
  const Tensor given = cast(DType::I64, op.tensor(0)),
               values = aten::view_as(op.b, op.tensor(2), {2});
  const Expr depth =
      checked_shape(op.b, {op.b.item(cast(DType::I64, aten::view_as(op.b, op.tensor(1), {})))})[0];
  const int64_t axis = op.axis("axis", given.rank() + 1, -1);
  return compute(inserted(given.shape(), axis, depth), [&](const Index& i) {
    const Expr hot = aten::from_end(given(without(i, axis)), cast(DType::I64, depth));
    return select(eq(hot, cast(DType::I64, i[axis])), values({1}), values({0}));
  });
}

/// A tensor of the shape and the dtype that a random operator is to give.
Tensor to_draw(Operation& op) {
  op.ignore("seed");  // ONNX leaves the generator open, and a session has a seed of its own.
  const std::optional<Tensor> like = op.optional(0);
  return full(like ? like->shape() : checked_shape(op.b, op.numbers("shape")),
              cast(op.dtype("dtype", like ? like->dtype() : DType::F32), 0));
}

Outputs random_normal(Operation& op) {
  const Tensor noise = op.aten("randn_like", {{"self", to_draw(op)}});
  return op.aten("add",
                 {{"self", times(op, noise, op.real("scale", 1))}, {"other", op.real("mean", 0)}});
}

Outputs random_uniform(Operation& op) {
  return op.aten("uniform",
                 {{"self", to_draw(op)}, {"from", op.real("low", 0)}, {"to", op.real("high", 1)}});
}

Outputs multinomial(Operation& op) {
  op.ignore("seed");
  const Tensor shares = op.aten("softmax", {{"self", op.tensor(0, 2, 2)}, {"dim", 1}});
  return cast(op.dtype("dtype", DType::I32),
              op.aten("multinomial", {{"self", shares},
                                      {"num_samples", op.integer("sample_size", 1)},
                                      {"replacement", true}}));
}

}  // namespace

Converters creation() {
  return {
      {"Constant", given_constant},
      {"ConstantOfShape", filled},
      {"Range ms.Range", range},
      {"EyeLike", eye_like},
      {"OneHot", one_hot},
      {"RandomNormal RandomNormalLike", random_normal},
      {"RandomUniform RandomUniformLike", random_uniform},
      {"Bernoulli",
       [](Operation& op) {
         return cast(to_draw(op).dtype(), op.aten("bernoulli", {{"self", op.tensor(0)}}));
       }},
      {"Multinomial", multinomial},
  };
}

}  // namespace flambeau::onnx
