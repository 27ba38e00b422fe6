// The operators of object detectors.
#include "frontend/aten/support/iteration.h"
#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

/// Boxes [n, 4] as two opposite corners, with the lower coordinates first.
Tensor as_corners(const Tensor& boxes, bool are_centred) {
  return compute(boxes.shape(), [&](const Index& i) {
    const Expr first = boxes({i[0], i[1] % 2}), second = boxes({i[0], i[1] % 2 + 2});
    return are_centred ? select(i[1] < 2, first - second / 2, first + second / 2)
                       : select(i[1] < 2, min(first, second), max(first, second));
  });
}

/// Gives a row of (image, class, box) for each box that is kept.
Outputs suppress_overlaps(Operation& op) {
  const Tensor scores = widen(op.tensor(1, 3, 3));
  const Expr &classes = scores.size(1), &count = scores.size(2);
  const Tensor boxes = aten::with_shape(op.b, widen(op.tensor(0)), {scores.size(0), count, 4});
  const Expr most = op.has(2) ? cast(DType::I64, op.scalar(2)) : cast(DType::I64, 0);
  const double overlap = op.has(3) ? op.real(3) : 0;
  const std::optional<Expr> least = op.has(4) ? std::optional(op.scalar(4)) : std::nullopt;
  const bool are_centred = op.flag("center_point_box");
  // For each image and class: the boxes that are kept, and then -1.
  const Tensor kept = aten::scan_loop(
      op.b, scores.size(0) * classes, {}, [&](Builder& body, const Expr& step, const Tensors&) {
        const Tensor all = pick(pick(scores, 0, step / classes), 0, step % classes);
        const Tensor candidates = aten::true_offsets(
            body, transform(all, [&](const Expr& e) { return least ? e > widen(*least) : true; }));
        const Tensor corners = as_corners(pick(boxes, 0, step / classes), are_centred);
        const Tensor order = aten_result(body, "torchvision.nms",
                                         {{"dets", aten::take_along(corners, 0, candidates)},
                                          {"scores", aten::take_along(all, 0, candidates)},
                                          {"iou_threshold", overlap}});
        const Tensor chosen = body.emit(aten::take_along(candidates, 0, order));
        return Tensors{compute({count}, [&](const Index& i) {
          return select(cast(DType::I64, i[0]) < most, read_or(chosen, i, -1), -1);
        })};
      })[0];
  const Tensor by_class = reshape(kept, scores.shape());
  const Tensors at =
      aten::true_coordinates(op.b, transform(by_class, [](const Expr& box) { return box >= 0; }));
  return aten::stack(
      op.b,
      {at[0], at[1],
       aten::advanced_index(op.b, by_class, {at[0], at[1], at[2]}, /*checked=*/false)},
      1);
}

Outputs align_regions(Operation& op) {
  const Tensor x = op.tensor(0, 4, 4), boxes = widen(op.tensor(1, 2, 2));
  op.choice("mode", {"avg"});
  const bool is_aligned =
      op.choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"}) == 0 &&
      op.opset() >= 16;
  const Tensor images = unsqueeze(cast(boxes.dtype(), op.tensor(2, 1, 1)), 1);
  return op.aten("torchvision.roi_align", {{"input", x},
                                           {"rois", aten::join_along(op.b, {images, boxes}, 1)},
                                           {"spatial_scale", op.real("spatial_scale", 1)},
                                           {"pooled_height", op.integer("output_height", 1)},
                                           {"pooled_width", op.integer("output_width", 1)},
                                           {"sampling_ratio", op.integer("sampling_ratio", 0)},
                                           {"aligned", is_aligned}});
}

Outputs pool_regions(Operation& op) {
  const Ints bins = op.integers("pooled_shape");
  require(bins.size() == 2, "expected two sizes in pooled_shape");
  return op.aten("torchvision.roi_pool", {{"input", op.tensor(0, 4, 4)},
                                          {"rois", op.tensor(1, 2, 2)},
                                          {"spatial_scale", op.real("spatial_scale", 1)},
                                          {"pooled_height", bins[0]},
                                          {"pooled_width", bins[1]}});
}

}  // namespace

Converters detection() {
  return {
      {"NonMaxSuppression", suppress_overlaps},
      {"RoiAlign", align_regions},
      {"MaxRoiPool", pool_regions},
  };
}

}  // namespace flambeau::onnx
