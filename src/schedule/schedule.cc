#include "schedule/schedule.h"

#include "expr/traverse.h"
#include "graph/formulas.h"
#include "loops/reduction.h"
#include "schedule/cpu/generators.h"

namespace flambeau {
namespace {

using Generator = std::function<void(Writer&, KernelFormulas&, const Array& out)>;

/// What the kernel does, for profiles and listings: the name of its most telling operator.
std::string kernel_name(const Function& body) {
  const auto telling =
      std::ranges::find_if(body.nodes, [](const Node& node) { return !node.is<Map>(); });
  return std::string(telling == body.nodes.end() ? Map::name : name_of(telling->op));
}

/// An operator that is defined by loops brings its own schedule.
Kernel build(const Function& body, const Generator& generator) {
  Writer w;
  KernelFormulas formulas(body);
  const Node& last = body.nodes.back();
  const Array out{buffer("out", last.output().dtype())};
  if (!has_formula(last.op)) {
    write_loops(last.op, w, formulas.of(last.inputs), out);
  } else if (!element_count(last.output().shape()).is(0)) {
    generator(w, formulas, out);
  }
  return w.finish(kernel_name(body), joined(formulas.buffers(), {out.memory}));
}

void write_plain_loops(Writer& w, const Tensor& value, const Array& out, Index index,
                       const Expr& element) {
  const Expr lowered = lower_reductions(w, element, Reductions::Serial);
  const int64_t axis = std::ssize(index);
  if (axis == value.rank()) return w.store(out[flatten(index, value.shape())], lowered);
  w.loop("i", value.size(axis), [&](const Expr& i) {
    write_plain_loops(w, value, out, joined(index, {i}),
                      substitute(lowered, {{coordinate(axis, value.size(axis)), i}}));
  });
}

}  // namespace

Kernel reference_schedule(const Function& body) {
  return build(body, [&](Writer& w, KernelFormulas& formulas, const Array& out) {
    const Tensor value = formulas.of(body.results[0]);
    write_plain_loops(w, value, out, {}, value.element());
  });
}

Kernel reference_samples(const Function& body, int64_t count) {
  constexpr int64_t kPrime = 1'000'000'007;
  Writer w;
  KernelFormulas formulas(body);
  const Tensor value = formulas.of(body.results[0]);
  const Array out{buffer("out", value.dtype())}, pairs{buffer("pairs", DType::F64)};
  const Expr size = element_count(value.shape());
  w.loop("i", min(size, count), [&](const Expr& i) {
    const Expr offset = w.let("offset", size - 1 - i * kPrime % size);
    const Expr element =
        lower_reductions(w, value(unflatten(offset, value.shape())), Reductions::Serial);
    w.store(pairs[2 * i], cast(DType::F64, element));
    w.store(pairs[2 * i + 1], cast(DType::F64, out[offset]));
  });
  return w.finish("samples", joined(formulas.buffers(), {out.memory, pairs.memory}));
}

Kernel cpu_schedule(const Function& body, const Target& target, Knobs& knobs) {
  return build(body, [&](Writer& w, KernelFormulas& formulas, const Array& out) {
    const auto anchor = std::ranges::find_if(body.nodes, is_tiled);
    if (anchor == body.nodes.end()) return write_nest(w, formulas.of(body.results[0]), out);
    const Tensors in = formulas.of(anchor->inputs);
    const Sink sink(w, body, *anchor, formulas, out);
    const Tiling tiling{w, in, sink, target, knobs};
    std::visit(
        [&](const auto& op) {
          if constexpr (requires { write_tiled(op, tiling); }) write_tiled(op, tiling);
        },
        anchor->op);
  });
}

}  // namespace flambeau
