#include "frontend/pt2/control_flow.h"

#include "frontend/aten/support/iteration.h"
#include "loops/views.h"

namespace flambeau {
namespace {

const pt2::Argument& argument(const pt2::Node& node, size_t position) {
  require(position < node.arguments.size(), "expected more than ", node.arguments.size(),
          " arguments");
  return node.arguments[position].second;
}

Tensors as_tensors(Builder& b, const Bindings& bindings) {
  return mapped(bindings, [&](const Binding& each) { return as_tensor(b, each); });
}

Bindings as_bindings(Builder& b, const Tensors& tensors) {
  return mapped(tensors, [&](const Tensor& each) { return Binding(Alias(b.emit(each))); });
}

/// The operands of a region, which may read them but not write to them.
class Captured {
 public:
  Captured(GraphImporter& importer, const pt2::Argument& operands)
      : bindings_(importer.bindings_of(operands)) {
    for (Binding& binding : bindings_) {
      if (auto* alias = std::get_if<Alias>(&binding)) {
        binding = Alias(alias->read(importer.builder()));
      }
    }
  }

  Tensors run(const GraphImporter& importer, const pt2::Argument& graph, Builder& b,
              const Tensors& leading = {}) const {
    const Bindings inputs = joined(as_bindings(b, leading), bindings_);
    Tensors results = as_tensors(b, importer.run_nested(graph, b, inputs));
    for (const Binding& input : inputs) {
      const auto* alias = std::get_if<Alias>(&input);
      if (alias != nullptr && alias->storage()->written) {
        refuse({"a branch or loop body that leaves its operands alone", "one that writes to them",
                "clone the operand first"});
      }
    }
    return results;
  }

