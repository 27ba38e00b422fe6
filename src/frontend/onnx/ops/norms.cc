// Softmax and the normalisation layers.
#include "frontend/aten/support/scalars.h"
#include "frontend/aten/support/statistics.h"
#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

/// Before opset 13, these operators treat all the axes from `axis` on as one.
Convert along_rows(const std::function<Tensor(Operation&, const Tensor&, int64_t axis)>& function) {
  return [=](Operation& op) {
    const Tensor x = op.tensor(0);
    const bool flattens = op.opset() < 13;
    const int64_t axis = op.axis("axis", x.rank(), flattens ? 1 : -1);
    const Shape rows =
        flattens ? joined(part(x.shape(), 0, axis), {element_count(part(x.shape(), axis))})
                 : x.shape();
    return reshape(function(op, reshape(x, rows), axis), x.shape());
  };
}

Convert softmax(const char* name) {
  return along_rows([=](Operation& op, const Tensor& x, int64_t axis) {
    return op.aten(name, {{"self", x}, {"dim", axis}});
  });
}

Tensor hard_max(Operation& op, const Tensor& x, int64_t axis) {
  const Tensor first =
      op.b.emit(op.aten("argmax", {{"self", x}, {"dim", axis}, {"keepdim", true}}));
  return compute(x.shape(), [&](const Index& i) {
    return cast(x.dtype(), eq(first(i), cast(DType::I64, i[axis])));
  });
}

enum class Centring : uint8_t { Mean, None };

/// Normalises over the axes from `axis` on. Gives the result, the mean (or nothing, for RMS norm),
/// and the reciprocal of the deviation. The scale and the shift may broadcast in any way.
Tensors layer_norm(Operation& op, Centring centring, const Tensor& x, int64_t axis,
                   const Tensor& scale, const std::optional<Tensor>& shift, double usual_epsilon) {
  op.ignore("stash_type");  // Statistics are never narrower than float32.
  const double epsilon = op.real("epsilon", usual_epsilon);
  const Shape shape = part(x.shape(), axis);
  const bool is_centred = centring == Centring::Mean;
  GivenArgs args{{"input", x}, {"normalized_shape", shape}, {"eps", epsilon}};
  const bool is_usual = scale.shape() == shape && (!shift || shift->shape() == shape);
  if (is_usual) args = joined(args, {{"weight", scale}, {"bias", shift}});
  Tensor y = op.aten(is_centred ? "layer_norm" : "rms_norm", args);
  if (!is_usual) y = plus(op, times(op, y, aten::broadcast_to(op.b, scale, x.shape())), shift);
  const Ints axes = sequence(axis, x.rank());
  const Tensor spread =
      is_centred ? aten::variance(x, axes) : mean(transform(widen(x), aten::square), axes);
  const Tensor inverse =
      transform(spread, [&](const Expr& e) { return cast(DType::F32, 1 / sqrt(e + epsilon)); });
  y = cast(scale.dtype(), y);
  return is_centred ? Tensors{y, cast(DType::F32, mean(x, axes)), inverse} : Tensors{y, inverse};
}

Convert plain_layer_norm(Centring centring) {
  return [=](Operation& op) {
    const Tensor x = op.tensor(0);
    return layer_norm(op, centring, x, op.axis("axis", x.rank(), -1), op.tensor(1), op.optional(2),
                      1e-5F);
  };
}

/// Adds a residual and a bias first. Its fourth output is that sum.
Convert skip_layer_norm(Centring centring) {
  return [=](Operation& op) {
    const bool is_centred = centring == Centring::Mean;
    const Tensor x =
        plus(op, plus(op, op.tensor(0, 1), op.optional(is_centred ? 4 : 3)), op.tensor(1));
    const Tensors made = layer_norm(op, centring, x, x.rank() - 1, op.tensor(2),
                                    is_centred ? op.optional(3) : std::nullopt, 1e-12F);
    return Tensors{made[0], is_centred ? made[1] : full(made[1].shape(), cast(DType::F32, 0)),
                   made.back(), x};
  };
}

/// BERT's first layer. Gives the result, the length of each sequence, and the sum of the
/// embeddings.
Outputs embed_and_normalise(Operation& op) {
  op.ignore("mask_index_type");
  const Tensor ids = op.tensor(0, 2, 2);
  const auto rows = [&](int64_t table, const Tensor& positions) {
    return op.aten("embedding", {{"weight", op.tensor(table, 2, 2)}, {"indices", positions}});
  };
  Tensor sum = plus(op, rows(2, ids), rows(3, op.optional(8).value_or(iota({ids.size(1)}))));
  if (op.has(1)) sum = plus(op, sum, rows(4, op.tensor(1)));
  const Tensor mask =
      aten::with_shape(op.b, op.optional(7).value_or(full(ids.shape(), 0)), ids.shape());
  const Tensor lengths =
      aten::sum(transform(mask, [](const Expr& e) { return cast(DType::I32, eq(e, 1)); }), {1});
  return Tensors{layer_norm(op, Centring::Mean, sum, 2, op.tensor(5), op.tensor(6), 1e-12F)[0],
                 squeeze(lengths, {1}), sum};
}

