#include "graph/ops/map.h"

#include "expr/traverse.h"

namespace flambeau {
namespace {

void check_read(const Operands& in, const Expr& element, bool guarded) {
  const int64_t position = placeholder_position(element.arg(0)).value_or(in.count());
  require(position < in.count(), element, " does not read an operand");
  const TensorType& x = in[position];
  require(element.type() == x.dtype && std::ssize(element.args()) == x.rank() + 1, element,
          " does not fit ", x);
  for (int64_t axis = 0; axis < x.rank() && !guarded; ++axis) {
    const Expr& i = element.arg(axis + 1);
    const bool overruns =
        i.is_counter() ? refuted(i.extent() <= x.shape[axis]) : refuted(in_range(i, x.shape[axis]));
    require(!overruns, element, " reads outside ", x);
  }
}

}  // namespace

TensorType Map::infer(Operands& in) const {
  require(body.type() != DType::Index, "a tensor cannot hold indices: cast the body to i64");
  for (const Expr& size : shape) {
    require(size.type() == DType::Index && !refuted(size >= 0), size, " is not a size");
  }
  const Index own = coordinates(shape);
  for (const Expr& v : free_variables(body)) {
    require(!v.is_counter() || contains(own, v), "the index ", v,
            " is used outside its scope; a tensor that depends on it can only be read by element, "
            "inside that formula");
  }
  const Exprs guards = nodes_of(body, Kind::Guard);
  for (const Expr& guarded : guards) {
    for (const Expr& side : part(guarded.args(), 1)) {
      require(nodes_of(side, Kind::Reduce).empty(), "a guard cannot hold a reduction");
    }
  }
  const bool may_skip = !guards.empty() || element_count(shape).is(0);
  for (const Expr& element : nodes_of(body, Kind::Load)) check_read(in, element, may_skip);
  return {body.type(), shape};
}

Tensor Map::define(const Tensors& in) const {
  return {shape, rewrite(body, [&](const Expr& e) {
            // A node may simplify to a read that has been replaced already.
            const auto position =
                e.kind() == Kind::Load ? placeholder_position(e.arg(0)) : std::nullopt;
            return position ? in.at(*position)(part(e.args(), 1)) : e;
          })};
}

// A gather or a slice reads only a part of its operand.
Cost Map::cost(const Tensors& in) const {
  Cost result = cost_of(operations_in({shape, body}), in);
  Exprs reads(in.size());
  for (const Expr& read : nodes_of(body, Kind::Load)) {
    Expr& count = reads.at(placeholder_position(read.arg(0)).value_or(0));
    count = count + evaluations(read);
  }
  for (size_t i = 0; i < in.size(); ++i) result.reads[i] = min(result.reads[i], reads[i]);
  return result;
}

TensorType Copy::infer(Operands& in) {
  in.require_count(1, 1);
  return in[0];
}

}  // namespace flambeau
