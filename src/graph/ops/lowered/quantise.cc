#include "graph/ops/lowered/quantise.h"

#include "loops/reduction.h"

namespace flambeau {
namespace {

Expr nearest_integer(const Expr& x, const Expr& scale, int64_t lowest, int64_t highest) {
  return cast(DType::I32, clamp(round(select(eq(scale, 0), 0, x / scale)), lowest, highest));
}

}  // namespace

Types QuantiseRows::infer(Operands& in) const {
  in.require_count(1, 1);
  require(format->has_sums, format->name, " is not a format for activations");
  require(in[0].rank() == 2 && widened(in[0].dtype) == DType::F32 &&
              (in[0].shape[1] % format->block).is(0),
          "expected rows of floats in whole blocks, got ", in[0]);
  return Encoding{format}.part_types({in[0].shape[0], in[0].shape[1] / format->interleave},
                                     in[0].dtype);
}

void QuantiseRows::write(Writer& w, const Tensors& in, const Arrays& out) const {
  const Array &words = out[0], &scales = out[1], &sums = out[2];
  const Tensor x = widen(in[0]);
  const int64_t length = format->block;
  const int64_t steps = format->steps_in_block();
  const int64_t largest = (int64_t{1} << (format->field_bits() - 1)) - 1;
  const Expr row = w.tasks({x.size(0)}, element_count(x.shape()) * 4)[0];
  const Expr blocks = x.size(1) / length;
  const Array elements = w.allocate("elements", DType::F32, length);
  const Array integers = w.allocate("integers", DType::I32, length);
  const auto over_block = [&](Combiner combiner, const Formula& term) {
    return lower_reductions(w, reduce_over(combiner, {length}, term), Reductions::Vectorised);
  };
  w.loop("block", blocks, [&](const Expr& block) {
    const Expr place = row * blocks + block;
    w.vector(length, length,
             [&](const Expr& k) { w.store(elements[k], x({row, block * length + k})); });
    const Expr magnitude =
        over_block(Combiner::Max, [&](const Index& k) { return abs(elements[k[0]]); });
    const Expr scale = w.let("scale", magnitude * (1.0 / static_cast<double>(largest)));
    w.vector(length, length, [&](const Expr& k) {
      w.store(integers[k], nearest_integer(elements[k], scale, -largest, largest));
    });
    w.vector(steps, steps, [&](const Expr& step) {
      Expr word = cast(DType::I32, 0);
      for (const int64_t field : sequence(0, format->interleave)) {
        word = word | (integers[field * steps + step] & (2 * largest + 1))
                          << field * format->field_bits();
      }
      w.store(words[place * steps + step], word);
    });
    w.store(scales[place], cast(format->scale, scale));
    w.store(sums[place], over_block(Combiner::Sum, [&](const Index& k) { return integers[k[0]]; }));
  });
}

// There is one more integer below zero than above, so the sign of the scale turns the element of
// the largest magnitude towards it.
Tensor weight_scales(const NumberFormat& format, const Tensor& weights) {
  constexpr double kLargestBfloat16 = 0x1.FEp127;
  // Rounding the scale must not take the lowest integer's value to infinity.
  const double largest = kLargestBfloat16 / static_cast<double>(format.zero_point());
  return compute({weights.size(0), weights.size(1) / format.block}, [&](const Index& i) {
    const auto extreme = [&](Combiner combiner) {
      return reduce_over(combiner, {format.block}, [&](const Index& k) {
        return widen(weights({i[0], i[1] * format.block + k[0]}));
      });
    };
    const Expr high = extreme(Combiner::Max), low = extreme(Combiner::Min);
    const Expr scale = select(high > -low, high, low) / -format.zero_point();
    return cast(format.scale, clamp(scale, -largest, largest));
  });
}

Tensor weight_words(const NumberFormat& format, const Tensor& weights, const Tensor& scales) {
  const int64_t zero = format.zero_point(), words = format.words_in_block();
  return compute({weights.size(0), scales.size(1) * words}, [&](const Index& i) {
    const Expr block = i[1] / words;
    const Expr first = block * format.block + i[1] % words * format.steps_in_word();
    const Expr scale = widen(scales({i[0], block}));
    Expr word = cast(DType::I32, 0);
    for (const int64_t field : sequence(0, format.interleave)) {
      for (const int64_t step : sequence(0, format.steps_in_word())) {
        const Expr x = widen(weights({i[0], first + field * format.steps_in_block() + step}));
        const int64_t shift = field * format.field_bits() + step * format.stored_bits;
        word = word | (nearest_integer(x, scale, -zero, zero - 1) + zero) << shift;
      }
    }
    return word;
  });
}

}  // namespace flambeau
