// Split-KV. Attention has a task for each head and each query tile, which is too few for many cores
// when a model decodes one token. So the keys are split too, and the partial softmaxes are merged:
//   weight(part) = exp(maximum(part) - the highest maximum)
//   result = sum of weight * values, over the sum of weight * total

#include "graph/builder.h"
#include "loops/views.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// Dense attention with more queries than one vector holds is left whole.
constexpr int64_t kMostQueriesToSplit = kPanelWidth;

using Divisor = std::function<Expr(const Index& at, const Expr& maximum, const Expr& total)>;

Value merge_parts(Builder& b, const Tensor& parts, const Divisor& divisor) {
  const int64_t last = parts.rank() - 1, axis = last - 1;
  const Expr width = parts.size(last) - int64_t{SplitKv::kStatistics};
  const Tensor maxima = pick(parts, last, width + int64_t{SplitKv::kMaximum});
  const Tensor totals = pick(parts, last, width + int64_t{SplitKv::kTotal});
  const Expr highest = reduce(Combiner::Max, maxima, {axis}).element();
  const Expr weight = exp(maxima.element() - softmax_shift(highest));
  const Tensor total =
      reduce(Combiner::Sum, Tensor(maxima.shape(), weight * totals.element()), {axis});
  const Value factors = b.emit(Tensor(
      maxima.shape(), weight / divisor(coordinates(maxima.shape()), highest, total.element())));
  return b.emit(compute(with(maxima.shape(), axis, width), [&](const Index& i) {
    return reduce_over(Combiner::Sum, {parts.size(axis)}, [&](const Index& part) {
      return factors(with(i, axis, part[0])) * parts(inserted(i, axis, part[0]));
    });
  }));
}

Value split_paged(Builder& b, const PagedAttention& op, const Tensors& in) {
  SplitPagedAttention split{op};
  split.has_sinks = false;
  const Value parts = b.emit(split, part(in, 0, std::ssize(in) - (op.has_sinks ? 1 : 0)));
  return merge_parts(b, parts, [&](const Index& at, const Expr& maximum, const Expr& total) {
    return op.divisor(in, at[1], maximum, total);
  });
}

}  // namespace

Module split_keys(Module module) {
  module.main = rewrite(module.main, [](Builder& b, const Node& node) -> std::optional<Values> {
    const Tensors in = tensors_of(node.inputs);
    // Prefill is split in the same way as decoding, so that a token's result is bit-identical
    // whichever step computes it.
    if (const auto* paged = node.as<PagedAttention>(); paged != nullptr && paged->window == 0) {
      return Values{split_paged(b, *paged, in)};
    }
    const auto* dense = node.as<Attention>();
    if (dense == nullptr || dense->causal ||
        !proved(in[Attention::kQuery].size(1) <= kMostQueriesToSplit) ||
        SplitKv::count(in[Attention::kKey].size(1)).is(1)) {
      return std::nullopt;
    }
    return Values{merge_parts(
        b, b.emit(SplitAttention{*dense}, in),
        [&](const Index&, const Expr&, const Expr& total) { return dense->divisor(total); })};
  });
  return module;
}

}  // namespace flambeau
