// Recurrent layers, as loops.
#include <utility>

#include "frontend/aten/families.h"
#include "frontend/aten/products.h"
#include "frontend/aten/support/noise.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/recurrent.h"

namespace flambeau::aten {
namespace {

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
    const RecurrentWeights weights{args.tensor("w_ih"), args.tensor("w_hh"),
                                   args.optional_tensor("b_ih"), args.optional_tensor("b_hh")};
    return advance(b, cell, weights,
                   linear(b, args.tensor("input"), weights.input, weights.input_bias),
                   states_of(args));
  };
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
    Binary takes_step;
    if (args.has("batch_sizes")) {  // At each step, only so many of the first sequences go on.
      const Tensor sizes = with_shape(b, args.tensor("batch_sizes"), {x.size(0)});
      takes_step = [=](const Expr& step, const Expr& row) {
        return cast(DType::I64, row) < sizes({step});
      };
    }
    Tensors outputs;
    std::vector<Tensors> last(initial.size());
    for (int64_t run = 0; run < runs; ++run) {
      const auto parameter = [&](bool exists, int64_t k) {
        return exists ? std::optional(parameters.at(run * each + k)) : std::nullopt;
      };
      const RecurrentWeights weights{parameters[run * each], parameters[run * each + 1],
                                     parameter(biased, 2), parameter(biased, 3),
                                     parameter(each % 2 == 1, each - 1)};
      const Tensors results = run_layer(
          b, cell, weights, x,
          mapped(initial,
                 [&](const Tensor& state) {
                   return pick(with_shape(b, state, {runs, x.size(1), state.size(2)}), 0, run);
                 }),
          takes_step, run % directions == 1);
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
      {"lstm", layers(lstm_cell())},
      {"gru", layers(gru_cell())},
      {"rnn_tanh", layers(plain_cell(tanh))},
      {"rnn_relu", layers(plain_cell(relu))},
      {"flambeau.recurrent_layers", layers_of_kind},
      {"lstm_cell", one_step(lstm_cell())},
      {"gru_cell", one_step(gru_cell())},
      {"_thnn_fused_lstm_cell", from_gates(lstm_cell(), "cx")},
      {"_thnn_fused_gru_cell", from_gates(gru_cell(), "hx")},
      {"rnn_tanh_cell", one_step(plain_cell(tanh))},
      {"rnn_relu_cell", one_step(plain_cell(relu))},
  };
}

}  // namespace flambeau::aten
