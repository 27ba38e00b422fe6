#include "graph/ops/contractions.h"

#include <cmath>

#include "expr/traverse.h"
#include "loops/views.h"

namespace flambeau {
namespace {

void require_matrices(const TensorType& x) {
  require(x.rank() >= 2 && x.dtype != DType::Bool, "expected matrices of numbers, got ", x);
}

/// The last two axes, swapped if `transposed`.
template <class T>
std::vector<T> oriented(std::vector<T> axes, bool transposed) {
  if (transposed) std::iter_swap(axes.end() - 1, axes.end() - 2);
  return axes;
}

Tensor contract(const Tensor& left, const Tensor& right,
                const std::function<Expr(const Expr&, const Expr&)>& product) {
  const int64_t last = left.rank() - 1;
  return compute(with(left.shape(), last, right.size(-1)), [&](const Index& i) {
    return reduce_over(Combiner::Sum, {left.size(last)}, [&](const Index& k) {
      return product(left(with(i, last, k[0])), right(with(i, last - 1, k[0])));
    });
  });
}

Shape packed_shape(const Shape& batch, const Expr& depth, const Expr& columns) {
  return joined(batch, {ceil_div(columns, kPanelWidth), depth, kPanelWidth});
}

}  // namespace

TensorType Matmul::infer(Operands& in) const {
  in.require_count(2, 2);
  require_matrices(in[0]);
  require_matrices(in[1]);
  const Shape& left = in[0].shape;
  const Expr columns = oriented(in[1].shape, transposed).back();
  const Shape right = joined(part(left, 0, in[0].rank() - 2), {left.back(), columns});
  in.assume_type(1, "right operand", {in[0].dtype, oriented(right, transposed)});
  return {widened(in[0].dtype), with(left, in[0].rank() - 1, columns)};
}

Tensor Matmul::define(const Tensors& in) const {
  const int64_t last = in[1].rank() - 1;
  return contract(widen(in[0]), widen(transposed ? transpose(in[1], last - 1, last) : in[1]),
                  std::multiplies());
}

TensorType Pack::infer(Operands& in) const {
  in.require_count(1, 1);
  require_matrices(in[0]);
  const Shape shape = oriented(in[0].shape, transposed);
  const int64_t batch = in[0].rank() - 2;
  return {in[0].dtype, packed_shape(part(shape, 0, batch), shape[batch], shape.back())};
}

Tensor Pack::define(const Tensors& in) const {
  const Shape shape = oriented(in[0].shape(), transposed);
  const int64_t batch = in[0].rank() - 2;
  return compute(packed_shape(part(shape, 0, batch), shape[batch], shape.back()),
                 [&](const Index& i) {
                   const Index at =
                       joined(part(i, 0, batch), {i[batch + 1], i[batch] * kPanelWidth + i.back()});
                   return read_or(in[0], oriented(at, transposed), 0);
                 });
}

Tensor Pack::unpack(const Tensor& packed, const Expr& columns) const {
  const int64_t batch = packed.rank() - 3;
  const Shape shape = joined(part(packed.shape(), 0, batch), {packed.size(-2), columns});
  return compute(oriented(shape, transposed), [&](const Index& index) {
    const Index i = oriented(index, transposed);
    return packed(
        joined(part(i, 0, batch), {i.back() / kPanelWidth, i[batch], i.back() % kPanelWidth}));
  });
}

TensorType PackedMatmul::infer(Operands& in) const {
  in.require_count(2, 2);
  require_matrices(in[0]);
  const Shape& left = in[0].shape;
  in.assume_type(
      1, "packed operand",
      {in[0].dtype, packed_shape(part(left, 0, in[0].rank() - 2), left.back(), columns)});
  const bool paired = compute == Compute::Bf16;
  require(!paired || in[0].dtype == DType::I32, "pairs are held in int32s, not in ", in[0]);
  return {paired ? DType::F32 : widened(in[0].dtype), with(left, in[0].rank() - 1, columns)};
}

Tensor PackedMatmul::define(const Tensors& in) const {
  const Tensor right = Pack().unpack(in[1], columns);
  if (compute != Compute::Bf16) return Matmul().define({in[0], right});
  return contract(in[0], right,
                  [](const Expr& a, const Expr& b) { return dot(a, b, cast(DType::F32, 0)); });
}

Shape Conv::result_shape(const Shape& data, const Shape& weight) const {
  Shape shape{data[0], weight[0]};
  for (size_t d = 0; d < strides.size(); ++d) {
    const Expr span = (weight[d + 2] - 1) * dilations[d] + 1;
    shape.push_back((data[d + 2] + 2 * padding[d] - span) / strides[d] + 1);
  }
  return shape;
}

Index Conv::padded_position(const Index& position, const Index& tap) const {
  return mapped(sequence(0, std::ssize(strides)),
                [&](int64_t d) { return position[d] * strides[d] + tap[d] * dilations[d]; });
}

TensorType Conv::infer(Operands& in) const {
  in.require_count(2, 3);
  const TensorType &data = in[0], &weight = in[1];
  require_matrices(data);
  require(data.rank() == weight.rank(), "the weight ", weight, " does not fit the data ", data);
  for (const Ints& setting : {strides, padding, dilations}) {
    require(std::ssize(setting) == data.rank() - 2, "expected ", data.rank() - 2,
            " strides, paddings and dilations, got ", setting.size());
  }
  require(groups > 0 &&
              std::ranges::all_of(joined(strides, dilations), [](int64_t n) { return n > 0; }),
          "groups, strides and dilations must be positive");
  in.assume(eq(data.shape[1] % groups, 0) && eq(weight.shape[0] % groups, 0),
            "the channels are not divisible into ", groups, " groups");
  in.assume_type(1, "weight", {data.dtype, with(weight.shape, 1, data.shape[1] / groups)});
  if (in.count() > 2) in.assume_type(2, "bias", {data.dtype, {weight.shape[0]}});
  const Shape shape = result_shape(data.shape, weight.shape);
  for (const Expr& size : part(shape, 2)) {
    in.assume(size > 0, "the window is larger than the data ", data);
  }
  return {widened(data.dtype), shape};
}

Tensor Conv::define(const Tensors& in) const {
  const Tensor data = widen(in[0]), weight = widen(in[1]);
  return compute(result_shape(data.shape(), weight.shape()), [&](const Index& i) {
    const Expr first_channel = i[1] / (weight.size(0) / groups) * weight.size(1);
    const Expr sum = reduce_over(Combiner::Sum, part(weight.shape(), 1), [&](const Index& k) {
      Index at = padded_position(part(i, 2), part(k, 1));
      for (size_t d = 0; d < at.size(); ++d) at[d] = at[d] - padding[d];
      return read_or(data, joined({i[0], first_channel + k[0]}, at), 0) * weight(joined({i[1]}, k));
    });
    return in.size() > 2 ? sum + widen(in[2]({i[1]})) : sum;
  });
}

Shape DepthwiseConv::result_shape(const Shape& data, const Shape& weight) const {
  const Shape planar = Conv{strides, padding, dilations}.result_shape(picked(data, {0, 3, 1, 2}),
                                                                      picked(weight, {2, 2, 0, 1}));
  return picked(planar, {0, 2, 3, 1});
}

TensorType DepthwiseConv::infer(Operands& in) const {
  in.require_count(2, 2);
  require(in[0].rank() == 4 && in[1].rank() == 3 && in[1].shape[1].as_int(),
          "expected images and a window of fixed width, got ", join(in.types()));
  in.assume_type(1, "weight", {in[0].dtype, with(in[1].shape, 2, in[0].shape[3])});
  const Shape &data = in[0].shape, &weight = in[1].shape;
  Operands one_channel(
      {{in[0].dtype, {1, 1, data[1], data[2]}}, {in[0].dtype, {1, 1, weight[0], weight[1]}}});
  return {Conv{strides, padding, dilations}.infer(one_channel).dtype, result_shape(data, weight)};
}

Tensor DepthwiseConv::define(const Tensors& in) const {
  const Tensor data = widen(in[0]), weight = widen(in[1]);
  return compute(result_shape(data.shape(), weight.shape()), [&](const Index& i) {
    return reduce_over(Combiner::Sum, part(weight.shape(), 0, 2), [&](const Index& tap) {
      const Index at = Conv{strides, padding, dilations}.padded_position(part(i, 1), tap);
      return read_or(data, {i[0], at[0] - padding[0], at[1] - padding[1], i[3]}, 0) *
             weight({tap[0], tap[1], i[3]});
    });
  });
}

TensorType Attention::infer(Operands& in) const {
  in.require_count(3, has_formula() ? std::max<int64_t>(in.count(), 3) : 4);
  for (const TensorType& x : in.types()) require(x.rank() == 4, "expected four axes, got ", x);
  require_floating(in[0]);
  require(is_float(scale.type()), "the scale must be a float");
  const DType dtype = in[0].dtype;
  const Shape &query = in[0].shape, &key = in[1].shape;
  const Expr& width = in[2].shape[3];
  in.assume_type(1, "key", {dtype, {query[0], key[1], key[2], query[3]}});
  in.assume_type(2, "value", {dtype, {query[0], key[1], key[2], width}});
  in.assume(eq(query[2] % key[2], 0), query[2], " heads cannot share ", key[2], " keys");
  Exprs known{placeholder(0, widened(dtype))};
  for (const int64_t i : sequence(3, in.count())) {
    in.assume_type(
        i, "mask",
        {has_formula() ? in[i].dtype : widened(dtype), {query[0], query[2], query[1], key[1]}});
    known.push_back(placeholder(i, in[i].dtype));
  }
  const auto is_known = [&](const Expr& read) { return contains(known, read); };
  require(!has_formula() || (formula.type() == widened(dtype) &&
                             std::ranges::all_of(nodes_of(formula, Kind::Load), is_known)),
          formula, " is not a score over these operands");
  return {widened(dtype), with(query, 3, width)};
}

Expr Attention::key_head(const Tensors& in, const Expr& head) {
  return head / (in[0].size(2) / in[1].size(2));
}

Expr Attention::score(const Tensors& in, const Index& at, const Expr& product) const {
  Expr scaled = product * cast(product.type(), scale);
  if (has_formula()) {
    ExprMap elements{{placeholder(0, product.type()), scaled}};
    for (const int64_t i : sequence(3, std::ssize(in))) {
      elements.emplace(placeholder(i, in[i].dtype()), in[i](at));
    }
    scaled = substitute(formula, elements);
  } else if (in.size() > 3) {
    scaled = scaled + in[3](at);
  }
  return causal ? select(at[3] <= at[2], scaled, -INFINITY) : scaled;
}

Tensor Attention::define(const Tensors& in) const {
  const Tensor query = widen(in[0]), key = widen(in[1]), value = widen(in[2]);
  const Expr& keys = key.size(1);
  const Tensor scores =
      compute({query.size(0), query.size(2), query.size(1), keys}, [&](const Index& i) {
        return score(in, i, reduce_over(Combiner::Sum, {query.size(3)}, [&](const Index& d) {
                       return query({i[0], i[2], i[1], d[0]}) *
                              key({i[0], i[3], key_head(in, i[1]), d[0]});
                     }));
      });
  const Tensor peak = reduce(Combiner::Max, scores, {3});
  const Tensor weights = compute(scores.shape(), [&](const Index& i) {
    return exp(scores(i) - select(eq(peak(i), -INFINITY), 0, peak(i)));
  });
  const Tensor total = reduce(Combiner::Sum, weights, {3});
  return compute(with(query.shape(), 3, value.size(3)), [&](const Index& i) {
    const Expr sum = reduce_over(Combiner::Sum, {keys}, [&](const Index& k) {
      return weights({i[0], i[2], i[1], k[0]}) * value({i[0], k[0], key_head(in, i[2]), i[3]});
    });
    return sum / divisor(total({i[0], i[2], i[1], 0}));
  });
}

}  // namespace flambeau