 private:
  Bindings bindings_;
};

Bindings inline_from(GraphImporter& importer, const pt2::Node& node, size_t graph,
                     size_t first_operand, bool autocast) {
  Bindings operands;
  for (size_t i = first_operand; i < node.arguments.size(); ++i) {
    operands = joined(std::move(operands), importer.bindings_of(argument(node, i)));
  }
  return importer.run_nested(argument(node, graph), importer.builder(), operands, autocast);
}

// (enabled, graph, operands...)
Bindings with_grad_mode(GraphImporter& importer, const pt2::Node& node) {
  return inline_from(importer, node, 1, 2, false);
}

// (device, dtype, enabled, cache, graph, operands...)
Bindings with_autocast(GraphImporter& importer, const pt2::Node& node) {
  return inline_from(importer, node, 4, 5, true);
}

// (graph, name, operands...)
Bindings invoke_subgraph(GraphImporter& importer, const pt2::Node& node) {
  return inline_from(importer, node, 0, 2, false);
}

// (predicate, then, else, [operands])
Bindings cond(GraphImporter& importer, const pt2::Node& node) {
  Builder& b = importer.builder();
  const Binding predicate = importer.bindings_of(argument(node, 0)).at(0);
  const Tensor flag = cast(DType::Bool, as_tensor(b, predicate));
  const Expr condition =
      std::holds_alternative<Arg>(predicate) ? flag.element() : ne(b.item(flag), 0);
  const Captured operands(importer, argument(node, 3));
  const std::vector<Function> sides = mapped(sequence(1, 3), [&](int64_t position) {
    Builder side(&b);
    return side.finish(operands.run(importer, argument(node, position), side));
  });
  return as_bindings(b, tensors_of(aten::emit_branch(b, condition, sides)));
}

// (test, body, [carried], [operands])
Bindings while_loop(GraphImporter& importer, const pt2::Node& node) {
  Builder& b = importer.builder();
  const Tensors initial = as_tensors(b, importer.bindings_of(argument(node, 2)));
  const Captured operands(importer, argument(node, 3));
  const auto with_test = [&](Builder& into, const Tensors& carried) {
    const Tensor holds = operands.run(importer, argument(node, 0), into, carried).at(0);
    return joined({reshape(cast(DType::I64, cast(DType::Bool, holds)), {})}, carried);
  };
  const Tensors start = with_test(b, initial);
  Builder body(&b);
  const Tensors carried = mapped(
      start, [&](const Tensor& x) -> Tensor { return body.parameter({x.dtype(), x.shape()}); });
  Tensors next = operands.run(importer, argument(node, 1), body, part(carried, 1));
  for (size_t i = 0; i < next.size(); ++i) {
    next[i] = aten::with_shape(body, next[i], initial.at(i).shape());
  }
  const Loop loop{.step = symbol("step"), .count = Interval::kMax, .conditional = true};
  return as_bindings(
      b, part(tensors_of(b.emit_all(loop, start, {body.finish(with_test(body, next))})), 1));
}

Bindings scan_over(GraphImporter& importer, const pt2::Node& node, const Bindings& initial,
                   size_t sequences_at) {
  Builder& b = importer.builder();
  const Tensors sequences = as_tensors(b, importer.bindings_of(argument(node, sequences_at)));
  require(!sequences.empty() && sequences[0].rank() > 0, "expected a tensor to loop over");
  const Captured operands(importer, argument(node, sequences_at + 1));
  return as_bindings(
      b, aten::scan_loop(b, sequences[0].size(0), as_tensors(b, initial),
                         [&](Builder& body, const Expr& step, const Tensors& carried) {
                           const Tensors rows =
                               mapped(sequences, [&](const Tensor& x) { return pick(x, 0, step); });
                           return operands.run(importer, argument(node, 0), body,
                                               joined(carried, rows));
                         }));
}

// (body, [initial], [sequences], [operands])
Bindings scan(GraphImporter& importer, const pt2::Node& node) {
  return scan_over(importer, node, importer.bindings_of(argument(node, 1)), 2);
}

// (body, [sequences], [operands])
Bindings map_rows(GraphImporter& importer, const pt2::Node& node) {
  return scan_over(importer, node, {}, 1);
}

// (combine, [sequences], [operands]). It is computed sequentially, which is the least work.
Bindings associative_scan(GraphImporter& importer, const pt2::Node& node) {
  Builder& b = importer.builder();
  const Tensors sequences = as_tensors(b, importer.bindings_of(argument(node, 1)));
  require(!sequences.empty() && sequences[0].rank() > 0, "expected a tensor to scan");
  const Expr& length = sequences[0].size(0);
  b.assume(length > 0, "cannot scan no elements");
  const auto rows = [&](const Expr& at) {
    return mapped(sequences, [&](const Tensor& x) { return pick(x, 0, at); });
  };
  const Captured operands(importer, argument(node, 2));
  const Tensors results = aten::scan_loop(
      b, length - 1, rows(0), [&](Builder& body, const Expr& step, const Tensors& carried) {
        const Tensors next =
            operands.run(importer, argument(node, 0), body, joined(carried, rows(step + 1)));
        return joined(next, next);
      });
  return as_bindings(b, mapped(sequence(0, std::ssize(sequences)), [&](int64_t i) {
                       return aten::join_along(
                           b, {slice(sequences[i], 0, 0, 1), results.at(sequences.size() + i)}, 0);
                     }));
}

}  // namespace

HigherOrder find_higher_order(std::string_view op) {
  static const std::map<std::string_view, HigherOrder> table{
      {"higher_order.wrap_with_set_grad_enabled", with_grad_mode},
      {"higher_order.wrap_with_autocast", with_autocast},
      {"higher_order.invoke_subgraph", invoke_subgraph},
      {"higher_order.cond", cond},
      {"higher_order.while_loop", while_loop},
      {"higher_order.scan", scan},
      {"higher_order.associative_scan", associative_scan},
      {"higher_order.map_impl", map_rows},
  };
  return table.contains(op) ? table.at(op) : nullptr;
}

}  // namespace flambeau
