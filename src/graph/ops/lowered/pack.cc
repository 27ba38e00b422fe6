#include "graph/ops/lowered/pack.h"

#include "graph/ops/matmul.h"
#include "loops/views.h"

namespace flambeau {

TensorType Pack::infer(Operands& in) const {
  in.require_count(1, 1);
  require_matrices(in[0]);
  const Encoding panels{.packing = Packing::Panels};
  return {in[0].dtype, panels.packed(oriented(in[0].shape, !transposed))};
}

Tensor Pack::define(const Tensors& in) const {
  Operands operand({{in[0].dtype(), in[0].shape()}});
  const int64_t batch = in[0].rank() - 2;
  return compute(infer(operand).shape, [&](const Index& i) {
    const Index at = joined(part(i, 0, batch), {i[batch + 1], i[batch] * kPanelWidth + i.back()});
    return read_or(in[0], oriented(at, transposed), 0);
  });
}

Tensor Pack::unpack(const Tensor& packed, const Expr& columns) const {
  const Tensor lines = Encoded({.packing = Packing::Panels}, {packed}, columns).decoded();
  return transposed ? lines : transpose(lines, lines.rank() - 2, lines.rank() - 1);
}

}  // namespace flambeau
