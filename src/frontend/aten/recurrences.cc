// Recurrent layers, as loops.
#include <utility>

#include "frontend/aten/families.h"
#include "frontend/aten/products.h"
#include "frontend/aten/support/iteration.h"
#include "frontend/aten/support/noise.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"

namespace flambeau::aten {
namespace {

/// Returns the next states, with the output first, from the projections of the input and of the
/// previous output.
using Cell = std::function<Tensors(Builder& b, const Tensor& input, const Tensor& hidden,
                                   const Tensors& states)>;

Expr gate(const Tensor& gates, int64_t number, int64_t count) {
  const Expr width = gates.size(1) / count;
  return slice(gates, 1, number * width, width).element();
}

Tensors lstm_cell(Builder& b, const Tensor& input, const Tensor& hidden, const Tensors& states) {
  const auto both = [&](int64_t number) {
    return gate(input, number, 4) + gate(hidden, number, 4);
  };
  const Tensor& old = states.at(1);
  const Tensor memory = b.emit(
      Tensor(old.shape(), sigmoid(both(1)) * old.element() + sigmoid(both(0)) * tanh(both(2))));
  return {{old.shape(), sigmoid(both(3)) * tanh(memory.element())}, memory};
}

Tensors gru_cell(Builder& /*b*/, const Tensor& input, const Tensor& hidden, const Tensors& states) {
  const auto both = [&](int64_t number) {
    return sigmoid(gate(input, number, 3) + gate(hidden, number, 3));
  };
  const Expr candidate = tanh(gate(input, 2, 3) + both(0) * gate(hidden, 2, 3));
  return {{states[0].shape(), (states[0].element() - candidate) * both(1) + candidate}};
}

Cell plain_cell(const Unary& activation) {
  return [=](Builder&, const Tensor& input, const Tensor& hidden, const Tensors&) {
    return Tensors{{input.shape(), activation(input.element() + hidden.element())}};
  };
}

struct Weights {
  Tensor input, hidden;
  std::optional<Tensor> input_bias, hidden_bias, projection;
};

Tensors advance(Builder& b, const Cell& cell, const Weights& weights, const Tensor& projected,
                const Tensors& states) {
  const DType dtype = states[0].dtype();
  const Tensor hidden = b.emit(linear(b, states[0], weights.hidden, weights.hidden_bias));
  const Expr& batch = hidden.size(0);
  Tensors next = cell(b, with_shape(b, projected, hidden.shape()), hidden,
                      mapped(states, [&](const Tensor& state) {
                        return widen(with_shape(b, state, {batch, state.size(1)}));
                      }));
  if (weights.projection) next[0] = linear(b, cast(dtype, next[0]), *weights.projection);
  return mapped(next, [&](const Tensor& state) -> Tensor { return b.emit(cast(dtype, state)); });
}

Tensors states_of(Args& args) {
  return args.is_tensor("hx") ? Tensors{args.tensor("hx")} : args.tensors("hx");
}

/// What a cell decomposes into on CUDA, once its two products are made.
Convert from_gates(const Cell& cell, const char* state) {
  return [=](Builder& b, Args& args) {
    const auto gates = [&](const std::string& side) {
      return add_bias(b, widen(args.tensor(side + "_gates")), args.optional_tensor(side + "_bias"));
    };
    const Tensor old = args.tensor(state), input = gates("input");
    return mapped(cell(b, input, with_shape(b, gates("hidden"), input.shape()),
                       Tensors(2, widen(with_shape(b, old, {input.size(0), old.size(1)})))),
                  [&](const Tensor& x) { return cast(old.dtype(), x); });
  };
}

Convert one_step(const Cell& cell) {
  return [=](Builder& b, Args& args) {
    const Weights weights{args.tensor("w_ih"), args.tensor("w_hh"), args.optional_tensor("b_ih"),
                          args.optional_tensor("b_hh")};
    return advance(b, cell, weights,
                   linear(b, args.tensor("input"), weights.input, weights.input_bias),
                   states_of(args));
  };
}

/// Returns the final states, and then every output. The input is projected once, outside the loop.
/// With `batch_sizes`, only the first `batch_sizes[step]` sequences take each step, and the others
/// keep their states.
Tensors run_layer(Builder& b, const Cell& cell, const Weights& weights, const Tensor& x,
                  const Tensors& initial, const std::optional<Tensor>& batch_sizes, bool reversed) {
  const Tensor projected = b.emit(linear(b, x, weights.input, weights.input_bias));
  return scan_loop(
      b, x.size(0), initial,
      [&](Builder& body, const Expr& step, const Tensors& states) {
        Tensors next = advance(body, cell, weights, pick(projected, 0, step), states);
        for (size_t k = 0; batch_sizes && k < next.size(); ++k) {
          const Tensor moved = with_shape(body, next[k], states[k].shape());
          next[k] = compute(moved.shape(), [&](const Index& i) {
            return select(cast(DType::I64, i[0]) < (*batch_sizes)({step}), moved(i), states[k](i));
          });
        }
        return joined(next, {next[0]});
      },
      reversed);
}

Convert layers(const Cell& cell) {
  return [=](Builder& b, Args& args) {
    if (args.has("data")) {
      refuse({"a padded batch", "a PackedSequence", "give flambeau.compile the module"});
    }
    const bool training = args.flag("train"), biased = args.flag("has_biases"),
               batch_first = args.flag("batch_first");
    const double dropout = args.real("dropout");
    const int64_t directions = args.flag("bidirectional") ? 2 : 1,
                  runs = args.integer("num_layers") * directions;
    const Tensors initial = states_of(args), parameters = args.tensors("params");
    const int64_t each = std::ssize(parameters) / runs;
    Tensor x = transpose(args.tensor("input"), 0, batch_first ? 1 : 0);
    b.assume(x.size(0) > 0, "expected a sequence of at least one step");
    std::optional<Tensor> batch_sizes = args.optional_tensor("batch_sizes");
    if (batch_sizes) batch_sizes = with_shape(b, *batch_sizes, {x.size(0)});
    Tensors outputs;
    std::vector<Tensors> last(initial.size());
    for (int64_t run = 0; run < runs; ++run) {
      const auto parameter = [&](bool exists, int64_t k) {
        return exists ? std::optional(parameters.at(run * each + k)) : std::nullopt;
      };
      const Weights weights{parameters[run * each], parameters[run * each + 1],
                            parameter(biased, 2), parameter(biased, 3),
                            parameter(each % 2 == 1, each - 1)};
      const Tensors results = run_layer(
          b, cell, weights, x,
          mapped(initial,
                 [&](const Tensor& state) {
                   return pick(with_shape(b, state, {runs, x.size(1), state.size(2)}), 0, run);
                 }),
          batch_sizes, run % directions == 1);
      for (size_t k = 0; k < last.size(); ++k) last[k].push_back(results[k]);
      outputs.push_back(results.back());
      if (std::ssize(outputs) < directions) continue;
      x = join_along(b, std::exchange(outputs, {}), 2);
      if (training && dropout != 0 && run + 1 < runs) x = drop_out(b, x, dropout, x.shape())[0];
    }
    return joined({transpose(x, 0, batch_first ? 1 : 0)},
                  mapped(last, [&](const Tensors& states) { return stack(b, states, 0); }));
  };
}

/// What flambeau.compile records for a layer whose length is dynamic, or whose input is packed.
Results layers_of_kind(Builder& b, Args& args) {
  return convert_with(args.text("kind"), b, args, {});
}

}  // namespace

Converters recurrences() {
  return {
      {"lstm", layers(lstm_cell)},
      {"gru", layers(gru_cell)},
      {"rnn_tanh", layers(plain_cell(tanh))},
      {"rnn_relu", layers(plain_cell(relu))},
      {"flambeau.recurrent_layers", layers_of_kind},
      {"lstm_cell", one_step(lstm_cell)},
      {"gru_cell", one_step(gru_cell)},
      {"_thnn_fused_lstm_cell", from_gates(lstm_cell, "cx")},
      {"_thnn_fused_gru_cell", from_gates(gru_cell, "hx")},
      {"rnn_tanh_cell", one_step(plain_cell(tanh))},
      {"rnn_relu_cell", one_step(plain_cell(relu))},
  };
}

}  // namespace flambeau::aten