Tensor for_each_channel(Operation& op, int64_t input, const Tensor& x) {
  return aten::with_shape(op.b, op.tensor(input), {x.size(1)});
}

Outputs batch_norm(Operation& op) {
  op.ignore("momentum");
  op.require_default("spatial", 1);
  if (op.flag("training_mode") || op.wants(1) || op.wants(2)) {
    refuse({"a model for inference", "one for training"});
  }
  const Tensor x = op.tensor(0, 2);
  GivenArgs args{{"input", x}, {"eps", op.real("epsilon", 1e-5F)}};
  for (int64_t input = 0; const char* name : {"weight", "bias", "running_mean", "running_var"}) {
    args.emplace_back(name, for_each_channel(op, ++input, x));
  }
  return op.aten("batch_norm", args);
}

Tensor group_norm(Operation& op, const Tensor& x, int64_t groups, bool has_scale_for_group) {
  op.ignore("stash_type");
  require(groups > 0, "expected at least one group");
  const auto parameter = [&](int64_t input) {
    if (!has_scale_for_group) return for_each_channel(op, input, x);
    const Tensor given = aten::with_shape(op.b, op.tensor(input), {groups});
    return op.aten("repeat_interleave", {{"self", given}, {"repeats", x.size(1) / groups}});
  };
  return op.aten("group_norm", {{"input", x},
                                {"num_groups", groups},
                                {"weight", parameter(1)},
                                {"bias", parameter(2)},
                                {"eps", op.real("epsilon", 1e-5F)}});
}

Outputs unit_length(Operation& op) {
  const Tensor x = op.tensor(0);
  const Tensor norms = op.b.emit(aten::vector_norm(x, {op.axis("axis", x.rank(), -1)},
                                                   static_cast<double>(op.integer("p", 2))));
  return compute(x.shape(), [&](const Index& i) {
    return cast(x.dtype(), select(eq(norms(i), 0), 0, widen(x(i)) / norms(i)));
  });
}

Outputs standardise(Operation& op) {
  const Tensor x = op.tensor(0);
  const Ints axes = mapped(op.integers("axes", {0, 2, 3}),
                           [&](int64_t axis) { return checked_axis(axis, x.rank()); });
  const Tensor centre = op.b.emit(mean(x, axes)),
               spread = op.b.emit(cast(centre.dtype(), aten::variance(x, axes)));
  return compute(x.shape(), [&](const Index& i) {
    return cast(x.dtype(),
                (widen(x(i)) - centre(i)) / (sqrt(spread(i)) + op.real("epsilon", 1e-9F)));
  });
}

Outputs local_response_norm(Operation& op) {
  const Tensor x = widen(op.tensor(0, 2));
  const int64_t size = op.integer("size");
  require(0 < size && size <= INT32_MAX, "the size is ", size);
  const double weight = op.real("alpha", 1e-4F) / static_cast<double>(size);
  return compute(x.shape(), [&](const Index& i) {
    const Expr energy = reduce_over(Combiner::Sum, {size}, [&](const Index& k) {
      return aten::square(read_or(x, with(i, 1, i[1] + k[0] - (size - 1) / 2), 0));
    });
    return cast(op.tensor(0).dtype(),
                x(i) * aten::power(energy * weight + op.real("bias", 1), -op.real("beta", 0.75)));
  });
}

}  // namespace

Converters norms() {
  return {
      {"Softmax", softmax("softmax")},
      {"LogSoftmax", softmax("log_softmax")},
      {"Hardmax", along_rows(hard_max)},
      {"LayerNormalization", plain_layer_norm(Centring::Mean)},
      {"RMSNormalization SimplifiedLayerNormalization", plain_layer_norm(Centring::None)},
      {"ms.SkipLayerNormalization", skip_layer_norm(Centring::Mean)},
      {"ms.SkipSimplifiedLayerNormalization", skip_layer_norm(Centring::None)},
      {"ms.EmbedLayerNormalization", embed_and_normalise},
      {"BatchNormalization", batch_norm, 7},
      {"InstanceNormalization",
       [](Operation& op) {
         return group_norm(op, op.tensor(0, 2), op.fixed(op.tensor(1, 1, 1).size(0)), false);
       }},
      {"GroupNormalization",
       [](Operation& op) {
         return group_norm(op, op.tensor(0, 2), op.integer("num_groups"), op.opset() < 21);
       }},
      {"LpNormalization", unit_length},
      {"MeanVarianceNormalization", standardise},
      {"LRN", local_response_norm},
  };
}

}  // namespace flambeau::onnx
