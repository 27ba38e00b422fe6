#include "frontend/aten/support/recurrent.h"

#include "frontend/aten/products.h"
#include "frontend/aten/support/iteration.h"

namespace flambeau::aten {
namespace {

/// One of the gates that lie side by side, each as wide as `state`.
Expr gate(Builder& b, const Tensor& gates, int64_t number, const Tensor& state) {
  b.assume((number + 1) * state.size(1) <= gates.size(1), "the weights do not fit the states");
  return slice(gates, 1, number * state.size(1), state.size(1)).element();
}

Tensor project(Builder& b, const RecurrentWeights& weights, const Tensor& x, const Tensor& weight,
               const std::optional<Tensor>& bias) {
  return b.emit(linear(b, weights.before_product ? weights.before_product(b, x) : x, weight, bias));
}

}  // namespace

Cell lstm_cell(const Activations& f, const std::optional<Tensor>& peepholes, bool are_coupled) {
  return [=](Builder& b, const Tensor& input, const Tensor& hidden, const Tensors& states) {
    const Tensor& old = states.at(1);
    const auto both = [&](int64_t number) {
      return gate(b, input, number, old) + gate(b, hidden, number, old);
    };
    const auto opening = [&](int64_t number, int64_t peephole, const Tensor& memory) {
      if (!peepholes) return f.gate(both(number));
      const Tensor weights = expand(*peepholes, {old.size(0), peepholes->size(0)});
      return f.gate(both(number) + gate(b, weights, peephole, old) * memory.element());
    };
    const Expr admits = opening(0, 0, old), keeps = are_coupled ? 1 - admits : opening(1, 2, old);
    const Tensor memory =
        b.emit(Tensor(old.shape(), keeps * old.element() + admits * f.candidate(both(2))));
    return Tensors{{old.shape(), opening(3, 1, memory) * f.output(memory.element())}, memory};
  };
}

Cell gru_cell(const Activations& f, const Projection& after_reset) {
  return [=](Builder& b, const Tensor& input, const Tensor& hidden, const Tensors& states) {
    const Tensor& old = states.at(0);
    const auto both = [&](int64_t number) {
      return f.gate(gate(b, input, number, old) + gate(b, hidden, number, old));
    };
    const Expr recalled = after_reset
                              ? after_reset(b, {old.shape(), both(0) * old.element()}).element()
                              : both(0) * gate(b, hidden, 2, old);
    const Expr candidate = f.candidate(gate(b, input, 2, old) + recalled);
    return Tensors{{old.shape(), (old.element() - candidate) * both(1) + candidate}};
  };
}

Cell plain_cell(const Unary& activation) {
  return [=](Builder& b, const Tensor& input, const Tensor& hidden, const Tensors&) {
    return Tensors{{input.shape(),
                    activation(input.element() + with_shape(b, hidden, input.shape()).element())}};
  };
}

Tensors advance(Builder& b, const Cell& cell, const RecurrentWeights& weights,
                const Tensor& projected, const Tensors& states) {
  const DType dtype = states[0].dtype();
  const Tensor hidden = project(b, weights, states[0], weights.hidden, weights.hidden_bias);
  const Expr& batch = hidden.size(0);
  Tensors next = cell(b, with_shape(b, projected, {batch, projected.size(-1)}), hidden,
                      mapped(states, [&](const Tensor& state) {
                        return widen(with_shape(b, state, {batch, state.size(1)}));
                      }));
  if (weights.projection) next[0] = linear(b, cast(dtype, next[0]), *weights.projection);
  return mapped(next, [&](const Tensor& state) -> Tensor { return b.emit(cast(dtype, state)); });
}

Tensors run_layer(Builder& b, const Cell& cell, const RecurrentWeights& weights, const Tensor& x,
                  const Tensors& initial, const Binary& takes_step, bool reversed) {
  const Tensor projected = project(b, weights, x, weights.input, weights.input_bias);
  return scan_loop(
      b, x.size(0), initial,
      [&](Builder& body, const Expr& step, const Tensors& states) {
        Tensors next = advance(body, cell, weights, pick(projected, 0, step), states);
        for (size_t k = 0; takes_step && k < next.size(); ++k) {
          const Tensor moved = with_shape(body, next[k], states[k].shape());
          next[k] = compute(moved.shape(), [&](const Index& i) {
            return select(takes_step(step, i[0]), moved(i), states[k](i));
          });
        }
        return joined(next, {next[0]});
      },
      reversed);
}

}  // namespace flambeau::aten
