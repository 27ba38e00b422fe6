// Operators that write at chosen positions. Each finds its offsets by applying the matching read
// operator to `iota`, a tensor whose elements are their own offsets.
#include "frontend/aten/families.h"
#include "frontend/aten/support/indexing.h"
#include "frontend/aten/support/promotion.h"

namespace flambeau::aten {
namespace {

/// Sums and products of half types are accumulated in float32, and rounded once.
Tensor put(Builder& b, const Tensor& x, const Tensor& offsets, const Tensor& updates,
           std::optional<Combiner> combiner = std::nullopt) {
  const bool accumulates = combiner == Combiner::Sum || combiner == Combiner::Product;
  const DType working = accumulates ? widened(x.dtype()) : x.dtype();
  const Tensor values = squeeze(cast(working, cast(x.dtype(), updates)),
                                sequence(0, updates.rank() - offsets.rank()));
  return cast(x.dtype(),
              b.emit(Scatter::at(x.shape(), offsets, combiner),
                     {cast(working, x), offsets, broadcast_to(b, values, offsets.shape())}));
}

std::optional<Combiner> summing_if(bool accumulate) {
  return accumulate ? std::optional(Combiner::Sum) : std::nullopt;
}

/// `how` is the argument `reduce` of PyTorch, or empty to overwrite.
Tensor put_reducing(Builder& b, Tensor x, const Tensor& offsets, const Tensor& updates,
                    const std::string& how, bool include_self) {
  static const std::map<std::string, Combiner> kCombiners{
      {"sum", Combiner::Sum},      {"add", Combiner::Sum},          {"mean", Combiner::Sum},
      {"prod", Combiner::Product}, {"multiply", Combiner::Product}, {"amax", Combiner::Max},
      {"amin", Combiner::Min}};
  if (how.empty()) return put(b, x, offsets, updates);
  if (!kCombiners.contains(how)) refuse({"sum, prod, mean, amax or amin", how});
  const Combiner combiner = kCombiners.at(how);
  if (!include_self) x = put(b, x, offsets, full({}, identity(combiner, x.dtype())));
  if (how != "mean") return put(b, x, offsets, updates, combiner);
  const Tensor sums = put(b, widen(x), offsets, updates, combiner);
  const Tensor counts = put(b, full(x.shape(), cast(DType::I64, include_self)), offsets,
                            full({}, true), Combiner::Sum);
  return cast(x.dtype(), elementwise(b, {sums, counts}, sums.dtype(),
                                     [](const Exprs& e) { return e[0] / max(e[1], 1); }));
}

Convert scatter(const std::string& how) {
  return [=](Builder& b, Args& args) -> Tensor {
    const Tensor given = args.tensor("self"), x = at_least(1, given),
                 positions = at_least(1, args.tensor("index"));
    const int64_t axis = args.axis("dim", x.rank());
    const Tensor source = args.has("src") ? at_least(1, args.tensor("src"))
                                          : expand(args.operand("value").tensor, positions.shape());
    const std::string reduction = args.text("reduce", how);
    const bool include_self = args.flag("include_self", true);
    if (element_count(positions.shape()).is(0)) return given;
    for (int64_t k = 0; k < x.rank(); ++k) {
      b.assume(positions.size(k) <= source.size(k) && (k == axis || positions.size(k) <= x.size(k)),
               "the index is larger than the data");
    }
    const Tensor offsets =
        gather_along(iota(x.shape()), axis, checked_positions(b, positions, x.size(axis)));
    return put_reducing(b, given, offsets, compute(positions.shape(), source), reduction,
                        include_self);
  };
}

Convert put_rows(const std::string& how, Negatives negatives = Negatives::Refused) {
  return [=](Builder& b, Args& args) {
    const Tensor given = args.tensor("self"), x = at_least(1, given);
    const int64_t axis = args.axis("dim", x.rank());
    const Tensor offsets =
        take_along(iota(x.shape()), axis,
                   checked_positions(b, flattened(args.tensor("index")), x.size(axis), negatives));
    Tensor source = args.operand(args.either({"value", "source"})).tensor;
    if (args.has("source")) source = with_shape(b, at_least(1, source), offsets.shape());
    if (args.has("alpha")) {
      source = elementwise(b, {source, Operand(args.number("alpha"))}, x.dtype(),
                           [](const Exprs& e) { return e[0] * e[1]; });
    }
    return put_reducing(b, given, offsets, source, args.text("reduce", how),
                        args.flag("include_self", true));
  };
}

Results index_put(Builder& b, Args& args) {
  const Tensor x = args.tensor("self"), values = args.tensor("values");
  const std::vector<std::optional<Tensor>> indices = args.optional_tensors("indices");
  const bool accumulate = args.flag("accumulate");
  const std::optional<Tensor> lone = indices.size() == 1 ? indices[0] : std::nullopt;
  if (lone && lone->dtype() == DType::Bool && element_count(values.shape()).is(1) && !accumulate) {
    const Tensor mask = with_shape(b, *lone, part(x.shape(), 0, lone->rank()));
    return compute(x.shape(), [&](const Index& i) {
      return select(mask(part(i, 0, mask.rank())), cast(x.dtype(), values(Index(values.rank()))),
                    x(i));
    });
  }
  return put_reducing(b, x, advanced_index(b, iota(x.shape()), indices), values,
                      args.text("reduce", accumulate ? "sum" : ""), /*include_self=*/true);
}

Results masked_index_put(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const Tensor offsets =
      zip(b,
          {args.tensor("mask"),
           advanced_index(b, iota(x.shape()), args.optional_tensors("indices"), false)},
          [](const Exprs& e) { return select(e[0], e[1], -1); });
  return put(b, x, offsets, args.tensor("values"), Combiner::Sum);
}

Results put_flat(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const Tensor offsets =
      checked_positions(b, args.tensor("index"), element_count(x.shape()), Negatives::FromEnd);
  return put(b, x, offsets, view_as(b, args.tensor("source"), offsets.shape()),
             summing_if(args.flag("accumulate")));
}

/// Writes `src` through the view of that name.
Convert put_through(const char* view) {
  return [=](Builder& b, Args& args) {
    const Tensor x = args.tensor("self");
    const Tensor offsets = convert_with(view, b, args, {{"self", {iota(x.shape())}}}).tensor();
    return put(b, x, offsets, with_shape(b, args.tensor("src"), offsets.shape()));
  };
}

Results as_strided_scatter(Builder& b, Args& args) {
  const Tensor x = args.tensor("self"), memory = args.tensor("storage");
  const Tensor offsets = strided(b, iota(memory.shape()), args.numbers("size"),
                                 args.numbers("stride"), args.number("storage_offset", 0));
  return strided(b, put(b, memory, offsets, args.tensor("src")), x.shape(),
                 args.numbers("self_stride"), args.number("self_offset"));
}

Results masked_scatter(Builder& b, Args& args) {
  const Tensors in = broadcast(b, {args.tensor("self"), args.tensor("mask")});
  const Tensor source = flattened(args.tensor("source")),
               flags = flattened(cast(DType::I64, in[1]));
  const Expr needed = b.item(reduce(Combiner::Sum, flags, {0}));
  b.assume(needed <= source.size(0), "the mask has {} places, but the source only {} elements",
           {needed, source.size(0)});
  const Tensor ranks = reshape(b.emit(Scan{Combiner::Sum, 0}, {flags}), in[0].shape());
  return compute(in[0].shape(), [&](const Index& i) {
    return select(in[1](i), read_clamped(source, {as_index(ranks(i) - 1)}), in[0](i));
  });
}

Results max_unpool(Builder& b, Args& args) {
  args.ignore("stride", "padding");  // The output size suffices.
  const Tensor x = args.tensor("self");
  const Shape space = args.numbers("output_size"),
              batch = part(x.shape(), 0, x.rank() - std::ssize(space));
  const Tensor positions =
      checked_positions(b, with_shape(b, args.tensor("indices"), x.shape()), element_count(space));
  const Tensor offsets = compute(x.shape(), [&](const Index& i) {
    return cast(DType::I64, flatten(i, batch) * element_count(space)) + positions(i);
  });
  return put(b, full(joined(batch, space), cast(x.dtype(), 0)), offsets, x);
}

Results renormalise_rows(Builder& b, Args& args) {
  const Tensor x = args.tensor("self"),
               rows = checked_positions(b, flattened(args.tensor("indices")), x.size(0),
                                        Negatives::FromEnd);
  const Tensor scaled = convert_as("renorm", b,
                                   {{"self", {b.emit(take_along(x, 0, rows))}},
                                    {"p", {args.number("norm_type")}},
                                    {"dim", {Expr(0)}},
                                    {"maxnorm", {args.number("max_norm")}}})
                            .tensor();
  return put(b, x, take_along(iota(x.shape()), 0, rows), scaled);
}

}  // namespace

Converters scatters() {
  return {
      {"scatter scatter_reduce", scatter("")},
      {"scatter_add", scatter("sum")},
      {"index_copy index_reduce", put_rows("")},
      {"index_add", put_rows("sum")},
      {"index_fill", put_rows("", Negatives::FromEnd)},
      {"index_put _unsafe_index_put", index_put},
      {"_unsafe_masked_index_put_accumulate", masked_index_put},
      {"put", put_flat},
      {"slice_scatter", put_through("slice")},
      {"select_scatter", put_through("select")},
      {"diagonal_scatter", put_through("diagonal")},
      {"as_strided_scatter", as_strided_scatter},
      {"masked_scatter", masked_scatter},
      {"max_unpool2d max_unpool3d", max_unpool},
      {"embedding_renorm", renormalise_rows},
  };
}

}  // namespace flambeau::aten
