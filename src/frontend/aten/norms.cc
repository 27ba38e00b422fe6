// Softmax and the normalisation layers.
#include <cfloat>

#include "frontend/aten/families.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"
#include "frontend/aten/support/statistics.h"

namespace flambeau::aten {
namespace {

Tensor softmax_of(Builder& b, Args& args, bool logarithm) {
  const Tensor x = args.flag("half_to_float") ? widen(accumulated(args)) : accumulated(args);
  return reshape(b.emit(Softmax{args.axis("dim", x.rank()), logarithm}, {at_least(1, x)}),
                 x.shape());
}

Results safe_softmax(Builder& b, Args& args) {
  const Tensor x = widen(accumulated(args));
  return zip(
      b, {b.emit(reduce(Combiner::Max, x, args.axes("dim", x.rank()))), softmax_of(b, args, false)},
      [](const Exprs& e) { return select(eq(e[0], -INFINITY), 0, e[1]); });
}

/// Applies a norm with whichever of `weight` and `bias` are given; they may be wider than the data.
Tensor normalise(Builder& b, Args& args, const Op& op, const Shape& affine_shape) {
  const Tensor x = args.tensor("input");
  Tensors in{x};
  if (args.has("weight") || args.has("bias")) {
    in.push_back(args.optional_tensor("weight").value_or(full(affine_shape, cast(x.dtype(), 1))));
  }
  if (args.has("bias")) in.push_back(args.tensor("bias"));
  return cast(x.dtype(), b.emit(op, promoted(in)));
}

/// The mean and the reciprocal standard deviation, which the `native_` operators also return.
Tensors saved_statistics(Args& args, const Tensor& x, const Ints& axes, const Shape& shape) {
  const DType dtype = args.has("weight") ? args.tensor("weight").dtype() : x.dtype();
  const Tensor centre = transform(
      mean(x, axes), [&](const Expr& e) { return select(eq(element_count(x.shape()), 0), 0, e); });
  const Tensor spread =
      transform(variance(x, axes), [&](const Expr& e) { return 1 / sqrt(e + args.real("eps")); });
  return {reshape(cast(dtype, centre), shape), reshape(cast(dtype, spread), shape)};
}

Convert layer_norm(bool centred) {
  return [=](Builder& b, Args& args) {
    args.ignore("cudnn_enable");
    const Tensor x = args.tensor("input");
    const Shape shape = args.numbers("normalized_shape");
    const Ints axes = sequence(x.rank() - std::ssize(shape), x.rank());
    const double usual = centred ? 1e-5 : x.dtype() == DType::F64 ? DBL_EPSILON : FLT_EPSILON;
    const Tensors y{normalise(b, args, LayerNorm{axes, args.real("eps", usual), centred}, shape)};
    return args.result_count() == 1 || !centred
               ? y
               : joined(y, saved_statistics(args, x, axes,
                                            with(x.shape(), axes, Shape(axes.size(), 1))));
  };
}

Results group_norm(Builder& b, Args& args) {
  args.ignore("cudnn_enabled", "N", "C", "HxW");
  const Tensor x = args.tensor("input");
  const int64_t groups = args.integer(args.either({"group", "num_groups"}));
  const Tensors y{normalise(
      b, args, GroupNorm{groups, 1, sequence(2, x.rank()), args.real("eps", 1e-5)}, {x.size(1)})};
  if (args.result_count() == 1) return y;
  const Tensor grouped =
      reshape(x, {x.size(0), groups, x.size(1) / groups * element_count(part(x.shape(), 2))});
  return joined(y, saved_statistics(args, grouped, {2}, {x.size(0), groups}));
}

Tensor channel_parameter(Args& args, const char* name, int fallback) {
  const Tensor x = args.tensor("input");
  return cast(widened(x.dtype()),
              args.optional_tensor(name).value_or(full({x.size(1)}, cast(x.dtype(), fallback))));
}

Tensor with_fixed_statistics(Builder& b, Args& args) {
  args.ignore("momentum");
  const Tensor x = args.tensor("input");
  const Tensor scale =
      zip(b, {channel_parameter(args, "weight", 1), channel_parameter(args, "running_var", 1)},
          [&](const Exprs& e) { return e[0] * (1 / sqrt(e[1] + args.real("eps"))); });
  const Tensor shift = zip(
      b, {channel_parameter(args, "bias", 0), channel_parameter(args, "running_mean", 0), scale},
      [](const Exprs& e) { return e[0] - e[1] * e[2]; });
  return cast(x.dtype(), b.emit(ChannelAffine(), {widen(x), scale, shift}));
}

/// Gives the result, and then the new running mean and variance if the call has any.
Tensors with_own_statistics(Builder& b, Args& args, const Ints& axes) {
  const Tensor x = args.tensor("input"),
               normal = b.emit(LayerNorm{axes, args.real("eps")}, {widen(x)});
  Tensors results{
      cast(x.dtype(), b.emit(ChannelAffine(), {normal, channel_parameter(args, "weight", 1),
                                               channel_parameter(args, "bias", 0)}))};
  const double momentum = args.real("momentum");
  for (const auto& [name, seen] :
       {std::pair{"running_mean", mean(x, axes)},
        {"running_var", cast(widened(x.dtype()), variance(x, axes, 1))}}) {
    if (!args.has(name)) continue;
    const Tensor old = args.tensor(name), now = flattened(mean(b.emit(seen), {0}));
    results.push_back(cast(old.dtype(), zip(b, {cast(now.dtype(), old), now}, [&](const Exprs& e) {
                             return e[0] * (1 - momentum) + e[1] * momentum;
                           })));
  }
  return results;
}

enum class Statistics : uint8_t { Written, Returned };

Convert batch_norm(bool trains_by_default, Statistics statistics = Statistics::Written) {
  return [=](Builder& b, Args& args) {
    args.ignore("cudnn_enabled");
    const Tensor x = args.tensor("input");
    if (x.rank() == 1 && x.size(0).is(0)) {
      args.ignore("weight", "bias", "running_mean", "running_var", "training", "momentum", "eps");
      return Tensors{x};
    }
    const Ints axes =
        args.has("use_input_stats") ? sequence(2, x.rank()) : other_axes({1}, x.rank());
    const bool training =
        args.flag(args.either({"use_input_stats", "training"}), trains_by_default);
    const Tensors made =
        training ? with_own_statistics(b, args, axes) : Tensors{with_fixed_statistics(b, args)};
    if (made.size() == 3 && statistics == Statistics::Written) {
      args.write("running_mean", made[1]);
      args.write("running_var", made[2]);
    }
    if (args.result_count() == 1) return Tensors{made[0]};
    const Tensor none = full({0}, cast(args.optional_tensor("weight").value_or(x).dtype(), 0));
    const Tensors results = joined(
        {made[0]}, training ? saved_statistics(args, x, axes, {x.size(1)}) : Tensors{none, none});
    const Tensors reserve(args.result_count() % 2 == 0 ? 1 : 0, cast(DType::U8, none));
    if (statistics == Statistics::Written) return joined(results, reserve);
    return joined(joined(results, reserve),
                  training ? part(made, 1)
                           : Tensors{args.tensor("running_mean"), args.tensor("running_var")});
  };
}

Results weight_norm(Builder& b, Args& args) {
  const Tensor v = args.tensor("v");
  const Ints kept = args.integer("dim", 0) == -1 ? Ints() : Ints{args.axis("dim", v.rank(), 0)};
  const Tensor norms = b.emit(vector_norm(v, other_axes(kept, v.rank()), 2));
  return cast(v.dtype(), zip(b, {widen(v), widen(args.tensor("g")), norms},
                             [](const Exprs& e) { return e[0] * (e[1] / e[2]); }));
}

}  // namespace

Converters norms() {
  return {
      {"softmax _softmax special_softmax",
       [](Builder& b, Args& args) { return softmax_of(b, args, false); }},
      {"log_softmax _log_softmax special_log_softmax",
       [](Builder& b, Args& args) { return softmax_of(b, args, true); }},
      {"_safe_softmax", safe_softmax},
      {"layer_norm native_layer_norm", layer_norm(true)},
      {"rms_norm _fused_rms_norm", layer_norm(false)},
      {"group_norm native_group_norm", group_norm},
      {"batch_norm instance_norm native_batch_norm _native_batch_norm_legit "
       "_native_batch_norm_legit_no_training _batch_norm_no_update",
       batch_norm(false)},
      {"cudnn_batch_norm",
       [](Builder& b, Args& args) {
         return convert_with("batch_norm", b, args,
                             {{"momentum", {args.number("exponential_average_factor")}},
                              {"eps", {args.number("epsilon")}}});
       }},
      {"_batch_norm_with_update", batch_norm(true)},
      {"_native_batch_norm_legit_functional _batch_norm_with_update_functional",
       batch_norm(true, Statistics::Returned)},
      {"_weight_norm", weight_norm},
  };
}

}  // namespace flambeau::aten
