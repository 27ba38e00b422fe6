#include "graph/ops/lowered/quantised.h"

#include "expr/dot.h"
#include "loops/reduction.h"
#include "loops/views.h"

namespace flambeau {
namespace {

constexpr int64_t kLargestInt16 = 32767;
constexpr double kLargestBfloat16 = 0x1.FEp127;

/// `at` is the panel, the group and the lane.
Expr element_of(const Tensor& matrix, const Index& at, const Expr& k) {
  return read_or(cast(DType::F32, matrix), {at[0] * kPanelWidth + at[2], at[1] * kGroupSize + k},
                 0);
}

Expr nearest_level(const Expr& x, const Expr& scale, int64_t lowest, int64_t highest) {
  return cast(DType::I32, clamp(round(select(eq(scale, 0), 0, x / scale)), lowest, highest));
}

}  // namespace

// There is one more level below zero than above, so the sign of the scale turns the element of the
// largest magnitude towards it.
Tensor WeightFormat::scales(const Tensor& matrix) const {
  const Shape shape{ceil_div(matrix.size(0), kPanelWidth), matrix.size(1) / kGroupSize,
                    kPanelWidth};
  return compute(shape, [&](const Index& i) {
    const auto extreme = [&](Combiner combiner) {
      return reduce_over(combiner, {kGroupSize},
                         [&](const Index& k) { return element_of(matrix, i, k[0]); });
    };
    const Expr high = extreme(Combiner::Max), low = extreme(Combiner::Min);
    // Rounding must not take the lowest level's value to infinity.
    const double largest = kLargestBfloat16 / static_cast<double>(zero());
    return cast(DType::BF16, clamp(select(high > -low, high, low) / -zero(), -largest, largest));
  });
}

Tensor WeightFormat::words(const Tensor& matrix, const Tensor& scales) const {
  return compute({scales.size(0), scales.size(1), bits, kPanelWidth}, [&](const Index& i) {
    const Index at{i[0], i[1], i[3]};
    Expr word = cast(DType::I32, 0);
    for (const int64_t half : {0, 1}) {
      for (const int64_t k : sequence(0, steps_in_word())) {
        const Expr x = element_of(matrix, at, half * kGroupSteps + i[2] * steps_in_word() + k);
        word = word | (nearest_level(x, widen(scales(at)), -zero(), zero() - 1) + zero())
                          << (16 * half + bits * k);
      }
    }
    return word;
  });
}

Expr WeightFormat::pair(const Tensor& words, const Index& at, const Expr& step) const {
  const Expr word = words({at[0], at[1], step / steps_in_word(), at[2]});
  return word >> cast(DType::I32, step % steps_in_word() * bits) & (2 * zero() - 1) * 0x10001;
}

Tensor WeightFormat::restore(const Tensor& words, const Tensor& scales, const Expr& columns) const {
  return compute({columns, words.size(1) * kGroupSize}, [&](const Index& i) {
    const Index at{i[0] / kPanelWidth, i[1] / kGroupSize, i[0] % kPanelWidth};
    const Expr shift = cast(DType::I32, i[1] % kGroupSize / kGroupSteps * 16);
    const Expr level = pair(words, at, i[1] % kGroupSteps) >> shift & 0xFFFF;
    return cast(DType::F32, level - zero()) * widen(scales(at));
  });
}

TensorType QuantiseRows::infer(Operands& in) {
  in.require_count(1, 1);
  require(in[0].rank() == 2 && widened(in[0].dtype) == DType::F32 &&
              (in[0].shape[1] % kGroupSize).is(0),
          "expected rows of floats in whole groups, got ", in[0]);
  return {DType::I32, {in[0].shape[0], in[0].shape[1] / kGroupSize, kWords}};
}

void QuantiseRows::write(Writer& w, const Tensors& in, const Array& out) {
  const Tensor x = widen(in[0]);
  const Expr row = w.tasks({x.size(0)}, element_count(x.shape()) * 4)[0],
             groups = x.size(1) / kGroupSize;
  const Array elements = w.allocate("elements", DType::F32, kGroupSize);
  const Array levels = w.allocate("levels", DType::I32, kGroupSize);
  const auto over_group = [&](Combiner combiner, const Formula& term) {
    return lower_reductions(w, reduce_over(combiner, {kGroupSize}, term), Reductions::Vectorised);
  };
  w.loop("group", groups, [&](const Expr& group) {
    const Expr first = (row * groups + group) * kWords;
    w.vector(kGroupSize, kGroupSize,
             [&](const Expr& k) { w.store(elements[k], x({row, group * kGroupSize + k})); });
    const Expr largest =
        over_group(Combiner::Max, [&](const Index& k) { return abs(elements[k[0]]); });
    const Expr scale = w.let("scale", largest * (1.0 / kLargestInt16));
    w.vector(kGroupSize, kGroupSize, [&](const Expr& k) {
      w.store(levels[k], nearest_level(elements[k], scale, -kLargestInt16, kLargestInt16));
    });
    w.vector(kGroupSteps, kGroupSteps, [&](const Expr& j) {
      w.store(out[first + j], (levels[j] & 0xFFFF) | levels[j + kGroupSteps] << 16);
    });
    w.store(out[first + kScale], bitcast(DType::I32, scale));
    w.store(out[first + kSum],
            over_group(Combiner::Sum, [&](const Index& k) { return levels[k[0]]; }));
  });
}

Tensor QuantiseRows::restore(const Tensor& quantised) {
  return compute({quantised.size(0), quantised.size(1) * kGroupSize}, [&](const Index& i) {
    const auto word = [&](const Expr& at) { return quantised({i[0], i[1] / kGroupSize, at}); };
    const Expr shift = cast(DType::I32, i[1] % kGroupSize / kGroupSteps * 16);
    return cast(DType::F32, cast(DType::I16, word(i[1] % kGroupSteps) >> shift)) *
           bitcast(DType::F32, word(kScale));
  });
}

TensorType QuantisedMatmul::infer(Operands& in) const {
  in.require_count(3, 3);
  require((bits == 4 || bits == 8) && in[0].rank() == 3,
          "expected 4 or 8 bits, and quantised rows");
  const Expr &rows = in[0].shape[0], &groups = in[0].shape[1],
             panels = ceil_div(columns, kPanelWidth);
  in.assume_type(0, "tensor of rows", {DType::I32, {rows, groups, QuantiseRows::kWords}});
  in.assume_type(1, "tensor of words", {DType::I32, {panels, groups, bits, kPanelWidth}});
  in.assume_type(2, "tensor of scales", {DType::BF16, {panels, groups, kPanelWidth}});
  return {DType::F32, {rows, columns}};
}

Expr QuantisedMatmul::share(const Tensors& in, const Expr& row, const Index& at,
                            const Expr& sum) const {
  const Expr offset = in[0]({row, at[1], QuantiseRows::kSum}) * WeightFormat{bits}.zero();
  const Expr row_scale = bitcast(DType::F32, in[0]({row, at[1], QuantiseRows::kScale}));
  return cast(DType::F32, sum - offset) * widen(in[2](at)) * row_scale;
}

Tensor QuantisedMatmul::define(const Tensors& in) const {
  return compute({in[0].size(0), columns}, [&](const Index& i) {
    return reduce_over(Combiner::Sum, {in[0].size(1)}, [&](const Index& group) {
      const Index at{i[1] / kPanelWidth, group[0], i[1] % kPanelWidth};
      return share(in, i[0], at, reduce_over(Combiner::Sum, {kGroupSteps}, [&](const Index& step) {
                     return dot({DType::I16, DType::I16}, in[0]({i[0], group[0], step[0]}),
                                WeightFormat{bits}.pair(in[1], at, step[0]), cast(DType::I32, 0));
                   }));
    });
  });
}

}  // namespace flambeau
