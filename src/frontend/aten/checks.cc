#include "frontend/aten/checks.h"

#include "frontend/aten/families.h"
#include "frontend/aten/support/scalars.h"

namespace flambeau::aten {
namespace {

/// "input 'x': ", for the inputs that `data` is computed from.
std::string blame(const Builder& b, const Tensor& data) {
  const std::vector<std::string> names = b.inputs_behind(data);
  if (names.empty()) return "";
  return cat(names.size() == 1 ? "input '" : "inputs '", join(names, "', '"), "': ");
}

Tensor minimum_of(const Tensor& x) { return reduce(Combiner::Min, x, every_axis(x)); }

Results assert_scalar(Builder& b, Args& args) {
  b.assume(is_nonzero(args.number("self")), args.text("assert_msg"));
  return {};
}

Results assert_tensor(Builder& b, Args& args) {
  check_all(b, cast(DType::Bool, args.tensor("self")),
            args.text("assert_msg", "an assertion failed"));
  return {};
}

Results assert_metadata(Builder& b, Args& args) {
  const Tensor x = args.tensor("a");
  // Under autocast the dtype may differ; `conform` has checked it against the record already.
  args.ignore("dtype", "stride");
  if (args.has("size")) with_shape(b, x, args.numbers("size"));
  return {};
}

Convert constrain(int64_t least) {
  return [=](Builder& b, Args& args) {
    const Expr size = args.number("size"), lo = args.number("min", least),
               hi = args.number("max", Interval::kMax);
    b.assume(lo <= size && size <= hi, "expected a value between {} and {}", {lo, hi, size}, "{}");
    return Results();
  };
}

Results item(Builder& b, Args& args) {
  const Tensor x = view_as(b, args.tensor("self"), {});
  const Expr number = b.item(x);
  return x.dtype() == DType::Bool ? ne(number, 0) : number;
}

Results size(Builder& /*b*/, Args& args) {
  const Tensor x = args.tensor("self");
  return x.size(args.axis("dim", x.rank()));
}

}  // namespace

void check_all(Builder& b, const Tensor& holds, const std::string& message) {
  if (proved(holds.element()) || element_count(holds.shape()).is(0)) return;
  b.assume(ne(b.item(minimum_of(holds)), 0), blame(b, holds) + message);
}

Tensor checked_positions(Builder& b, const Tensor& positions, const Expr& size,
                         Negatives negatives) {
  require(is_integer(positions.dtype()), "expected integer indices, got ",
          long_name(positions.dtype()));
  const Tensor given = cast(DType::I64, positions);
  const Expr least = negatives == Negatives::FromEnd ? -size : 0;
  const Expr low = cast(DType::I64, least), end = cast(DType::I64, size);
  // One reduction finds both whether an index is out of range and its value. INT64_MAX, which no
  // size reaches, means that all are in range.
  const Expr none = identity(Combiner::Min, DType::I64);
  const Tensor outside = transform(
      given, [&](const Expr& i) { return select(low <= i && i < end, none, min(i, none - 1)); });
  if (!element_count(given.shape()).is(0)) {
    const Expr lowest_outside = b.item(minimum_of(outside));
    b.assume(eq(lowest_outside, Interval::kMax),
             blame(b, given) + "index out of bounds: expected an index between {} and {}",
             {least, size - 1, lowest_outside}, "{}");
  }
  return negatives == Negatives::Refused
             ? given
             : transform(given, [&](const Expr& i) { return from_end(i, end); });
}

Converters checks() {
  return {
      {"_assert_scalar", assert_scalar},
      {"_assert_async", assert_tensor},
      {"_assert_tensor_metadata", assert_metadata},
      {"sym_constrain_range", constrain(Interval::kMin)},
      {"sym_constrain_range_for_size", constrain(0)},
      {"item _local_scalar_dense", item},
      {"sym_size", size},
      {"sym_numel",
       [](Builder&, Args& args) { return element_count(args.tensor("self").shape()); }},
      {"is_nonzero",
       [](Builder& b, Args& args) {
         return ne(b.item(cast(DType::Bool, view_as(b, args.tensor("self"), {}))), 0);
       }},
  };
}

}  // namespace flambeau::aten
