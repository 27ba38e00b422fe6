// Operators that make a tensor from numbers.
#include "frontend/aten/families.h"
#include "frontend/aten/support/indexing.h"
#include "frontend/aten/support/promotion.h"

namespace flambeau::aten {
namespace {

/// Takes the shape and dtype from `self` where the call gives none. Uninitialised memory is zeros.
Convert filled(std::optional<int> fixed) {
  return [=](Builder& b, Args& args) {
    const std::optional<Tensor> like = args.optional_tensor("self");
    const Operand value = fixed ? Operand(Expr(*fixed * 1.0))
                                : args.operand(args.either({"value", "s", "fill_value"}));
    const Shape shape = like && !args.has("size") ? like->shape() : args.numbers("size");
    for (const Expr& size : shape) b.assume(size >= 0, "expected a size", {size}, "{}");
    args.ignore("stride", "physical_layout");
    const DType dtype = args.result_dtype(like            ? like->dtype()
                                          : args.has("s") ? DType::F32
                                                          : result_type({value}));
    return full(shape, cast(dtype, view_as(b, value.tensor, {}).element()));
  };
}

Expr real_count(Builder& b, const Expr& count) {
  if (const std::optional<double> known = count.as_real()) return static_cast<int64_t>(*known);
  return b.item(Tensor({}, cast(DType::I64, count)));
}

Results arange(Builder& b, Args& args) {
  const Exprs given{args.number("start", 0), args.number("end"), args.number("step", 1)};
  const bool whole = std::ranges::none_of(given, [](const Expr& e) { return is_float(e.type()); });
  const DType dtype = args.result_dtype(whole ? DType::I64 : DType::F32);
  const Exprs in =
      mapped(given, [&](const Expr& e) { return cast(whole ? DType::Index : DType::F64, e); });
  const Expr &start = in[0], &end = in[1], &step = in[2];
  const Expr count =
      whole ? select(step > 0, ceil_div(end - start, step), ceil_div(start - end, -step))
            : real_count(b, ceil((end - start) / step));
  b.assume(count >= 0, "the end of the range lies behind its start");
  const DType working = whole ? DType::Index : is_whole(dtype) ? DType::I64 : DType::F64;
  return compute({count}, [&](const Index& i) {
    return cast(dtype, cast(working, start) + cast(working, step) * cast(working, i[0]));
  });
}

/// Each half counts from its own end, so that both ends are exact.
Tensor evenly_spaced(Args& args, DType held_as, DType working) {
  const auto bound = [&](const char* name) {
    return cast(working, cast(held_as, args.operand(name).tensor({})));
  };
  const Expr start = bound("start"), end = bound("end"), steps = args.number("steps");
  const Expr step = (end - start) / cast(working, max(steps - 1, 1));
  return compute({steps}, [&](const Index& i) {
    return select(i[0] < max(steps / 2, 1), start + step * cast(working, i[0]),
                  end - step * cast(working, steps - 1 - i[0]));
  });
}

DType spaced_dtype(Args& args) {
  const DType ends = result_type({args.operand("start"), args.operand("end")});
  return args.result_dtype(is_complex(ends) ? DType::C64 : DType::F32);
}

Results linspace(Builder& /*b*/, Args& args) {
  const DType dtype = spaced_dtype(args);
  return cast(dtype, evenly_spaced(args, dtype, is_whole(dtype) ? DType::F64 : widened(dtype)));
}

Results logspace(Builder& /*b*/, Args& args) {
  const DType dtype = spaced_dtype(args);
  const DType held_as = args.number("steps").is(1) ? widest(dtype) : dtype;
  return transform(evenly_spaced(args, held_as, widest(dtype)), [&](const Expr& e) {
    return cast(dtype, call("pow", {args.real("base", 10), e}));
  });
}

Results eye(Builder& /*b*/, Args& args) {
  const Expr rows = args.number("n");
  return compute({rows, args.number("m", rows)}, [&](const Index& i) {
    return cast(args.result_dtype(DType::F32), eq(i[0], i[1]));
  });
}

Convert triangle_indices(const Binary& keeps) {
  return [=](Builder& b, Args& args) {
    const Tensor mask = compute({args.number("row"), args.number("col")}, [&](const Index& i) {
      return keeps(i[1] - i[0], args.number("offset", 0));
    });
    return cast(args.result_dtype(DType::I64), stack(b, true_coordinates(b, mask), 0));
  };
}

Results one_hot(Builder& b, Args& args) {
  const Tensor given = args.tensor("self");
  Expr classes = args.number("num_classes", -1);
  if (classes.is(-1)) {
    classes = max(b.item(reduce(Combiner::Max, given, every_axis(given))), 0) + 1;
  }
  const Tensor x = checked_positions(b, given, classes);
  return compute(joined(x.shape(), {classes}), [&](const Index& i) {
    return cast(DType::I64, eq(as_index(x(part(i, 0, x.rank()))), i.back()));
  });
}

}  // namespace

Converters creation() {
  return {
      {"zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided "
       "empty_permuted",
       filled(0)},
      {"ones ones_like new_ones", filled(1)},
      {"full full_like new_full fill scalar_tensor", filled(std::nullopt)},
      {"arange", arange},
      {"linspace", linspace},
      {"logspace", logspace},
      {"eye", eye},
      {"tril_indices", triangle_indices(std::less_equal())},
      {"triu_indices", triangle_indices(std::greater_equal())},
      {"one_hot", one_hot},
  };
}

}  // namespace flambeau::aten
