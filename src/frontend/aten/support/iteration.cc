#include "frontend/aten/support/iteration.h"

namespace flambeau::aten {

Tensors scan_loop(Builder& b, const Expr& count, const Tensors& initial, const Step& step,
                  bool reversed) {
  const Loop loop{symbol("step"), count};
  const Expr position = reversed ? count - 1 - loop.step : loop.step;
  Builder body(&b);
  Tensors start = initial;
  Tensors next = step(body, position, mapped(initial, [&](const Tensor& x) -> Tensor {
                        return body.parameter({x.dtype(), x.shape()});
                      }));
  require(next.size() >= initial.size(), "the body of a loop gives too few results");
  for (size_t i = 0; i < next.size(); ++i) {
    if (i < initial.size()) {
      next[i] = with_shape(body, next[i], initial[i].shape());
      continue;
    }
    const Tensor row = next[i];
    const Value rows = body.parameter({row.dtype(), joined({count}, row.shape())});
    start.push_back(full(rows.shape(), cast(row.dtype(), 0)));
    next[i] = body.emit(Scatter{.parallel_axes = every_axis(row)},
                        {rows, pick(iota(rows.shape()), 0, position), row});
  }
  return tensors_of(b.emit_all(loop, start, {body.finish(next)}));
}

}  // namespace flambeau::aten
