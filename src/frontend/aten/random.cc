// Random operators. They have PyTorch's distributions, and not its values.
#include <numbers>

#include "frontend/aten/checks.h"
#include "frontend/aten/families.h"
#include "frontend/aten/support/noise.h"
#include "frontend/aten/support/scalars.h"

namespace flambeau::aten {
namespace {

/// Gives the elements of one distribution, before they are rounded to the dtype.
using Sampler = std::function<Tensor(Builder&, Args&, const Noise&, DType)>;

/// Takes the shape and dtype from `self` where the call gives none.
Convert sampled(const Sampler& sampler, DType usual = DType::F32) {
  return [=](Builder& b, Args& args) {
    const std::optional<Tensor> like = args.optional_tensor("self");
    const Shape shape = like ? like->shape() : args.numbers("size");
    for (const Expr& size : shape) b.assume(size >= 0, "expected a size", {size}, "{}");
    const DType dtype = args.result_dtype(like ? like->dtype() : usual);
    return cast(dtype, sampler(b, args, Noise(b, shape), dtype));
  };
}

Tensor uniform(Builder& /*b*/, Args& args, const Noise& noise, DType dtype) {
  const Expr from = cast(real_type(dtype), args.number("from", 0)),
             to = cast(real_type(dtype), args.number("to", 1));
  // Rounding may give `to`, which the range excludes.
  const auto stretch = [&](const Expr& u) {
    const Expr x = cast(from.type(), widen(from) + widen(u) * (widen(to) - widen(from)));
    return select(eq(widen(x), widen(to)), from, x);
  };
  return transform(noise.uniform(dtype), [&](const Expr& u) {
    return is_complex(dtype) ? complex(stretch(real(u)), stretch(imag(u))) : stretch(u);
  });
}

Tensor shifted_normal(Builder& b, Args& args, const Noise& noise, DType dtype) {
  const auto parameter = [&](const char* name, int usual) {
    return args.has(name) ? args.operand(name).tensor : full({}, usual * 1.0);
  };
  const Tensor z = noise.normal(dtype), spread = cast(real_type(z.dtype()), parameter("std", 1));
  check_all(b, transform(spread, [](const Expr& e) { return e >= 0; }),
            "expected a standard deviation that is not negative");
  return zip(b, {z, cast(z.dtype(), parameter("mean", 0)), spread},
             [](const Exprs& e) { return e[0] * e[2] + e[1]; });
}

Results normal(Builder& b, Args& args) {
  if (!args.is_tensor("mean") && !args.is_tensor("std")) return sampled(shifted_normal)(b, args);
  const DType dtype = args.tensor(args.is_tensor("mean") ? "mean" : "std").dtype();
  const auto shape = [&](const char* name) {
    return args.is_tensor(name) ? args.tensor(name).shape() : Shape();
  };
  return cast(
      dtype,
      shifted_normal(b, args, Noise(b, broadcast_shape(b, {shape("mean"), shape("std")})), dtype));
}

/// Without an upper bound, the range ends at the dtype's largest integer that has no gaps below it.
Tensor whole_numbers(Builder& b, Args& args, const Noise& noise, DType dtype) {
  const std::string end = args.either({"high", "to"});
  const Expr low = cast(DType::I64, args.number(args.either({"low", "from"}), 0));
  const int64_t most = is_float(dtype) && !is_float8(dtype) ? int64_t{1} << digits_of(dtype)
                                                            : highest_integer(dtype);
  const Expr last =
      args.has(end) ? cast(DType::I64, args.operand(end).tensor({})) - 1 : cast(DType::I64, most);
  check_all(b, full({}, low <= last), "expected a range that holds a number");
  const Expr count = cast(DType::U64, last - low + 1);  // Zero if it is every int64.
  return transform(noise.bits(), [&](const Expr& bits) {
    return low + cast(DType::I64, select(eq(count, 0), bits, bits % count));
  });
}

Tensor bernoulli(Builder& b, Args& args, const Noise& noise, DType /*dtype*/) {
  const bool is_own = !args.has("p") && args.overload() != "float";
  const Tensor given = args.has("p") ? args.operand("p").tensor
                       : is_own      ? args.tensor("self")
                                     : full({}, 0.5);
  const Tensor p = widen(given);
  check_all(b, transform(p, [](const Expr& e) { return 0 <= e && e <= 1; }),
            "expected probabilities between 0 and 1");
  return zip(b, {noise.uniform(p.dtype()), p}, [](const Exprs& e) { return e[0] < e[1]; });
}

Tensor exponential(Builder& /*b*/, Args& args, const Noise& noise, DType dtype) {
  return transform(noise.exponential(dtype),
                   [&](const Expr& e) { return e / args.real("lambd", 1); });
}

Tensor geometric(Builder& /*b*/, Args& args, const Noise& noise, DType /*dtype*/) {
  return transform(noise.exponential(DType::F64),
                   [&](const Expr& e) { return ceil(e / -std::log1p(-args.real("p"))); });
}

Tensor log_normal(Builder& /*b*/, Args& args, const Noise& noise, DType dtype) {
  return transform(noise.normal(dtype), [&](const Expr& z) {
    return exp(z * args.real("std", 2) + args.real("mean", 1));
  });
}

Tensor cauchy(Builder& /*b*/, Args& args, const Noise& noise, DType dtype) {
  return transform(noise.uniform(widened(dtype)), [&](const Expr& u) {
    return call("tan", {(u - 0.5) * std::numbers::pi}) * args.real("sigma", 1) +
           args.real("median", 0);
  });
}

Results permutation(Builder& b, Args& args) {
  const Expr n = args.number("n");
  b.assume(n >= 0, "expected a size", {n}, "{}");
  return cast(args.result_dtype(DType::I64),
              b.emit(Argsort(), {cast(DType::I64, Noise(b, {n}).bits())}));
}

Results multinomial(Builder& b, Args& args) {
  const Tensor weights = cast(DType::F64, args.tensor("self"));
  const int64_t last = weights.rank() - 1;
  const Expr count = args.number("num_samples");
  check_all(b, transform(weights, [](const Expr& e) { return 0 <= e && e < INFINITY; }),
            "expected finite probabilities that are not negative");
  const Tensor totals = b.emit(reduce(Combiner::Sum, weights, {last}));
  check_all(b, transform(totals, [](const Expr& e) { return e > 0; }),
            "expected probabilities with a positive sum");
  if (!args.flag("replacement")) {
    // Divide each weight by an exponential sample, and take the top k (the Gumbel top-k trick).
    const Tensor keys =
        zip(b, {weights, cast(DType::F64, Noise(b, weights.shape()).exponential(DType::F32))},
            [](const Exprs& e) { return e[0] / e[1]; });
    return convert_as("topk", b, {{"self", {keys}}, {"k", {count}}}).tensors()[1];
  }
  const Tensor ends = b.emit(Scan{Combiner::Sum, last}, {weights});
  const Tensor points = zip(b,
                            {Noise(b, with(weights.shape(), last, count)).uniform(DType::F64),
                             slice(ends, last, ends.size(last) - 1, 1)},
                            [](const Exprs& e) { return e[0] * e[1]; });
  return convert_as(
      "searchsorted", b,
      {{"sorted_sequence", {ends}}, {"self", {b.emit(points)}}, {"right", {Expr(true)}}});
}

// Alpha dropout, which keeps the mean and the variance of SELU's output.
Tensor alpha_drop_out(Builder& b, const Tensor& x, double p, const Shape& mask) {
  constexpr double kSaturation = 1.7580993408473766;
  const Tensors plain = drop_out(b, x, p, mask);
  if (p == 1) return plain[0];
  const double scale = 1 / std::sqrt((kSaturation * kSaturation * p + 1) * (1 - p));
  return zip(b, {widen(x), plain[1]}, [&](const Exprs& e) {
    return cast(x.dtype(), (select(e[1], e[0], -kSaturation) + kSaturation * p) * scale);
  });
}

enum class Dropped : uint8_t { Elements, Channels };

Convert dropout(Dropped dropped, bool is_alpha) {
  return [=](Builder& b, Args& args) {
    const Tensor x = args.tensor(args.either({"self", "input"}));
    const double p = args.real("p");
    if (!args.flag("train") || p == 0) return x;
    Shape mask = x.shape();
    if (dropped == Dropped::Channels && x.rank() > 2) std::fill(mask.begin() + 2, mask.end(), 1);
    return is_alpha ? alpha_drop_out(b, x, p, mask) : drop_out(b, x, p, mask)[0];
  };
}

Results dropout_with_mask(Builder& b, Args& args) {
  const Tensor x = args.tensor("input");
  const double p = args.real("p");
  return args.flag("train", true) ? drop_out(b, x, p, x.shape())
                                  : Tensors{x, full(x.shape(), true)};
}

Results randomised_relu(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const double lower = args.real("lower", 1.0 / 8), upper = args.real("upper", 1.0 / 3);
  const Tensor share = args.flag("training") ? Noise(b, x.shape()).uniform(widened(x.dtype()))
                                             : full({}, cast(widened(x.dtype()), 0.5));
  return zip(b, {widen(x), share}, [&](const Exprs& e) {
    return cast(x.dtype(), select(e[0] > 0, e[0], e[0] * (lower + e[1] * (upper - lower))));
  });
}

}  // namespace

Converters random_numbers() {
  using enum Dropped;
  return {
      {"rand rand_like uniform", sampled(uniform)},
      {"randn randn_like normal normal_functional", normal},
      {"randint randint_like random", sampled(whole_numbers, DType::I64)},
      {"bernoulli", sampled(bernoulli)},
      {"exponential", sampled(exponential)},
      {"geometric", sampled(geometric)},
      {"log_normal", sampled(log_normal)},
      {"cauchy", sampled(cauchy)},
      {"randperm", permutation},
      {"multinomial", multinomial},
      {"rrelu", randomised_relu},
      {"native_dropout", dropout_with_mask},
      // Outside training they give their operand back.
      {"dropout", dropout(Elements, false), Aliasing::Always},
      {"feature_dropout", dropout(Channels, false), Aliasing::Always},
      {"alpha_dropout", dropout(Elements, true), Aliasing::Always},
      {"feature_alpha_dropout", dropout(Channels, true), Aliasing::Always},
      {"dropout_", dropout(Elements, false)},
      {"feature_dropout_", dropout(Channels, false)},
      {"alpha_dropout_", dropout(Elements, true)},
      {"feature_alpha_dropout_", dropout(Channels, true)},
  };
}

}  // namespace flambeau::aten
