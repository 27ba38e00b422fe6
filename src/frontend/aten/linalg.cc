// torch.linalg, and its older names.
#include <cfloat>

#include "frontend/aten/families.h"
#include "frontend/aten/products.h"
#include "frontend/aten/support/factorise.h"
#include "frontend/aten/support/iteration.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"
#include "frontend/aten/support/statistics.h"

namespace flambeau::aten {
namespace {

constexpr const char* kSingular = "the matrix is singular";

Tensor matrix_of(Args& args) { return args.tensor(args.either({"A", "input", "self"})); }

Triangle triangle_if(bool is_upper) { return is_upper ? Triangle::Upper : Triangle::Lower; }

Tensor identity_like(const Tensor& a) {
  return compute(a.shape(),
                 [&](const Index& i) { return cast(a.dtype(), eq(i.end()[-2], i.back())); });
}

Tensor over_last_axis(Combiner combiner, const Tensor& x) {
  return squeeze(reduce(combiner, x, {x.rank() - 1}), {x.rank() - 1});
}

/// Rounds each tensor to the precision of `like`. Real tensors stay real.
Tensors rounded_as(const Tensor& like, const Tensors& wide) {
  return mapped(wide, [&](const Tensor& x) {
    return cast(is_complex(x.dtype()) ? like.dtype() : real_type(like.dtype()), x);
  });
}

/// Whether a failure raises, or is returned as LAPACK's `info`, as the `_ex` operators do.
enum class Failure : uint8_t { Raises, IsGiven };

/// `holds` says which pivots are usable. `info` is the 1-based index of the first bad one, or 0.
Tensors with_info(Builder& b, Args& args, Failure failure, const Tensor& result,
                  const Tensor& holds, const std::string& message) {
  if (failure == Failure::Raises || args.flag("check_errors")) check_all(b, holds, message);
  if (failure == Failure::Raises) return {result};
  const Tensor places = compute(holds.shape(), [&](const Index& i) {
    return select(holds(i), INT32_MAX, cast(DType::I32, i.back() + 1));
  });
  return {result, transform(over_last_axis(Combiner::Min, places),
                            [](const Expr& e) { return select(eq(e, INT32_MAX), 0, e); })};
}

Tensors solve_checked(Builder& b, Args& args, Failure failure, const Tensor& a, const Tensor& rhs) {
  const LuFactors lu(b, a);
  return with_info(b, args, failure, lu.solve(b, rhs), transform(lu.pivots(), is_nonzero),
                   kSingular);
}

Convert invert(Failure failure) {
  return [=](Builder& b, Args& args) {
    const Tensor a = matrix_of(args);
    return solve_checked(b, args, failure, a, identity_like(a));
  };
}

Convert solve(Failure failure) {
  return [=](Builder& b, Args& args) {
    const Tensor a = args.tensor("A"), given = args.tensor("B");
    const bool is_vector = given.rank() == 1 || given.shape() == without(a.shape(), a.rank() - 1);
    const auto sided = [left = args.flag("left", true)](const Tensor& x) {
      return left ? x : transposed(x);
    };
    const Tensor rhs = is_vector ? unsqueeze(given, given.rank()) : given;
    Tensors results = solve_checked(b, args, failure, sided(a), sided(rhs));
    results[0] = sided(results[0]);
    if (is_vector) results[0] = squeeze(results[0], {results[0].rank() - 1});
    return results;
  };
}

/// The operator returns its factors between the solution and `info`. Only gradients need them, so
/// they are left empty.
Results solve_with_factors(Builder& b, Args& args) {
  Results results = solve(Failure::IsGiven)(b, args);
  results.items.insert(results.items.begin() + 1, 2, Arg());
  return results;
}

Results determinant(Builder& b, Args& args) {
  const LuFactors lu(b, matrix_of(args));
  const Tensor product = over_last_axis(Combiner::Product, lu.pivots());
  return Tensor(product.shape(), product.element() * lu.sign.element());
}

Tensors signed_log_determinant(Builder& b, Args& args) {
  const LuFactors lu(b, matrix_of(args));
  const auto over_pivots = [&](Combiner combiner, const Unary& term) {
    return over_last_axis(combiner, transform(lu.pivots(), term));
  };
  const Tensor sign = over_pivots(Combiner::Product, sign_of);
  return {{sign.shape(), sign.element() * lu.sign.element()},
          over_pivots(Combiner::Sum, [](const Expr& e) { return log(abs(e)); })};
}

Results log_determinant(Builder& b, Args& args) {
  return zip(b, signed_log_determinant(b, args), [](const Exprs& e) {
    return is_complex(e[0].type()) ? complex(e[1], angle(e[0])) : select(e[0] < 0, NAN, e[1]);
  });
}

Convert factor_positive(Failure failure) {
  return [=](Builder& b, Args& args) {
    const auto lower = [upper = args.flag("upper")](const Tensor& x) {
      return upper ? adjoint(x) : x;
    };
    const Tensor l = cholesky(b, lower(args.tensor("self")));
    const Tensor holds = transform(diagonal(l, 0, l.rank() - 2, l.rank() - 1),
                                   [](const Expr& e) { return real(e) > 0; });
    return with_info(b, args, failure, lower(l), holds, "the matrix is not positive definite");
  };
}

Tensor solve_positive(Builder& b, Args& args, const Tensor& factor, const Tensor& rhs) {
  const Tensor l = args.flag("upper") ? adjoint(factor) : factor;
  return solve_triangular(b, adjoint(l), solve_triangular(b, l, rhs, Triangle::Lower),
                          Triangle::Upper);
}

Results invert_positive(Builder& b, Args& args) {
  const Tensor factor = args.tensor("self");
  check_all(b, cast(DType::Bool, diagonal(factor, 0, factor.rank() - 2, factor.rank() - 1)),
            kSingular);
  return solve_positive(b, args, factor, identity_like(factor));
}

Results solve_by_triangle(Builder& b, Args& args) {
  const bool left = args.flag("left", true);
  const auto sided = [&](const Tensor& x) { return left ? x : transposed(x); };
  return sided(solve_triangular(b, sided(args.tensor("self")), sided(args.tensor("B")),
                                triangle_if(args.flag("upper") == left),
                                args.flag("unitriangular")));
}

Results older_solve_by_triangle(Builder& b, Args& args) {
  const Tensor a = args.tensor("A");
  const bool turns = args.flag("transpose");
  const Tensor x =
      solve_triangular(b, turns ? transposed(a) : a, args.tensor("self"),
                       triangle_if(args.flag("upper", true) != turns), args.flag("unitriangular"));
  return Tensors{x, broadcast_batch(b, a, batch_of(x))};
}

Results factor_orthogonal(Builder& b, Args& args) {
  const Tensor a = matrix_of(args);
  const std::string mode = args.text("mode", "reduced");
  Tensors factors =
      rounded_as(a, qr(b, a, mode == "complete" ? a.size(-2) : min(a.size(-2), a.size(-1))));
  if (mode == "r") factors[0] = full({0}, cast(a.dtype(), 0));
  return factors;
}

Results householder_product(Builder& b, Args& args) {
  const Tensor a = matrix_of(args), given = args.tensor(args.either({"input2", "tau"}));
  const Tensor tau = with_shape(b, given, joined(batch_of(a), {given.size(-1)}));
  b.assume(tau.size(-1) <= a.size(-1) && a.size(-1) <= a.size(-2),
           "expected no more reflections than columns, and no more columns than rows");
  return product_of_reflections(b, a, tau);
}

Tensors singular_factors(Builder& b, Args& args, bool is_full) {
  args.ignore("driver");  // It picks among cuSOLVER's methods.
  return rounded_as(matrix_of(args), svd(b, matrix_of(args), is_full));
}

Results primitive_svd(Builder& b, Args& args) {
  Tensors factors = singular_factors(b, args, args.flag("full_matrices"));
  if (!args.flag("compute_uv", true)) {
    factors[0] = factors[2] = full({0}, cast(factors[0].dtype(), 0));
  }
  return factors;
}

Results older_svd(Builder& b, Args& args) {
  const bool has_vectors = args.flag("compute_uv", true);
  const Tensors factors = singular_factors(b, args, !args.flag("some", true) || !has_vectors);
  const auto vectors = [&](const Tensor& x) {
    return has_vectors ? x : full(x.shape(), cast(x.dtype(), 0));
  };
  return Tensors{vectors(factors[0]), factors[1], vectors(adjoint(factors[2]))};
}

Tensors eigenpairs(Builder& b, Args& args) {
  const Tensor a = matrix_of(args);
  const std::string side = args.text("UPLO", "L");
  Tensors pairs = rounded_as(a, eigh(b, hermitian(a, triangle_if(side == "U" || side == "u"))));
  if (!args.flag("compute_v", true)) pairs[1] = full({0}, cast(a.dtype(), 0));
  return pairs;
}

/// The SVD, with zero for each singular value that the call's tolerances drop.
Tensors truncated_svd(Builder& b, Args& args, std::optional<double> usual_ratio) {
  const Tensor a = matrix_of(args);
  Tensors factors = svd(b, args.flag("hermitian") ? hermitian(a, Triangle::Lower) : a, false);
  const auto tolerance = [&](const std::string& name, const Tensor& usual) {
    const Tensor given = args.has(name) ? cast(DType::F64, args.operand(name).tensor) : usual;
    return unsqueeze(given, given.rank());
  };
  const double epsilon = real_type(a.dtype()) == DType::F64 ? DBL_EPSILON : FLT_EPSILON;
  const Expr ratio =
      usual_ratio ? Expr(*usual_ratio) : cast(DType::F64, max(a.size(-2), a.size(-1))) * epsilon;
  const Tensor floor = tolerance(args.either({"tol", "atol"}), full({}, 0.0));
  const Tensor relative =
      tolerance(args.either({"rcond", "rtol"}),
                squeeze(transform(floor, [&](const Expr& e) { return select(e > 0, 0.0, ratio); }),
                        {floor.rank() - 1}));
  const Tensor values = b.emit(factors[1]);
  factors[1] =
      zip(b, {values, floor, relative, b.emit(reduce(Combiner::Max, values, {values.rank() - 1}))},
          [](const Exprs& e) { return select(e[0] > max(e[1], e[2] * e[3]), e[0], 0); });
  return factors;
}

Convert pseudo_inverse(std::optional<double> usual_ratio) {
  return [=](Builder& b, Args& args) {
    const Tensors factors = truncated_svd(b, args, usual_ratio);
    const Tensor scaled = zip(b, {adjoint(factors[0]), unsqueeze(factors[1], factors[1].rank())},
                              [](const Exprs& e) { return select(e[1] > 0, e[0] / e[1], 0); });
    return cast(matrix_of(args).dtype(), matmul(b, adjoint(factors[2]), scaled));
  };
}

Results matrix_rank(Builder& b, Args& args) {
  const Tensor kept = cast(DType::Bool, truncated_svd(b, args, std::nullopt)[1]);
  return over_last_axis(Combiner::Sum, cast(DType::I64, kept));
}

Tensor times(Builder& b, const Tensor& x, const Tensor& y) {
  return cast(x.dtype(), matmul(b, x, y));
}

Results matrix_power(Builder& b, Args& args) {
  const int64_t n = args.integer("n");
  const Tensor a = args.tensor("self");
  Tensor factor = n < 0 ? solve_checked(b, args, Failure::Raises, a, identity_like(a))[0] : a;
  std::optional<Tensor> result;
  for (int64_t bits = std::abs(n); bits > 0; bits /= 2) {
    if (bits % 2 == 1) result = result ? times(b, *result, factor) : factor;
    if (bits > 1) factor = times(b, factor, factor);
  }
  return result.value_or(identity_like(a));
}

// Scaling and squaring: halve the matrix until its norm is below one, sum the Taylor series, and
// square the result once for each halving.
Results matrix_exponential(Builder& b, Args& args) {
  constexpr int64_t kTerms = 18, kMostHalvings = 1100;
  const Tensor given = args.tensor("self"), a = cast(widest(given.dtype()), given);
  const Tensor halvings =
      b.emit(transform(vector_norm(a, {a.rank() - 2, a.rank() - 1}, 1), [](const Expr& e) {
        return select(e < INFINITY, clamp(call("logb", {e}) + 1, 0, kMostHalvings), 0);
      }));
  const Tensor x = b.emit(
      compute(a.shape(), [&](const Index& i) { return a(i) * call("exp2", {-halvings(i)}); }));
  const Tensor one = identity_like(a);
  const Tensor small =
      scan_loop(b, kTerms, {one}, [&](Builder& body, const Expr& step, const Tensors& sum) {
        const Expr term = matmul(body, x, sum[0]).element() / cast(DType::F64, kTerms - step);
        return Tensors{{a.shape(), one.element() + term}};
      })[0];
  const Tensor most = reduce(Combiner::Max, cast(DType::I64, halvings), every_axis(a));
  const Expr count = b.item(transform(most, relu), {0, kMostHalvings});
  return cast(given.dtype(),
              scan_loop(b, count, {small}, [&](Builder& body, const Expr& step, const Tensors& y) {
                const Tensor twice = matmul(body, y[0], y[0]);
                return Tensors{compute(a.shape(), [&](const Index& i) {
                  return select(cast(DType::F64, step) < halvings(i), twice(i), y[0](i));
                })};
              })[0]);
}

Results chain_of_products(Builder& b, Args& args) {
  const Tensors all = args.tensors("tensors");
  return std::accumulate(all.begin() + 1, all.end(), all.at(0),
                         std::bind_front(times, std::ref(b)));
}

Results vandermonde(Builder& b, Args& args) {
  const Tensor given = args.tensor("x");
  const Tensor x = cast(is_whole(given.dtype()) ? DType::I64 : given.dtype(), at_least(1, given));
  const Tensor factors =
      compute(joined(x.shape(), {args.number("N", x.size(-1))}),
              [&](const Index& i) { return select(eq(i.back(), 0), 1, x(part(i, 0, x.rank()))); });
  return b.emit(Scan{Combiner::Product, x.rank()}, {factors});
}

}  // namespace

Converters linalg() {
  using enum Failure;
  return {
      {"linalg_inv inverse", invert(Raises)},
      {"linalg_inv_ex", invert(IsGiven)},
      {"linalg_solve", solve(Raises)},
      {"linalg_solve_ex", solve(IsGiven)},
      {"_linalg_solve_ex", solve_with_factors},
      {"linalg_det det _linalg_det", determinant},
      {"linalg_slogdet slogdet _linalg_slogdet", signed_log_determinant},
      {"logdet", log_determinant},
      {"linalg_cholesky cholesky", factor_positive(Raises)},
      {"linalg_cholesky_ex", factor_positive(IsGiven)},
      {"cholesky_solve",
       [](Builder& b, Args& args) {
         return solve_positive(b, args, args.tensor("input2"), args.tensor("self"));
       }},
      {"cholesky_inverse", invert_positive},
      {"linalg_solve_triangular", solve_by_triangle},
      {"triangular_solve", older_solve_by_triangle},
      {"linalg_qr", factor_orthogonal},
      {"linalg_householder_product orgqr", householder_product},
      {"linalg_svd",
       [](Builder& b, Args& args) {
         return singular_factors(b, args, args.flag("full_matrices", true));
       }},
      {"linalg_svdvals",
       [](Builder& b, Args& args) { return singular_factors(b, args, false)[1]; }},
      {"_linalg_svd", primitive_svd},
      {"svd", older_svd},
      {"linalg_eigh _linalg_eigh", eigenpairs},
      {"linalg_eigvalsh", [](Builder& b, Args& args) { return eigenpairs(b, args)[0]; }},
      {"linalg_pinv", pseudo_inverse(std::nullopt)},
      {"pinverse", pseudo_inverse(1e-15)},
      {"linalg_matrix_rank", matrix_rank},
      {"linalg_matrix_power matrix_power", matrix_power},
      {"linalg_matrix_exp matrix_exp", matrix_exponential},
      {"linalg_multi_dot", chain_of_products},
      {"linalg_vander", vandermonde},
  };
}

}  // namespace flambeau::aten
