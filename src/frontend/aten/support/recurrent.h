// The cells of recurrent layers, and the loop that runs one over a sequence.
#pragma once

#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"

namespace flambeau::aten {

/// Returns the next states, with the output first, from the projections of the input and of the
/// previous output.
using Cell = std::function<Tensors(Builder& b, const Tensor& input, const Tensor& hidden,
                                   const Tensors& states)>;
using Projection = std::function<Tensor(Builder&, const Tensor&)>;

struct Activations {
  Unary gate = sigmoid, candidate = tanh, output = tanh;
};

/// The gates are in PyTorch's order: input, forget, candidate, output. `peepholes` has the weights
/// by which the input, output and forget gates see the memory. If the gates `are_coupled`, the
/// forget gate is one minus the input gate.
Cell lstm_cell(const Activations& f = {}, const std::optional<Tensor>& peepholes = std::nullopt,
               bool are_coupled = false);
/// The gates are reset, update and candidate. With `after_reset`, the reset gate scales the state
/// before that projects it, and the previous output is projected for the first two gates only.
Cell gru_cell(const Activations& f = {}, const Projection& after_reset = {});
Cell plain_cell(const Unary& activation);

struct RecurrentWeights {
  Tensor input, hidden;
  std::optional<Tensor> input_bias = {}, hidden_bias = {}, projection = {};
  /// If set, it is applied to the input and to the previous output, before their products.
  Projection before_product = {};
};

/// One step, from the projection of its input.
Tensors advance(Builder& b, const Cell& cell, const RecurrentWeights& weights,
                const Tensor& projected, const Tensors& states);

/// Returns the final states, and then every output. The input is projected once, outside the loop.
/// If `takes_step(step, sequence)` is set and fails, that sequence keeps its states.
Tensors run_layer(Builder& b, const Cell& cell, const RecurrentWeights& weights, const Tensor& x,
                  const Tensors& initial, const Binary& takes_step, bool reversed);

}  // namespace flambeau::aten
