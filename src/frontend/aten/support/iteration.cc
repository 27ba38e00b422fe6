#include "frontend/aten/support/iteration.h"

namespace flambeau::aten {

Values emit_branch(Builder& b, const Expr& condition, const std::vector<Function>& sides) {
  Branch branch{condition};
  for (size_t i = 0; i < std::min(sides[0].results.size(), sides[1].results.size()); ++i) {
    const Shape &ours = sides[0].results[i].shape(), &theirs = sides[1].results[i].shape();
    for (size_t axis = 0; axis < std::min(ours.size(), theirs.size()); ++axis) {
      if (ours[axis] != theirs[axis]) branch.sizes.push_back(symbol("u"));
    }
  }
  return b.emit_all(branch, {}, sides);
}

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
    // Every row must have the shape of the first.
    const Shape shape = mapped(
        next[i].shape(), [&](const Expr& size) { return substitute(size, {{loop.step, 0}}); });
    if (std::ranges::any_of(shape,
                            [&](const Expr& size) { return size->newest > loop.step->newest; })) {
      refuse({"a loop that collects values of one shape",
              "a size that depends on the data of each step"});
    }
    const Tensor row = with_shape(body, next[i], shape);
    const Value rows = body.parameter({row.dtype(), joined({count}, row.shape())});
    start.push_back(full(rows.shape(), cast(row.dtype(), 0)));
    next[i] = body.emit(Scatter{.parallel_axes = every_axis(row)},
                        {rows, pick(iota(rows.shape()), 0, position), row});
  }
  return tensors_of(b.emit_all(loop, start, {body.finish(next)}));
}

}  // namespace flambeau::aten
