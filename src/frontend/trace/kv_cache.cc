#include "frontend/trace/kv_cache.h"

#include "frontend/aten/support/shapes.h"
#include "loops/views.h"

namespace flambeau {
namespace {

/// The pool offset for each element of [tokens, key or value, kv_heads, head_dim]. In `operands`,
/// each element of the pool must be its own offset.
Tensor places_in_pool(const Tensors& operands, const Shape& shape) {
  const PagedOperands x(operands);
  return compute(shape, [&](const Index& i) {
    const Expr position = x.position(i[0]), place = position % kPageTokens,
               page = x.page(x.sequence(i[0]), position / kPageTokens);
    return select(eq(i[1], 0), x.key(page, i[2], place, i[3]), x.value(page, i[2], place, i[3]));
  });
}

builtin::BeginStep<InGraph> begin_step(Builder& b, const Tensor& cache, const Tensor& sequences,
                                       const Tensor& counts, const Expr& tokens) {
  for (const Tensor& x : {sequences, counts}) {
    require(x.rank() == 1 && x.dtype() == DType::I64, "sequences and counts must be int64 vectors");
  }
  const Expr most_pages = symbol("pages", {1, Interval::kMax}), query_tiles = symbol("query_tiles");
  const auto table = [](Shape shape) { return Value(TensorType{DType::I64, std::move(shape)}); };
  builtin::BeginStep<InGraph> begin{.cache = b.emit(cache),
                                    .sequences = b.emit(sequences),
                                    .counts = b.emit(counts),
                                    .tokens = tokens,
                                    .step = Value(object_type()),
                                    .positions = table({tokens}),
                                    .block_table = table({sequences.size(0), most_pages}),
                                    .token_table = table({tokens, 2}),
                                    .query_tiles = table({query_tiles, 2})};
  b.append(call_node(begin, {most_pages, query_tiles}));
  return begin;
}

/// Calls a built-in function that takes the step and `choice`, and returns two borrowed tables.
template <template <class> class Read>
Tensors read_tables(Builder& b, const builtin::BeginStep<InGraph>& begin, const auto& choice) {
  const Expr most_pages = symbol("pages", {1, Interval::kMax});
  const Read<InGraph> read{begin.step, choice,
                           Value(TensorType{DType::I64, {begin.block_table.size(0), most_pages}}),
                           Value(begin.token_table.type())};
  b.append(call_node(read, {most_pages}));
  return {read.block_table, read.token_table, begin.query_tiles};
}

}  // namespace

CacheStepCalls::CacheStepCalls(Builder& b, const Tensor& cache, const Tensor& sequences,
                               const Tensor& counts, const Expr& tokens)
    : begin_(begin_step(b, cache, sequences, counts, tokens)) {}

Value CacheStepCalls::append(Builder& b, int64_t layer, const Tensors& tables, const Tensor& key,
                             const Tensor& value, int64_t window, DType page_dtype) const {
  require(key.rank() == 3, "expected keys of [tokens, kv_heads, head_dim]");
  const Tensor alike = aten::with_shape(b, value, key.shape());
  const Expr pages = symbol("pool_pages", {1, Interval::kMax});
  const Value lent(TensorType{page_dtype, {pages, 2, key.size(1), key.size(2) * kPageTokens}});
  b.append(call_node<builtin::OpenLayer>({.step = begin_.step,
                                          .layer = layer,
                                          .window = window,
                                          .tokens = key.size(0),
                                          .kv_heads = key.size(1),
                                          .head_dim = key.size(2),
                                          .pool = lent},
                                         {pages}));

  const Tensor updates =
      concat({unsqueeze(cast(page_dtype, key), 1), unsqueeze(cast(page_dtype, alike), 1)}, 1);
  const Tensor places = places_in_pool(joined({key, iota(lent.shape())}, tables), updates.shape());
  const Value pool = b.emit(Scatter{.parallel_axes = {0, 1, 2, 3}}, {lent, places, updates});
  b.append(call_node<builtin::CloseLayer>({.step = begin_.step, .pool = pool, .layer = layer}));
  return pool;
}

Tensors CacheStepCalls::own_tables(Builder& b, int64_t group) const {
  if (group == 0) return {begin_.block_table, begin_.token_table, begin_.query_tiles};
  return read_tables<builtin::ReadGroup>(b, begin_, Expr(group));
}

Tensors CacheStepCalls::tables_of_sources(Builder& b, const Tensor& sources) const {
  require(sources.rank() == 1 && sources.dtype() == DType::I64, "sources must be an int64 vector");
  return read_tables<builtin::ReadSources>(b, begin_, b.emit(sources));
}

void commit_cache_steps(Function& function) {
  std::vector<Node> commits;
  for (const Node& node : function.nodes) {
    if (is_call_of<builtin::BeginStep>(node)) {
      commits.push_back(call_node<builtin::CommitStep>({node.output()}));
    }
  }
  function.nodes = joined(std::move(function.nodes), commits);
}

}  // namespace flambeau
