#include "graph/ops/lowered/quantise.h"

#include <cmath>

#include "expr/traverse.h"
#include "loops/reduction.h"
#include "loops/views.h"

namespace flambeau {
namespace {

constexpr int64_t kLongestQuantised = 1024;

/// Magnitudes are compared by their bits, which is faster, and puts NaN above every number.
Expr largest_of(const BlockWalk& walk, int64_t count, const Formula& term) {
  const auto bits = [&](const Index& k) { return bitcast(DType::I32, abs(term(k))); };
  return bitcast(DType::F32, walk.lower(reduce_over(Combiner::Max, {count}, bits)));
}

Expr sum_over(const BlockWalk& walk, int64_t count, const Formula& term) {
  return walk.lower(reduce_over(Combiner::Sum, {count}, term));
}

/// The smallest scale that the format allows for a block, or NaN.
Expr least_scale(const BlockWalk& walk, const NumberFormat& format, int64_t block) {
  const Array& values = walk.values;
  const Expr peak = largest_of(walk, block, [&](const Index& k) { return values[k[0]]; });
  const double per_level = 1 / static_cast<double>((int64_t{1} << (format.bits() - 1)) - 1);
  Expr scale = peak * per_level;
  if (format.form == DotForm::SmallPairs) {
    const auto pair = [&](const Index& k) {
      return values[2 * k[0]] * per_level + values[2 * k[0] + 1] * per_level;
    };
    scale = max(scale, largest_of(walk, block / 2, pair));
  }
  if (format.element == DType::I16) {
    const Expr squares =
        sum_over(walk, block, [&](const Index& k) { return values[k[0]] * values[k[0]]; });
    // Where the squares underflow or overflow, the peak bounds the norm.
    const Expr by_norm = select(peak > 0x1p-50 && peak < 0x1p59, sqrt(squares) * (1 / kLargestNorm),
                                peak * (std::sqrt(block) / kLargestNorm));
    scale = max(scale, by_norm);
  }
  return select(peak < INFINITY, scale, NAN);
}

/// Stores the block's codes, and returns its scale. Each trial puts the largest magnitude at
/// another distance beyond the last level, and fits a scale to the levels that it gets.
Expr fit_codes(Writer& w, const BlockWalk& walk, const Codes& codes, int64_t block,
               const Array& integers) {
  constexpr int64_t kTrials = 5;
  constexpr double kFirstStretch = 0.95, kStretchStep = 0.08;
  const Array &x = walk.values, &levels = walk.spare;
  const Expr peak = w.let("peak", largest_of(walk, block, [&](const Index& k) { return x[k[0]]; }));
  walk.for_places(block, [&](const Expr& k) { w.store(x[k], x[k] / max(peak, kSmallestScale)); });
  const Expr zero = cast(DType::F32, 0);
  const Expr best_fit = w.cell("fit", zero), best_gain = w.cell("gain", zero),
             best_scale = w.cell("scale", zero);
  w.loop("trial", kTrials, [&](const Expr& trial) {
    const Expr gain = w.let("gain", (cast(DType::F32, trial) * kStretchStep + kFirstStretch) *
                                        codes.largest_magnitude());
    walk.for_places(block,
                    [&](const Expr& k) { w.store(levels[k], codes.nearest_level(x[k] * gain)); });
    const auto dot_with = [&](const Array& y) {
      return w.let("dot",
                   sum_over(walk, block, [&](const Index& k) { return levels[k[0]] * y[k[0]]; }));
    };
    const Expr along = dot_with(x), scale = w.let("scale", along / max(dot_with(levels), 1));
    w.branch(along * scale > best_fit, [&] {
      w.store(best_fit, along * scale);
      w.store(best_gain, gain);
      w.store(best_scale, scale);
    });
  });
  walk.for_places(block, [&](const Expr& k) {
    w.store(integers[k], cast(DType::I8, codes.nearest_code(x[k] * best_gain)));
  });
  return best_scale * peak;
}

}  // namespace

Types Quantise::infer(Operands& in) const {
  in.require_count(1, 1);
  require(format->is_integer() &&
              (format->codes == nullptr || format->codes->meaning == Codes::kSigned ||
               std::ranges::is_sorted(format->codes->levels())),
          "cannot quantise to ", format->name);
  require(block > 0 && block <= kLongestQuantised && block % kPanelWidth == 0,
          "expected blocks of a multiple of 16 up to ", kLongestQuantised, ", got ", block);
  const Expr count = element_count(in[0].shape);
  require(widened(in[0].dtype) == DType::F32 && depth > 0 && (count % depth).is(0),
          "expected rows of ", depth, " floats, got ", in[0]);
  const DType integers = format->codes == nullptr ? format->element.value_or(DType::I8) : DType::I8;
  Types types{{integers, {count / depth, blocks_in_row() * block}},
              {bfloat16_scales ? DType::BF16 : DType::F32, {count / depth, blocks_in_row()}}};
  if (keeps_operand) types.push_back(in[0]);
  return types;
}

void Quantise::write(Writer& w, const Tensors& in, const Arrays& out) const {
  constexpr int64_t kWorkOfElement = 8;
  const Expr count = element_count(in[0].shape()), k = counter("k", depth);
  const Expr row = w.tasks({count / depth}, count * kWorkOfElement)[0];
  // Reductions that are the same for the whole row, as in a norm, are computed once here. The
  // others, as in a pool, are computed for each element below.
  const Expr element =
      lower_reductions(w, reshape(in[0], {count / depth, depth})({row, k}), Reductions::Vectorised);
  w.loop("block", blocks_in_row(), [&](const Expr& which) {
    write_block(w, in_vectors(w), out, row, which, [&](const Expr& place) {
      return lower_reductions(w, substitute(element, {{k, which * block + place}}),
                              Reductions::Vectorised);
    });
  });
}

BlockWalk Quantise::in_vectors(Writer& w) const {
  const auto for_places = [&w](const Expr& count, const Writer::LoopBody& body) {
    w.vector_loop(count, kPanelWidth, body);
  };
  return {w.allocate("values", DType::F32, block), w.allocate("spare", DType::F32, block),
          for_places,
          [&w](const Expr& e) { return lower_reductions(w, e, Reductions::Vectorised); }};
}

void Quantise::write_block(Writer& w, BlockWalk walk, const Arrays& out, const Expr& row,
                           const Expr& which,
                           const std::function<Expr(const Expr&)>& element) const {
  const Array &integers = out[0], &scales = out[1];
  const Array& values = walk.values;
  const auto& for_places = walk.for_places;
  const bool is_whole = depth % block == 0;
  if (!is_whole) for_places(block, [&](const Expr& k) { w.store(values[k], cast(DType::F32, 0)); });
  for_places(is_whole ? block : min(depth - which * block, block), [&](const Expr& k) {
    const Expr x = w.let("x", element(k));
    if (keeps_operand) w.store(out[2][row * depth + which * block + k], x);
    w.store(values[k], widen(x));
  });
  rotate(w, walk, rotation, block);

  const Expr place = row * blocks_in_row() + which;
  if (format->codes != nullptr) {
    const Array own{integers.memory, integers.offset + place * block};
    const Expr fitted = fit_codes(w, walk, *format->codes, block, own);
    return w.store(scales[place], cast(scales.memory.type(), fitted));
  }
  const Expr scale =
      w.let("scale", usable_scale(least_scale(walk, *format, block), scales.memory.type()));
  const Expr reciprocal = w.let("reciprocal", 1 / max(widen(scale), kSmallestScale));
  w.store(scales[place], scale);
  const int64_t zero = format->element == DType::U8 ? kZeroPoint : 0;
  for_places(block, [&](const Expr& k) {
    w.store(integers[place * block + k],
            nearest_integer(integers.memory.type(), values[k], reciprocal, zero));
  });
}

Expr nearest_integer(DType type, const Expr& x, const Expr& factor, int64_t zero) {
  // Adding this leaves the nearest integer in the low bits of a float32.
  const double shifter = 0x1.8p23 + static_cast<double>(zero);
  return cast(type, bitcast(DType::I32, fma(x, factor, shifter)));
}

Expr usable_scale(const Expr& wanted, DType type) {
  const Expr raised = type == DType::BF16 ? wanted * (1 + 0x1p-8) : wanted;  // So it rounds up.
  return cast(type, select(eq(wanted, 0), 0, max(raised, kSmallestScale)));
}

}  // namespace flambeau
