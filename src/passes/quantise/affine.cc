#include "passes/quantise/affine.h"

#include "expr/traverse.h"
#include "graph/formulas.h"

namespace flambeau {
namespace {

/// The most nodes that one match may visit. Matching is tried on any float tensor, so it must be
/// cheap.
constexpr int kMostSteps = 64;

/// The formula of the map that a load reads.
std::optional<Expr> inlined(const Builder& b, const Expr& load) {
  const Node* node = b.producer(Value(load.arg(0)));
  if (node == nullptr || !node->is<Map>()) return std::nullopt;
  return formula_of(*node)(part(load.args(), 1));
}

struct Term {
  Expr integer, zero, scale;
};

class Matcher {
 public:
  explicit Matcher(const Builder& b) : b_(b) {}

  std::optional<Term> match(const Expr& e) {
    if (++steps_ > kMostSteps) return std::nullopt;
    if (e.type() == DType::I8 || e.type() == DType::U8) {
      return Term{e, cast(DType::I32, 0), cast(DType::F32, 1)};
    }
    switch (e.kind()) {
      case Kind::Load: {
        const std::optional<Expr> inner = inlined(b_, e);
        return inner ? match(*inner) : std::nullopt;
      }
      case Kind::Cast: return widens(e) ? match(e.arg(0)) : std::nullopt;
      case Kind::Sub: return match_difference(e);
      case Kind::Mul: return is_float(e.type()) ? match_product(e) : std::nullopt;
      default: return std::nullopt;
    }
  }

 private:
  /// Whether the cast loses nothing that float32 would keep.
  static bool widens(const Expr& e) {
    const DType from = e.arg(0).type();
    const bool is_wide_float = is_float(e.type()) && size_of(e.type()) >= size_of(DType::F32);
    return is_wide_float || (!is_float(from) && size_of(e.type()) > size_of(from));
  }

  /// `e` as an int32, if it is known to be a whole number.
  std::optional<Expr> whole_number(const Expr& e) const {
    if (e.kind() == Kind::Cast && widens(e)) return whole_number(e.arg(0));
    if (!is_float(e.type())) return cast(DType::I32, e);
    if (const std::optional<double> value = e.as_real()) {
      return cast(DType::I32, e).as_real() == value ? std::optional(cast(DType::I32, e))
                                                    : std::nullopt;
    }
    const std::optional<Expr> inner = e.kind() == Kind::Load ? inlined(b_, e) : std::nullopt;
    return inner ? whole_number(*inner) : std::nullopt;
  }

  std::optional<Term> match_difference(const Expr& e) {
    const std::optional<Term> first = match(e.arg(0));
    if (!first || !first->zero.is(0) || first->scale.as_real() != 1) return std::nullopt;
    const std::optional<Expr> zero = whole_number(e.arg(1));
    return zero ? std::optional(Term{first->integer, *zero, first->scale}) : std::nullopt;
  }

  std::optional<Term> match_product(const Expr& e) {
    for (const size_t side : {0, 1}) {
      if (std::optional<Term> found = match(e.arg(side))) {
        found->scale = found->scale * cast(DType::F32, e.arg(1 - side));
        return found;
      }
    }
    return std::nullopt;
  }

  const Builder& b_;
  int steps_ = 0;
};

/// The bounds of `min(max(x, lo), hi)`, if `e` has that form and both are constants.
std::optional<Interval> limits_of_clamp(const Expr& e) {
  if (e.kind() != Kind::Min || e.arg(0).kind() != Kind::Max) return std::nullopt;
  const auto whole = [](const Expr& limit) { return cast(DType::I64, limit).as_int(); };
  const std::optional<int64_t> least = whole(e.arg(0).arg(1)), most = whole(e.arg(1));
  return least && most ? std::optional(Interval{std::min(*least, *most), *most}) : std::nullopt;
}

Interval bounds_of_element(const Builder& b, const Weights& weights, const Expr& e) {
  if (const std::optional<int64_t> value = e.as_int()) return {*value, *value};
  const Interval any{lowest_integer(e.type()), highest_integer(e.type())};
  if (e.kind() == Kind::Cast) {
    const Interval inner = is_float(e.arg(0).type()) ? limits_of_clamp(e.arg(0)).value_or(any)
                                                     : bounds_of_element(b, weights, e.arg(0));
    return any.lo <= inner.lo && inner.hi <= any.hi ? inner : any;
  }
  if (e.kind() == Kind::And && e.arg(1)->range.lo >= 0) return {0, e.arg(1)->range.hi};
  if (e.kind() != Kind::Load) return any;
  if (const Constant* stored = weights.stored(Value(e.arg(0)))) return range_of(*stored);
  const std::optional<Expr> inner = inlined(b, e);
  return inner ? bounds_of_element(b, weights, *inner) : any;
}

}  // namespace

Expr through_views(const Builder& b, const Expr& e) {
  return rewrite(e, [&](const Expr& node) {
    const std::optional<Expr> inner = node.kind() == Kind::Load ? inlined(b, node) : std::nullopt;
    const bool is_view = inner && (inner->kind() == Kind::Load || inner->kind() == Kind::Const);
    return is_view ? through_views(b, *inner) : node;
  });
}

std::optional<Affine> Affine::of(const Builder& b, const Tensor& x) {
  const std::optional<Term> term = Matcher(b).match(x.element());
  if (!term) return std::nullopt;
  const auto tensor = [&](const Expr& e) { return Tensor(x.shape(), through_views(b, e)); };
  return Affine{tensor(term->integer), tensor(term->zero), tensor(term->scale)};
}

int64_t Affine::run() const {
  constexpr int64_t kLongestRun = 128;
  const int64_t last = scale.rank() - 1, depth = constant(scale.size(last));
  const auto is_shared = [&](int64_t length) {
    const Expr k = counter("k", length);
    const Index at =
        with(coordinates(scale.shape()), last, counter("run", depth / length) * length + k);
    return !depends_on(scale(at), k) && !depends_on(zero(at), k);
  };
  if (is_by_line()) return depth;
  for (int64_t length = kLongestRun; length > 0; length -= kPanelWidth) {
    if (depth % length == 0 && is_shared(length)) return length;
  }
  return 0;
}

bool Affine::is_by_line() const {
  return std::ranges::none_of(part(coordinates(scale.shape()), 1), [&](const Expr& i) {
    return i.is_counter() && (depends_on(scale.element(), i) || depends_on(zero.element(), i));
  });
}

Tensor shifted(const Tensor& x, int64_t amount, DType type) {
  return {x.shape(), cast(type, cast(DType::I32, x.element()) - amount)};
}

Interval bounds_of(const Builder& b, const Weights& weights, const Tensor& x) {
  return bounds_of_element(b, weights, x.element());
}

}  // namespace flambeau
