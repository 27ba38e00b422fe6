// Recurrent layers.
#include "frontend/aten/support/recurrent.h"

#include "frontend/aten/products.h"
#include "frontend/aten/support/scalars.h"
#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

enum class CellKind : uint8_t { Plain, Gru, Lstm, QuantisedLstm };

/// RNN, GRU and LSTM. Their inputs are the data, the input's weights, the state's weights, both
/// biases, the lengths, the first states, and an LSTM's peepholes.
class RecurrentLayer {
 public:
  RecurrentLayer(Operation& op, CellKind kind)
      : op_(op),
        b_(op.b),
        kind_(kind),
        // ATen's gates, by their positions in ONNX.
        gates_(kind == CellKind::Plain ? Ints{0}
               : kind == CellKind::Gru ? Ints{1, 0, 2}
                                       : Ints{0, 2, 3, 1}),
        direction_(op.choice("direction", {"forward", "reverse", "bidirectional"})),
        batch_axis_(op.flag("layout") ? 0 : 1),
        x_(b_.emit(move_axis(op.tensor(0, 3, 3), batch_axis_, 1))),
        width_(op.tensor(2, 3, 3).size(kind == CellKind::QuantisedLstm ? 1 : 2)) {
    if (op.has("hidden_size")) {
      b_.assume(eq(width_, op.integer("hidden_size")), "hidden_size does not fit the weights");
    }
    if (op.has(4)) {
      lengths_ = aten::checked_positions(b_, aten::with_shape(b_, op.tensor(4), {x_.size(1)}),
                                         x_.size(0) + 1);
    }
  }

  Tensors results() {
    const std::vector<aten::Unary> functions = activations();
    const int64_t each = std::ssize(functions) / directions();
    const std::vector<Tensors> runs = mapped(sequence(0, directions()), [&](int64_t d) {
      return run(d, part(functions, d * each, (d + 1) * each));
    });
    return mapped(sequence(0, std::ssize(runs[0])), [&](int64_t k) {
      const Tensor all = aten::stack(b_, mapped(runs, [&](const Tensors& made) { return made[k]; }),
                                     k == 0 ? 1 : 0);
      return batch_axis_ == 0 ? move_axis(all, all.rank() - 2, 0) : all;
    });
  }

 private:
  int64_t directions() const { return direction_ == 2 ? 2 : 1; }
  Expr rows() const { return std::ssize(gates_) * width_; }

  std::vector<aten::Unary> activations() {
    std::vector<std::string> usual{"Sigmoid", "Tanh", "Tanh"};
    usual =
        kind_ == CellKind::Plain ? part(usual, 2) : part(usual, 0, kind_ == CellKind::Gru ? 2 : 3);
    std::vector<std::string> names = op_.texts("activations");
    if (names.empty()) names = joined(usual, usual);
    require(names.size() >= usual.size() * directions(), "there are too few activations");
    names.resize(usual.size() * directions());
    const std::array parameters{op_.reals("activation_alpha"), op_.reals("activation_beta")};
    std::array<size_t, 2> taken{};
    const double limit = op_.real("clip", INFINITY);
    return mapped(sequence(0, std::ssize(names)), [&](int64_t k) -> aten::Unary {
      aten::Unary function = named_activation(b_, names[k], [&](int which, double fallback) {
        return taken[which] < parameters[which].size() ? parameters[which][taken[which]++]
                                                       : fallback;
      });
      // As in ONNX Runtime, only the gates are clipped, and not an LSTM's memory.
      if (std::isinf(limit) || (usual.size() == 3 && k % 3 == 2)) return function;
      return [=](const Expr& x) { return function(clamp(x, -limit, limit)); };
    });
  }

  /// One direction's part of an input that has this shape for each.
  Tensor of_direction(const Tensor& all, int64_t d, const Shape& shape) {
    return pick(aten::with_shape(b_, all, joined({directions()}, shape)), 0, d);
  }

  Tensor in_gate_order(const Tensor& x) {
    return compute(x.shape(), [&](const Index& i) {
      Expr gate = 0;
      for (size_t k = 0; k < gates_.size(); ++k) {
        gate = select(eq(i[0] / width_, k), gates_[k], gate);
      }
      return x(with(i, 0, gate * width_ + i[0] % width_));
    });
  }

