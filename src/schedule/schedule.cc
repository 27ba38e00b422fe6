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

/// Carries one element of the anchor's result through the nodes that follow it, and stores it.
void write_epilogue(Writer& w, const Function& body, const Node& anchor, KernelFormulas formulas,
                    const Array& out, const Index& at, const Expr& element) {
  ByValue<Index> positions{{anchor.output(), at}};
  formulas.set(anchor.output(), Tensor(anchor.output().shape(), element));
  for (const Node& node : body.nodes) {
    const auto source =
        std::ranges::find_if(node.inputs, [&](const Value& v) { return positions.contains(v); });
    if (source == node.inputs.end()) continue;
    const std::optional<Index> position = follow(formula_of(node), *source, positions.at(*source));
    if (!position) throw Error("what follows a tiled operator in a kernel must be one-to-one");
    positions.emplace(node.output(), *position);
    formulas.set(node.output(),
                 Tensor(node.output().shape(), formulas.of(node.output())(*position)));
  }
  const Value& result = body.results[0];
  w.store(out[flatten(positions.at(result), result.shape())], formulas.of(result).element());
}

}  // namespace

Kernel reference_schedule(const Function& body) {
  return build(body, [&](Writer& w, KernelFormulas& formulas, const Array& out) {
    const Tensor value = formulas.of(body.results[0]);
    write_plain_loops(w, value, out, {}, value.element());
  });
}

Kernel cpu_schedule(const Function& body, const Target& target) {
  return build(body, [&](Writer& w, KernelFormulas& formulas, const Array& out) {
    const auto anchor = std::ranges::find_if(body.nodes, is_tiled);
    if (anchor == body.nodes.end()) return write_nest(w, formulas.of(body.results[0]), out);
    const Tensors in = formulas.of(anchor->inputs);
    const Sink sink = [&](const Index& at, const Expr& element) {
      write_epilogue(w, body, *anchor, formulas, out, at, element);
    };
    std::visit(
        [&](const auto& op) {
          if constexpr (requires { write_tiled(w, op, in, sink, target); }) {
            write_tiled(w, op, in, sink, target);
          }
        },
        anchor->op);
  });
}

}  // namespace flambeau
