// Finds the weights that a program computes from 8-bit integers, as `(q - zero) * scale`, and
// replaces each with a Dequantise. They then stay integers, with the program's own scales.
// A checkpoint's weight is a Dequantise already, but a layer may read it through a transpose.
#include <utility>

#include "expr/traverse.h"
#include "loops/views.h"
#include "passes/lower/layer.h"
#include "passes/passes.h"
#include "passes/quantise/affine.h"

namespace flambeau {
namespace {

/// One entry of `x` for each block along its last axis.
Tensor for_each_block(const Tensor& x, const Shape& shape, int64_t block) {
  return compute(shape, [&](const Index& i) { return x(with(i, x.rank() - 1, i.back() * block)); });
}

Value emit_dequantise(Builder& b, const Weights& weights, const Affine& w, Dequantise op) {
  const Interval range = bounds_of(b, weights, w.integers), zeros = bounds_of(b, weights, w.zero);
  const int64_t bits = range.hi - range.lo < 16 ? 4 : 8, lowest = -(int64_t{1} << (bits - 1));
  // The integers are stored signed, so they and their zero point may both need shifting.
  const int64_t shift = lowest <= range.lo && range.hi < -lowest ? 0 : range.lo - lowest;
  op.encoding = {.format = &number_format(cat("i", bits, "_as_f32")), .block = w.run()};
  op.is_the_programs = true;
  op.largest = std::max(shift - range.lo, range.hi - shift);
  Shape shape = with(w.scale.shape(), w.scale.rank() - 1, op.depth / w.run());
  if (w.is_by_line()) std::fill(shape.begin() + 1, shape.end(), 1);
  Tensors parts{shifted(w.integers, shift, DType::I8), for_each_block(w.scale, shape, w.run())};
  if (zeros.lo != shift || zeros.hi != shift) {
    parts.push_back(for_each_block(shifted(w.zero, shift, DType::I32), shape, w.run()));
  }
  return b.emit(op, parts);
}

/// Makes a layer that reads whole rows of a Dequantise, through views or in another order, read one
/// directly. A stored order of K moves to the activations.
std::optional<Values> read_directly(Builder& b, const Node& node) {
  const Layer layer = Layer::of(node);
  const Expr read = through_views(b, layer.weight.element());
  const Node* stored =
      read.kind() == Kind::Load ? dequantise_behind(b, Value(read.arg(0))) : nullptr;
  if (stored == nullptr || node.is<Conv>()) return std::nullopt;
  Dequantise op = *stored->as<Dequantise>();
  const Index at = coordinates(layer.weight.shape()), source = part(read.args(), 1);
  const Index line = without(source, op.axis);
  const auto reads = [](const Index& index, const Expr& axis) {
    return axis.is_counter() &&
           std::ranges::any_of(index, [&](const Expr& i) { return depends_on(i, axis); });
  };
  const Index matrix = without(line, std::ssize(line) - 1);
  if (op.is_the_programs || source[op.axis] != at.back() || op.depth != layer.channels() ||
      reads(line, at.back()) || (op.is_reordered && reads(matrix, at.end()[-2]))) {
    return std::nullopt;
  }
  // The entries of `x` at `index`, for each position along the first `axes` axes of the weight.
  const auto gathered = [&](const Tensor& x, const Index& index, int64_t axes) {
    return compute(joined(part(layer.weight.shape(), 0, axes), {x.size(-1)}), [&](const Index& i) {
      const auto here = [&](const Expr& e) {
        return substitute(e, part(at, 0, axes), part(i, 0, axes));
      };
      return x(joined(mapped(index, here), {i.back()}));
    });
  };
  const int64_t last = layer.weight.rank() - 1;
  Tensors inputs = tensors_of(node.inputs), parts = tensors_of(stored->inputs);
  if (std::exchange(op.is_reordered, false)) {
    const Tensor order = layer.for_each_row(
        b, b.emit(Argsort{last - 1}, {gathered(parts.back(), matrix, last - 1)}));
    inputs[0] = compute(order.shape(), [&](const Index& i) {
      return read_clamped(layer.data, {i[0], cast(DType::Index, order(i))});
    });
    parts.pop_back();
  }
  op.axis = Layer::depth_axis(node);
  inputs[1] = b.emit(op, mapped(parts, [&](const Tensor& x) { return gathered(x, line, last); }));
  return Values{b.emit(node.op, inputs)};
}

}  // namespace

Module find_dequantise(Module module, const ModulePatterns& keep) {
  Weights weights(module);
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    if (const auto* op = node.as<Dequantise>(); op != nullptr && !op->is_the_programs) {
      if (weights.has(node.output())) weights.note(node.output(), describe(op->encoding));
    }
    const std::optional<Value> weight = Layer::weight_of(node);
    if (!weight || !weights.has(*weight)) return std::nullopt;
    if (!Affine::of(b, *weight)) {
      return Layer::unsuited(node).empty() ? read_directly(b, node) : std::nullopt;
    }
    if (node.output().dtype() != DType::F32 && node.output().dtype() != DType::I32) {
      return std::nullopt;
    }
    const auto leave = [&](const std::string& reason) {
      weights.note(*weight, std::string(long_name(weight->dtype())), reason);
      return std::nullopt;
    };
    if (keep.has(node)) return leave("`keep` names it");
    if (const std::string reason = Layer::unsuited(node); !reason.empty()) return leave(reason);
    const Layer layer = Layer::of(node);
    const std::optional<Affine> affine = Affine::of(b, layer.weight);
    if (!affine || affine->run() == 0) return leave("its scales are not for runs of 16 elements");
    if (!layer.ends.empty() && affine->is_by_line()) return leave("each expert has only one scale");
    const Value made = emit_dequantise(
        b, weights, *affine, {{}, Layer::depth_axis(node), layer.channels(), weight->dtype()});
    const int64_t bits = b.producer(made)->as<Dequantise>()->encoding.format->bits();
    weights.note(*weight, cat("int", bits, ", with its own scales"));
    return Values{b.emit(node.op, tensors_of(with(node.inputs, Matmul::kRight, made)))};
  });
  module.weight_notes = weights.notes();
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
