//   for each box that is still kept
//     for each later box                 vectorised
#include "graph/ops/nms.h"

#include <cmath>

namespace flambeau {

TensorType Nms::infer(Operands& in) {
  in.require_count(1, 1);
  const TensorType& x = in[0];
  require(x.rank() == 2 && x.shape[0].is(4) && (x.dtype == DType::F32 || x.dtype == DType::F64),
          "expected float32 or float64 [4, n], got ", x);
  return {DType::I32, {x.shape[1]}};
}

void Nms::write(Writer& w, const Tensors& in, const Array& out) const {
  constexpr int64_t kLanes = 16;
  const Expr& n = in[0].size(1);
  // The threshold is rounded down to the boxes' dtype, so that comparisons agree with float64.
  double limit = round_to(in[0].dtype(), threshold);
  if (limit > threshold) limit = std::nextafter(static_cast<float>(limit), -INFINITY);
  const auto box_at = [&](const Expr& i) {
    return mapped(sequence(0, 4), [&](int64_t side) { return w.let("side", in[0]({side, i})); });
  };
  const auto area = [](const Exprs& box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  w.loop("i", n, [&](const Expr& i) { w.store(out[i], cast(DType::I32, 1)); });
  w.loop("i", n, [&](const Expr& i) {
    w.branch(ne(out[i], 0), [&] {
      const Exprs kept = box_at(i);
      w.vector_loop(max(n - i - 1, 0), kLanes, [&](const Expr& later) {
        const Expr j = i + 1 + later;
        const Exprs other = box_at(j);
        const auto common = [&](int axis) {
          return max(min(kept[axis + 2], other[axis + 2]) - max(kept[axis], other[axis]), 0);
        };
        const Expr both = common(0) * common(1);
        w.store(out[j], select(both / (area(kept) + area(other) - both) > limit, 0, out[j]));
      });
    });
  });
}

}  // namespace flambeau
