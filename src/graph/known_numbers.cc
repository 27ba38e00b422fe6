#include "graph/known_numbers.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "graph/builder.h"
#include "graph/formulas.h"

namespace flambeau {
namespace {

/// Bounds the recursion, and the depth of the expressions that it builds.
constexpr int kLongestChain = 64;

/// Nothing for a type whose constants `Expr` does not fold.
std::optional<Expr> stored_number(DType dtype, std::string_view data, int64_t offset) {
  uint64_t bits = 0;
  std::memcpy(&bits, &data[offset * size_of(dtype)], size_of(dtype));
  const auto single = [](uint64_t word) {
    return std::bit_cast<float>(static_cast<uint32_t>(word));
  };
  switch (dtype) {
    case DType::F64: return std::bit_cast<double>(bits);
    case DType::F32: return cast(dtype, single(bits));
    case DType::BF16: return cast(dtype, single(bits << 16));
    case DType::F16: {
      const double magnitude = std::ldexp(single((bits & 0x7FFF) << 13), 112);
      if (magnitude > highest_value(dtype)) return std::nullopt;
      return cast(dtype, bits >> 15 != 0 ? -magnitude : magnitude);
    }
    default:
      if (is_float(dtype) || is_complex(dtype)) return std::nullopt;
      return cast(dtype, static_cast<int64_t>(bits));
  }
}

bool is_small(const Shape& shape) {
  return proved(element_count(shape) <= KnownNumbers::kMostElements) &&
         std::ranges::all_of(shape, [](const Expr& size) { return size.as_int().has_value(); });
}

}  // namespace

std::optional<Expr> KnownNumbers::index_of(const Expr& e) {
  if (e.type() != DType::I64 && e.type() != DType::I32) return std::nullopt;
  if (const std::optional<int64_t> value = e.as_int()) return *value;
  const auto is_plain = [](const Expr& x) {
    return x.type() == DType::Index || x.type() == DType::Bool;
  };
  if (e.kind() != Kind::Cast || reads_data(e) ||
      !std::ranges::all_of(nodes_of(e.arg(0)), is_plain)) {
    return std::nullopt;
  }
  return e.arg(0).type() == DType::Bool ? select(e.arg(0), 1, 0) : e.arg(0);
}

Expr KnownNumbers::evaluate(const Builder& b, const Expr& e, int depth) {
  return rewrite(e, [&](const Expr& node) {
    if (node.kind() == Kind::Load) return element(b, node, depth);
    return node.kind() == Kind::Reduce ? unrolled(b, node, depth) : over_indices(node);
  });
}

Expr KnownNumbers::element(const Builder& b, const Expr& read, int depth) {
  if (const auto found = elements_.find(read); found != elements_.end()) return found->second;
  const Value source(read.arg(0));
  const Index at = part(read.args(), 1);
  for (int64_t axis = 0; axis < source.rank(); ++axis) {
    if (!at[axis].as_int() || !proved(in_range(at[axis], source.size(axis)))) return read;
  }
  if (const auto stored = data_.find(source); stored != data_.end()) {
    return stored_number(source.dtype(), stored->second.view, constant(flatten(at, source.shape())))
        .value_or(read);
  }
  const Node* node = b.producer(source);
  if (node == nullptr || !(node->is<Map>() || node->is<Copy>()) || !is_small(source.shape()) ||
      depth == kLongestChain) {
    return read;
  }
  const Expr value = evaluate(b, formula_of(*node)(at), depth + 1);
  const bool is_plain = value->depth < kLongestChain && nodes_of(value, Kind::Reduce).empty();
  return elements_.emplace(read, is_plain ? value : read).first->second;
}

Expr KnownNumbers::unrolled(const Builder& b, const Expr& reduction, int depth) {
  const Exprs counters = counters_of(reduction);
  const Shape extents = extents_of(counters);
  if (!is_small(extents) || depth == kLongestChain) return reduction;
  Expr total = identity(combiner_of(reduction), reduction.type());
  for (int64_t k = 0; k < constant(element_count(extents)); ++k) {
    const Expr term =
        evaluate(b, substitute(reduction.arg(0), counters, unflatten(k, extents)), depth + 1);
    if (reads_data(term)) return reduction;
    total = k == 0 ? term : over_indices(combine(combiner_of(reduction), total, term));
  }
  return total;
}

/// Redoes one operation on integers over indices, where the simplifier knows algebra.
Expr KnownNumbers::over_indices(const Expr& e) const {
  constexpr int64_t kLargest = int64_t{1} << 48;  // Index arithmetic must not overflow.
  constexpr std::array kArithmetic{Kind::Add, Kind::Sub, Kind::Mul,  Kind::Div,    Kind::Mod,
                                   Kind::Min, Kind::Max, Kind::Neg,  Kind::Abs,    Kind::Eq,
                                   Kind::Lt,  Kind::Le,  Kind::Cast, Kind::Select, Kind::Guard};
  if (!contains(kArithmetic, e.kind())) return e;
  const bool chooses = e.kind() == Kind::Select || e.kind() == Kind::Guard;
  Exprs args = e.args();
  for (Expr& arg : std::span(args).subspan(chooses ? 1 : 0)) {
    const std::optional<Expr> index = index_of(arg);
    const int64_t value = arg.as_int().value_or(0);
    if (!index || value > kLargest || value < -kLargest) return e;
    arg = *index;
  }
  if (e.kind() == Kind::Cast) return cast(e.type(), args[0]);
  if (e.type() == DType::Bool && sizes_.contains(args[0]) &&
      proved(e.kind() == Kind::Lt ? args[1] <= 0 : args[1] < 0)) {
    return false;
  }
  return cast(e.type(), make(chooses ? Kind::Select : e.kind(), args));
}

}  // namespace flambeau
