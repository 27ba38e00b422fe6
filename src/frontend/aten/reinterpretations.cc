#include "frontend/aten/reinterpretations.h"

#include <bit>

#include "frontend/aten/families.h"
#include "frontend/aten/support/shapes.h"

namespace flambeau::aten {
namespace {

using Change = std::function<Tensor(const Tensor&)>;

DType bits_type(DType t) {
  constexpr std::array kBySize{DType::U8, DType::I16, DType::I32, DType::I64};
  return kBySize.at(std::countr_zero<uint64_t>(size_of(t)));
}

Tensor reinterpret_reals(const Tensor& x, DType dtype) {
  const auto from_bits = [&](const Expr& bits) {
    return dtype == DType::Bool ? cast(dtype, bits) : bitcast(dtype, bits);
  };
  const Tensor bits =
      x.dtype() == DType::Bool
          ? cast(DType::U8, x)
          : transform(x, [&](const Expr& e) { return bitcast(bits_type(x.dtype()), e); });
  const int64_t from = size_of(x.dtype()), to = size_of(dtype), last = x.rank() - 1;
  if (from == to) {
    return transform(x.dtype() == DType::Bool || dtype == DType::Bool ? bits : x, from_bits);
  }
  return compute(with(x.shape(), last, x.size(last) * from / to), [&](const Index& i) {
    const auto piece = [&](const Expr& k) { return cast(DType::I64, bits(with(i, last, k))); };
    if (from > to) {
      return from_bits(
          cast(bits_type(dtype),
               piece(i[last] / (from / to)) >> cast(DType::I64, i[last] % (from / to) * 8 * to)));
    }
    Expr whole = cast(DType::I64, 0);
    for (int64_t k = 0; k < to / from; ++k) {
      whole = whole | (piece(i[last] * (to / from) + k) & ((int64_t{1} << 8 * from) - 1))
                          << k * 8 * from;
    }
    return from_bits(cast(bits_type(dtype), whole));
  });
}

Tensor reinterpret(const Tensor& x, DType dtype) {
  if (!is_complex(x.dtype()) && !is_complex(dtype)) return reinterpret_reals(x, dtype);
  if (x.rank() == 0) return reshape(reinterpret(flattened(x), dtype), {});
  const Shape rows = without(x.shape(), x.rank() - 1);
  const Tensor y = reinterpret_reals(
      is_complex(x.dtype()) ? reshape(as_real(x), joined(rows, {2 * x.size(-1)})) : x,
      real_type(dtype));
  return is_complex(dtype) ? as_complex(reshape(y, joined(rows, {y.size(-1) / 2, 2}))) : y;
}

/// For a view from which the whole source can be recovered, by `back`.
Reinterpretation lossless(const Change& there, const Change& back, bool conjugates = false) {
  return {there, [=](const Tensor& /*source*/, const Tensor& shown) { return back(shown); },
          conjugates};
}

/// `change` must be its own inverse. For a real tensor, the result is an ordinary view.
Convert conjugating(const Change& change) {
  return [=](Builder&, Args& args) {
    const Tensor x = args.tensor("self");
    return is_complex(x.dtype()) ? args.view_through(lossless(change, change, true)) : change(x);
  };
}

Tensor conjugated(const Tensor& x) { return transform(x, conj); }

Convert one_part(bool is_imaginary) {
  const auto show = [=](const Tensor& z) { return transform(z, is_imaginary ? imag : real); };
  const auto update = [=](const Tensor& z, const Tensor& part) {
    return compute(z.shape(), [&](const Index& i) {
      return is_imaginary ? complex(real(z(i)), part(i)) : complex(part(i), imag(z(i)));
    });
  };
  return [=](Builder&, Args& args) {
    const Tensor x = args.tensor("self");
    return is_complex(x.dtype()) ? args.view_through({show, update}) : x;
  };
}

Results resolve(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  return args.flag("self_is_lazy") ? b.emit(Copy(), {x}) : x;
}

Results conjugate_in_memory(Builder& /*b*/, Args& args) { return conjugated(args.tensor("self")); }

}  // namespace

Tensor view_as_dtype(Builder& b, Args& args, DType dtype) {
  const Tensor x = args.tensor("self");
  if (x.dtype() == dtype) return x;
  b.assume(eq(at_least(1, x).size(-1) * size_of(x.dtype()) % size_of(dtype), 0),
           "the last axis does not hold whole elements of the new dtype");
  const auto to = [](DType target) {
    return [=](const Tensor& any) { return reinterpret(any, target); };
  };
  return args.view_through(lossless(to(dtype), to(x.dtype())));
}

Converters reinterpretations() {
  using enum Aliasing;
  const auto negated = [](const Tensor& x) { return transform(x, std::negate()); };
  const auto through = [](const Reinterpretation& reinterpretation) {
    return [=](Builder&, Args& args) { return args.view_through(reinterpretation); };
  };
  return {
      {"view_as_real", through(lossless(as_real, as_complex)), Always},
      {"view_as_complex", through(lossless(as_complex, as_real)), Always},
      {"real", one_part(false), Always},
      {"imag", one_part(true), Always},
      {"conj _conj", conjugating(conjugated), Always},
      {"mH adjoint matrix_H", conjugating(adjoint), Always},
      {"_neg_view", through(lossless(negated, negated, true)), Always},
      {"resolve_conj resolve_neg", resolve, Always},
      {"conj_physical _conj_physical", conjugate_in_memory, Always},
      {"conj_physical_", conjugate_in_memory},
  };
}

}  // namespace flambeau::aten