  Tensor matrix(int64_t input, int64_t d, const Expr& depth) {
    if (kind_ != CellKind::QuantisedLstm) {
      return b_.emit(in_gate_order(of_direction(op_.tensor(input), d, {rows(), depth})));
    }
    const auto for_each_row = [&](int64_t position) {
      const Tensor all = aten::view_as(b_, op_.tensor(position), {directions(), -1});
      return unsqueeze(in_gate_order(aten::broadcast_to(b_, pick(all, 0, d), {rows()})), 1);
    };
    const Tensor integers =
        in_gate_order(aten::transposed(of_direction(op_.tensor(input), d, {depth, rows()})));
    return b_.emit(
        dequantised(b_, integers, for_each_row(6 + 2 * input), for_each_row(7 + 2 * input)));
  }

  /// Gives every output, and then the last states.
  Tensors run(int64_t d, const std::vector<aten::Unary>& functions) {
    aten::RecurrentWeights weights{matrix(1, d, x_.size(2)), matrix(2, d, width_)};
    if (op_.has(3)) {
      const Tensor both = of_direction(op_.tensor(3), d, {2 * rows()});
      weights.input_bias = b_.emit(in_gate_order(slice(both, 0, 0, rows())));
      weights.hidden_bias = b_.emit(in_gate_order(slice(both, 0, rows(), rows())));
    }
    if (kind_ == CellKind::QuantisedLstm) {
      weights.before_product = [](Builder& b, const Tensor& x) -> Tensor {
        const Tensors q = quantise_by_range(b, x);
        return b.emit(dequantised(b, q[0], q[1], q[2]));
      };
    }
    const aten::Cell cell = cell_for(d, functions, weights);
    const Shape shape{x_.size(1), width_};
    const Tensors initial = mapped(sequence(5, gates_.size() == 4 ? 7 : 6), [&](int64_t input) {
      return op_.has(input)
                 ? of_direction(move_axis(op_.tensor(input, 3, 3), batch_axis_, 1), d, shape)
                 : full(shape, cast(x_.dtype(), 0));
    });
    const auto is_within = [&](const Expr& step, const Expr& row) {
      return cast(DType::I64, step) < (*lengths_)({row});
    };
    const Tensors made =
        aten::run_layer(b_, cell, weights, x_, initial,
                        lengths_ ? aten::Binary(is_within) : nullptr, direction_ == 1 || d == 1);
    // What lies past the end of a sequence is zero, as are the states of an empty one.
    return mapped(joined({made.back()}, part(made, 0, std::ssize(initial))), [&](const Tensor& y) {
      return compute(y.shape(), [&](const Index& i) {
        return select(lengths_ ? is_within(y.rank() == 3 ? i[0] : 0, i.end()[-2]) : true, y(i), 0);
      });
    });
  }

  aten::Cell cell_for(int64_t d, const std::vector<aten::Unary>& f,
                      aten::RecurrentWeights& weights) {
    if (kind_ == CellKind::Plain) return aten::plain_cell(f[0]);
    if (kind_ != CellKind::Gru) {
      const std::optional<Tensor> peepholes =
          op_.has(7) ? std::optional(widen(of_direction(op_.tensor(7), d, {3 * width_})))
                     : std::nullopt;
      return aten::lstm_cell({f[0], f[1], f[2]}, peepholes, op_.flag("input_forget"));
    }
    if (op_.flag("linear_before_reset")) return aten::gru_cell({f[0], f[1]});
    // The reset gate comes before the candidate's product, so that product is the cell's to make.
    const auto split_off = [&](Tensor& all) -> Tensor {
      const Tensor last = b_.emit(slice(all, 0, 2 * width_, width_));
      all = b_.emit(slice(all, 0, 0, 2 * width_));
      return last;
    };
    const Tensor weight = split_off(weights.hidden);
    const std::optional<Tensor> bias =
        weights.hidden_bias ? std::optional(split_off(*weights.hidden_bias)) : std::nullopt;
    return aten::gru_cell({f[0], f[1]}, [=](Builder& b, const Tensor& reset) {
      return aten::linear(b, cast(weight.dtype(), reset), weight, bias);
    });
  }

  Operation& op_;
  Builder& b_;
  CellKind kind_;
  Ints gates_;
  int64_t direction_, batch_axis_;
  Tensor x_;  ///< [steps, batch, features]
  Expr width_;
  std::optional<Tensor> lengths_;
};

Convert recurrent_layer(CellKind kind) {
  return [=](Operation& op) { return RecurrentLayer(op, kind).results(); };
}

}  // namespace

Converters recurrent() {
  return {
      {"RNN", recurrent_layer(CellKind::Plain), 7},
      {"GRU", recurrent_layer(CellKind::Gru), 7},
      {"LSTM", recurrent_layer(CellKind::Lstm), 7},
      {"ms.DynamicQuantizeLSTM", recurrent_layer(CellKind::QuantisedLstm)},
  };
}

}  // namespace flambeau::onnx
