// Splits group norms. In channels-last memory a group's few channels would fill little of a vector,
// and each group would traverse the whole image. So each channel is first summed along one axis.
// That reads memory in order in any layout, and leaves little work for the later steps.
#include "expr/traverse.h"
#include "graph/builder.h"
#include "loops/views.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

constexpr int64_t kFewestPixels = 64;

/// The mean of each group, repeated for each of its channels.
Value group_means(Builder& b, const GroupNorm& op, const Tensor& x) {
  const int64_t axis = op.channel_axis;
  const Tensor lines = b.emit(mean(x, {op.axes.back()}));
  const Tensor channels = b.emit(mean(lines, op.axes));
  const Expr members = x.size(axis) / op.groups;
  const Shape grouped = inserted(with(channels.shape(), axis, members), axis, op.groups);
  const Value groups = b.emit(mean(reshape(channels, grouped), {axis + 1}));
  return b.emit(Copy(), {reshape(expand(groups, grouped), channels.shape())});
}

Value split(Builder& b, const GroupNorm& op, const Values& in) {
  const Tensor x = widen(in[Norm::kData]), means = group_means(b, op, x);
  const Tensor offsets = compute(x.shape(), [&](const Index& i) { return x(i) - means(i); });
  const Tensor variances =
      group_means(b, op, transform(offsets, [](const Expr& d) { return d * d; }));
  const Tensor factors =
      b.emit(transform(variances, [&](const Expr& v) { return 1 / sqrt(v + op.epsilon); }));
  const Tensor normal = compute(x.shape(), [&](const Index& i) { return offsets(i) * factors(i); });
  return b.emit(apply_affine(normal, tensors_of(in), {op.channel_axis}));
}

}  // namespace

Module split_group_norms(Module module) {
  module.main = rewrite(module.main, [](Builder& b, const Node& node) -> std::optional<Values> {
    const auto* op = node.as<GroupNorm>();
    if (op == nullptr ||
        guess(element_count(picked(node.output().shape(), op->axes))) < kFewestPixels) {
      return std::nullopt;
    }
    return Values{split(b, *op, node.inputs)};
  });
  return module;
}

}  // namespace flambeau
