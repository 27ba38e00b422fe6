#include "graph/ops/lowered/quantise.h"

#include <bit>
#include <cmath>

#include "expr/traverse.h"
#include "loops/reduction.h"
#include "loops/views.h"

namespace flambeau {
namespace {

constexpr int64_t kLongestBlock = 256;
constexpr double kSmallestScale = 0x1p-126;

/// The fast Walsh-Hadamard transform, divided by the number of values.
Exprs hadamard(Exprs values) {
  const size_t count = values.size();
  for (Expr& value : values) value = value * (1.0 / static_cast<double>(count));
  for (size_t stride = 1; stride < count; stride *= 2) {
    for (size_t i = 0; i < count; ++i) {
      if ((i & stride) != 0) continue;
      const Expr a = values[i], b = values[i + stride];
      values[i] = a + b;
      values[i + stride] = a - b;
    }
  }
  return values;
}

void rotate_in_place(Writer& w, const Quantise::Walk& walk, int64_t block, int64_t pieces) {
  if (pieces == 1) return;
  const int64_t length = block / pieces;
  walk.for_places(length, [&](const Expr& k) {
    const Exprs places =
        mapped(sequence(0, pieces), [&](int64_t p) { return walk.values[p * length + k]; });
    const Exprs mixed = hadamard(mapped(places, [&](const Expr& x) { return w.let("piece", x); }));
    for (const int64_t p : sequence(0, pieces)) w.store(places[p], mixed[p]);
  });
}

/// The smallest scale that the format allows for a block, or NaN.
Expr least_scale(const Quantise::Walk& walk, const NumberFormat& format, int64_t block) {
  const Array& values = walk.values;
  const auto over = [&](Combiner combiner, int64_t count, const Formula& term) {
    return walk.lower(reduce_over(combiner, {count}, term));
  };
  // Magnitudes are compared by their bits, which is faster, and puts NaN above every number.
  const auto largest = [&](int64_t count, const Formula& term) {
    const auto bits = [&](const Index& k) { return bitcast(DType::I32, abs(term(k))); };
    return bitcast(DType::F32, over(Combiner::Max, count, bits));
  };
  const Expr peak = largest(block, [&](const Index& k) { return values[k[0]]; });
  const double per_level = 1 / static_cast<double>((int64_t{1} << (format.bits() - 1)) - 1);
  Expr scale = peak * per_level;
  if (format.form == DotForm::SmallPairs) {
    const auto pair = [&](const Index& k) {
      return values[2 * k[0]] * per_level + values[2 * k[0] + 1] * per_level;
    };
    scale = max(scale, largest(block / 2, pair));
  }
  if (format.element == DType::I16) {
    const Expr squares =
        over(Combiner::Sum, block, [&](const Index& k) { return values[k[0]] * values[k[0]]; });
    // Where the squares underflow or overflow, the peak bounds the norm.
    const Expr by_norm = select(peak > 0x1p-50 && peak < 0x1p59, sqrt(squares) * (1 / kLargestNorm),
                                peak * (std::sqrt(block) / kLargestNorm));
    scale = max(scale, by_norm);
  }
  return select(peak < INFINITY, scale, NAN);
}

}  // namespace

Types Quantise::infer(Operands& in) const {
  in.require_count(1, 1);
  require(format->is_integer() && format->stored_bits == 0, "cannot quantise to ", format->name);
  require(block > 0 && block <= kLongestBlock && block % kPanelWidth == 0,
          "expected blocks of a multiple of 16 up to ", kLongestBlock, ", got ", block);
  const Expr count = element_count(in[0].shape);
  require(widened(in[0].dtype) == DType::F32 && depth > 0 && (count % depth).is(0),
          "expected rows of ", depth, " floats, got ", in[0]);
  Types types{{format->element.value_or(DType::I8), {count / depth, blocks_in_row() * block}},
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

Quantise::Walk Quantise::in_vectors(Writer& w) const {
  const auto for_places = [&w](const Expr& count, const Writer::LoopBody& body) {
    w.vector_loop(count, kPanelWidth, body);
  };
  return {w.allocate("values", DType::F32, block), for_places,
          [&w](const Expr& e) { return lower_reductions(w, e, Reductions::Vectorised); }};
}

void Quantise::write_block(Writer& w, const Walk& walk, const Arrays& out, const Expr& row,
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
  rotate_in_place(w, walk, block, rotated_pieces(*format, block));

  const Expr place = row * blocks_in_row() + which;
  const Expr scale =
      w.let("scale", usable_scale(least_scale(walk, *format, block), scales.memory.type()));
  const Expr reciprocal = w.let("reciprocal", 1 / max(widen(scale), kSmallestScale));
  w.store(scales[place], scale);
  // Adding this leaves the nearest integer in the low bits of a float32.
  const double shifter = 0x1.8p23 + (format->element == DType::U8 ? kZeroPoint : 0);
  for_places(block, [&](const Expr& k) {
    const Expr bits = bitcast(DType::I32, fma(values[k], reciprocal, shifter));
    w.store(integers[place * block + k], cast(integers.memory.type(), bits));
  });
}

int64_t rotated_pieces(const NumberFormat& format, int64_t block) {
  constexpr uint64_t kMostPieces = 8;
  if (format.interleave < 4) return 1;
  return static_cast<int64_t>(std::min(std::bit_floor<uint64_t>(block / kPanelWidth), kMostPieces));
}

Tensor rotate(const Tensor& x, int64_t block, int64_t pieces) {
  const int64_t last = x.rank() - 1, length = block / pieces;
  return compute(x.shape(), [&](const Index& i) {
    const Expr first = i[last] / block * block + i[last] % length;
    const Exprs mixed = hadamard(mapped(
        sequence(0, pieces), [&](int64_t p) { return x(with(i, last, first + p * length)); }));
    Expr own = mixed[0];
    for (const int64_t p : sequence(1, pieces)) {
      own = select(eq(i[last] / length % pieces, p), mixed[p], own);
    }
    return own;
  });
}

Expr usable_scale(const Expr& wanted, DType type) {
  const Expr raised = type == DType::BF16 ? wanted * (1 + 0x1p-8) : wanted;  // So it rounds up.
  return cast(type, select(eq(wanted, 0), 0, max(raised, kSmallestScale)));
}

}  // namespace flambeau
