#include "schedule/schedule.h"

#include "expr/traverse.h"
#include "graph/builder.h"
#include "graph/formulas.h"
#include "loops/reduction.h"
#include "loops/views.h"
#include "schedule/cpu/gemm.h"
#include "schedule/gpu/generators.h"
#include "schedule/gpu/wide_copies.h"

namespace flambeau {
namespace {

/// A kernel being written. Its buffers are the body's parameters, and then its results.
class KernelWriter {
 public:
  explicit KernelWriter(const Function& body, Writer writer = Writer())
      : w(std::move(writer)), body_(body), formulas_(body) {
    outs = mapped(body.results, [](const Value& y) { return Array{buffer("out", y.dtype())}; });
  }

  const Node& last() const { return body_.nodes.back(); }
  /// For a GPU, where only an operator that is defined by loops has several results.
  const Array& out() const { return outs[0]; }
  Stores stores() { return {w, body_, outs}; }
  Tensor result() { return formulas_.of(stores().main()); }
  Tensors operands_of(const Node& node) { return formulas_.of(node.inputs); }
  /// Null if there is none.
  const Node* tiled_node() const {
    const auto found = std::ranges::find_if(body_.nodes, is_tiled, &Node::op);
    return found == body_.nodes.end() ? nullptr : &*found;
  }
  Epilogue epilogue_after(const Node& node) { return {w, body_, node, formulas_, outs}; }

  /// Writes the kernel with `generator`. An empty result needs no code, and an operator that has no
  /// formula writes its own loops.
  Kernel write(const Writer::Body& generator) {
    if (!has_formula(last().op)) {
      write_loops(last().op, w, operands_of(last()), outs);
    } else if (!element_count(last().output().shape()).is(0)) {
      generator();
    }
    return finish();
  }

  /// The kernel's name, for profiles and listings, is that of its first operator other than a Map.
  Kernel finish() {
    const auto telling =
        std::ranges::find_if(body_.nodes, [](const Node& node) { return !node.is<Map>(); });
    return w.finish(
        std::string(telling == body_.nodes.end() ? Map::name : name_of(telling->op)),
        joined(formulas_.buffers(), mapped(outs, [](const Array& y) { return y.memory; })));
  }

  Writer w;
  Arrays outs;

 private:
  const Function& body_;
  KernelFormulas formulas_;
};

/// Calls the tiling's generator for `op`, if there is one.
template <class AnyTiling>
bool try_tiled(const Op& op, const AnyTiling& tiling) {
  return std::visit(
      [&](const auto& each) {
        constexpr bool kHasGenerator = requires { write_tiled(each, tiling); };
        if constexpr (kHasGenerator) write_tiled(each, tiling);
        return kHasGenerator;
      },
      op);
}

void write_plain_loops(Writer& w, const Tensor& value, const Stores& out, Index index,
                       const Expr& element) {
  const Expr lowered = lower_reductions(w, element, Reductions::Serial);
  const int64_t axis = std::ssize(index);
  if (axis == value.rank()) return out(flatten(index, value.shape()), lowered);
  w.loop("i", value.size(axis), [&](const Expr& i) {
    write_plain_loops(w, value, out, joined(index, {i}),
                      substitute(lowered, {{coordinate(axis, value.size(axis)), i}}));
  });
}

}  // namespace

Kernel reference_schedule(const Function& body) {
  KernelWriter kernel(body);
  return kernel.write([&] {
    const Tensor value = kernel.result();
    write_plain_loops(kernel.w, value, kernel.stores(), {}, value.element());
  });
}

Kernel reference_samples(const Function& body, int64_t count) {
  constexpr int64_t kPrime = 1'000'000'007;
  Writer w;
  if (!has_formula(body.nodes.back().op)) return w.finish("samples", {});
  KernelFormulas formulas(body);
  const Tensor value = formulas.of(body.results[0]);
  const Exprs outs = mapped(body.results, [](const Value& y) { return buffer("out", y.dtype()); });
  const Array out{outs[0]}, pairs{buffer("pairs", DType::F64)};
  const Expr size = element_count(value.shape());
  w.loop("i", min(size, count), [&](const Expr& i) {
    const Expr offset = w.let("offset", size - 1 - i * kPrime % size);
    const Expr element =
        lower_reductions(w, value(unflatten(offset, value.shape())), Reductions::Serial);
    w.store(pairs[2 * i], cast(DType::F64, element));
    w.store(pairs[2 * i + 1], cast(DType::F64, out[offset]));
  });
  return w.finish("samples", joined(joined(formulas.buffers(), outs), {pairs.memory}));
}

Kernel cpu_schedule(const Function& body, const Target& target, Knobs& knobs) {
  KernelWriter kernel(body);
  const Node* tiled = kernel.tiled_node();
  const auto generator = [&] {
    if (tiled == nullptr) return write_nest(kernel.w, kernel.result(), kernel.stores());
    const Tensors in = kernel.operands_of(*tiled);
    try_tiled(tiled->op, Tiling{kernel.w, in, kernel.epilogue_after(*tiled), target, knobs});
  };
  if (tiled == nullptr || has_formula(kernel.last().op)) return kernel.write(generator);
  generator();  // The last node, such as a quantiser, is a part of the epilogue.
  return kernel.finish();
}

bool uses_amx(const Function& function, const Target& target) {
  return target.has_amx() && std::ranges::any_of(function.nodes, [&](const Node& node) {
           const auto* product = node.as<Contraction>();
           if (product != nullptr) {
             return amx_instruction({*product, tensors_of(node.inputs)}, target) != nullptr;
           }
           return node.is<RoundedAttention>() ||
                  std::ranges::any_of(node.regions, [&](const Function& region) {
                    return uses_amx(region, target);
                  });
         });
}

// An operator with no generator, such as a factorisation, runs its own loops in blocks of one
// thread.
Kernel gpu_schedule(const Function& body, const Target& target, Knobs& knobs) {
  constexpr int64_t kLargestPrivateBytes = 1024;
  KernelWriter kernel(body, Writer(kLargestPrivateBytes));
  const gpu::Context context{kernel.w, target, knobs};
  const auto by_formula = [&] {
    const Node* tiled = kernel.tiled_node();
    if (tiled == nullptr) return gpu::write_rows(context, kernel.result(), kernel.out());
    const Tensors in = kernel.operands_of(*tiled);
    const Epilogue epilogue = kernel.epilogue_after(*tiled);
    const gpu::Tiling tiling{context, in, epilogue};
    if (!try_tiled(tiled->op, tiling)) gpu::write_untiled(define(tiled->op, in), tiling);
  };
  const auto write = [&](const auto& op) {
    if constexpr (requires { gpu::write_parallel(op, context, {}, {}); }) {
      gpu::write_parallel(op, context, kernel.operands_of(kernel.last()), kernel.outs);
      return kernel.finish();
    } else {
      return kernel.write(by_formula);
    }
  };
  return gpu::use_wide_copies(std::visit(write, kernel.last().op), target);
}

}  // namespace flambeau
